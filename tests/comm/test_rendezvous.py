import pytest

from moempi.comm._rendezvous import process_mapping


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("aaaa", "(vector,(0,1,4))"),
        ("aabbcc", "(vector,(0,3,2))"),
        ("aabbc", "(vector,(0,2,2),(2,1,1))"),
        ("baba", "(vector,(0,2,1),(0,2,1))"),
        ([rank // 8 for rank in range(8192)], "(vector,(0,1024,8))"),
        ("abb" * 200, ""),
    ],
    ids=["one", "even", "uneven", "interleaved", "large", "too long for a line"],
)
def test_the_process_mapping(nodes, wanted):
    assert process_mapping(nodes) == wanted
