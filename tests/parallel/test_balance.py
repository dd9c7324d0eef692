import itertools
from importlib import resources

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moempi import balance_experts


def busiest(load, placement, ranks):
    return np.bincount(placement, load).max() / (np.sum(load) / ranks)


def test_the_shipped_routing_on_eight_ranks(backend):
    with np.load(resources.files("moempi") / "data/granite_layer12.npz") as routing:
        load = np.bincount(routing["topk_idx"].ravel())
    assert busiest(load, np.arange(32) // 4, 8) == pytest.approx(1.56, abs=0.005)
    assert busiest(load, balance_experts(backend.put(load), 8), 8) <= 1.05


def test_swaps_mend_what_heaviest_first_gets_wrong():
    load = [8, 7, 6, 5, 4, 0]
    best = min(max(sum(half), 30 - sum(half)) for half in itertools.combinations(load, 3))
    assert np.bincount(balance_experts(load, 2), load).max() == best == 15


@given(load=st.lists(st.integers(0, 10**6), min_size=1, max_size=70), ranks=st.integers(1, 20))
def test_ranks_get_equal_numbers_of_experts_to_within_one(load, ranks):
    placement = balance_experts(load, ranks)
    owned = np.bincount(placement, minlength=ranks)
    assert (placement.shape, placement.dtype, len(owned)) == ((len(load),), np.int64, ranks)
    assert owned.max() - owned.min() <= 1
    assert np.bincount(placement, load).max() <= sum(load) / ranks + 2 * max(load)
    assert placement.tolist() == balance_experts(np.array(load, float), ranks).tolist()


@pytest.mark.parametrize(
    ("load", "ranks", "error", "message"),
    [
        ([1, -1], 2, ValueError, r"load\[1\] is -1"),
        ([1, np.nan], 2, ValueError, r"load\[1\] is nan"),
        ([[1]], 2, ValueError, "load has shape"),
        ([], 2, ValueError, "length of load is 0"),
        (["a"], 2, TypeError, "load has dtype"),
        (None, 2, TypeError, "load is of type NoneType"),
        ([1], 0, ValueError, "num_ranks is 0"),
    ],
)
def test_bad_arguments(load, ranks, error, message):
    with pytest.raises(error, match=message):
        balance_experts(load, ranks)
