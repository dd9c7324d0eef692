"""What the doctor makes of clusters that a test machine cannot be."""

import pytest

from moempi.cli.doctor._findings import examine
from moempi.cli.doctor._report import Report


def cluster(**changes):
    """Two sound nodes of two ranks, with changes to the last two ranks."""
    sound = {
        "threads": 2,
        "versions": {"moempi": "1.0", "numpy": "2.0", "MPI": "Open MPI 5.0.0"},
        "cuda_aware": True,
        "shm_free": 1 << 34,
        "settings": {},
        "bad_settings": [],
        "unwritable_caches": {},
        "nccl_clash": None,
        "cupy": True,
        "has_card": True,
        "visible_gpus": 2,
        "no_gpu": None,
    }
    ranks = []
    for rank in range(4):
        node, index = divmod(rank, 2)
        own = {"rank": rank, "node": 2 * node, "host": f"node{node}"}
        own |= {"cores": [2 * index, 2 * index + 1], "gpu": gpu(str(rank), index)}
        ranks.append(sound | own | (changes if node else {}))
    return ranks


def gpu(identity, index=0):
    return {"index": index, "model": "Card", "identity": identity, "nccl_version": "2.27.7"}


def test_a_sound_cluster_has_no_findings():
    assert examine(cluster(), "gpu") == []


@pytest.mark.parametrize(
    ("changes", "level", "text"),
    [
        (
            {"versions": {"moempi": "1.1"}},
            "error",
            "moempi differs by rank (1.0 on 0-1, 1.1 on 2-3)",
        ),
        ({"versions": {"MPI": "MPICH 4.3.0"}}, "error", "MPI differs"),
        ({"versions": {"numpy": "2.1"}}, "warning", "numpy differs"),
        ({"settings": {"MOEMPI_TRANSPORT": "mpi"}}, "error", "(auto on 0-1, mpi on 2-3)"),
        ({"cores": [5], "threads": 1}, "warning", "ranks 2, 3: 2 ranks share 1 core,"),
        ({"cores": [0, 1, 2, 3], "threads": 4}, "warning", "8 threads share 4 cores"),
        ({"shm_free": 64 << 20}, "warning", "ranks 2, 3: /dev/shm has only 64.0 MiB"),
        ({"unwritable_caches": {"CUPY_CACHE_DIR": "/c"}}, "warning", "set CUPY_CACHE_DIR"),
        ({"nccl_clash": "why"}, "error", "ranks 2, 3: why"),
        (
            {"nccl_clash": "why", "has_card": False, "visible_gpus": 0, "gpu": None},
            "warning",
            "why",
        ),
        ({"gpu": gpu("one")}, "warning", "ranks 2, 3: ranks share a GPU"),
        ({"visible_gpus": 1}, "warning", "--gpu-bind=none"),
        ({"visible_gpus": 0, "gpu": None, "no_gpu": "why"}, "warning", "ranks 2, 3: why"),
    ],
)
def test_each_problem_is_found_once(changes, level, text):
    (finding,) = examine(cluster(**changes), "auto")
    assert finding.level == level
    assert text in finding.message


def test_the_table_has_ranks_by_node():
    lines = Report(cluster(visible_gpus=1), []).text().splitlines()
    rows = [" ".join(line.split()) for line in lines if "Card" in line]
    assert rows == [
        "node0 0 0-1 2 0 of 2 visible: Card",
        "1 2-3 2 1 of 2 visible: Card",
        "node1 2 0-1 2 0 of 1 visible: Card, peers' GPUs hidden",
        "3 2-3 2 1 of 1 visible: Card, peers' GPUs hidden",
    ]
