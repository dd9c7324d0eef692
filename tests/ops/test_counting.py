import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moempi import assign_pos, number_count
from tests import samples
from tests.reference import INTEGERS, assert_same


def test_paddles_examples(backend):
    ids = backend.put(np.array([[0, 2], [0, 2]]))
    assert_same(backend.get(number_count(ids, 6)), np.array([2, 0, 2, 0, 0, 0]))
    assert_same(backend.get(assign_pos(ids, [2, 2, 4, 4])), np.array([0, 2, 1, 3]))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_values_outside_the_range_are_ignored(backend, dtype):
    limits = np.iinfo(dtype)
    ids = np.array([1, limits.max, 1, limits.max // 2 + 2, 3, 4, limits.min or 4], dtype)
    assert backend.get(number_count(backend.put(ids), 4)).tolist() == [0, 2, 0, 1]


def test_no_ids_no_experts_and_no_axes(backend):
    none, one = backend.put(np.zeros((0, 2), int)), backend.put(np.array(1))
    assert backend.get(number_count(none, 2)).tolist() == [0, 0]
    assert backend.get(number_count(one, 0)).tolist() == []
    assert backend.get(number_count(one, 2)).tolist() == [0, 1]
    assert backend.get(assign_pos(none, [0, 0])).tolist() == []


def test_bad_arguments(backend):
    ids = backend.put(np.array([[0, 2], [0, 2]]))
    with pytest.raises(ValueError, match=r"cum_count\[2\] is 3, but x has 4 slots"):
        assign_pos(ids, [2, 2, 3, 4])
    with pytest.raises(ValueError, match="token 0 names expert 2"):
        assign_pos(ids, [2, 2])
    with pytest.raises(ValueError, match="upper_range is -1"):
        number_count(ids, -1)
    with pytest.raises(ValueError, match="above the limit"):
        number_count(ids, 2**40)
    with pytest.raises(TypeError, match="numbers has dtype float64"):
        number_count(backend.put(np.ones(2)), 2)


@given(
    tokens=st.integers(0, 2000),
    experts=st.integers(1, 1500),
    layout=st.sampled_from(samples.LAYOUTS),
    seed=st.integers(0, 999),
)
def test_random_ids(backend, tokens, experts, layout, seed):
    ids = np.random.default_rng(seed).integers(-1, experts, (tokens, 3), "i2")
    on_device = backend.put(samples.laid_out(ids, layout))
    counts = np.bincount(ids[ids >= 0], minlength=experts)
    assert_same(backend.get(number_count(on_device, experts)), counts)
    order = np.argsort(ids, axis=None, kind="stable")[(ids < 0).sum() :]
    assert_same(backend.get(assign_pos(on_device, backend.put(counts.cumsum()))), order)


def test_counts_may_be_a_list_of_arrays_on_any_device(backend):
    ids, ends = backend.put(np.array([1, 0, 1])), [backend.put(np.array(n)) for n in (1, 3)]
    for counts in ends, (1, ends[1]), [backend.put(np.array([1, 3]))], [ends]:
        assert backend.get(assign_pos(ids, counts)).tolist() == [1, 0, 2]
    with pytest.raises(TypeError, match="an entry of cum_count is of type"):
        assign_pos(ids, [ends[0], backend.put(np.array(3.0))])
    with pytest.raises(ValueError, match="rows of different lengths"):
        assign_pos(ids, [ends[0], backend.put(np.array([3, 3]))])
