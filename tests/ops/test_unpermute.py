import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moempi import moe_unpermute
from tests import reference, samples
from tests.reference import BFLOAT16, SUMMABLE, assert_same


def problem(tokens=37, width=40, topk=4, experts=7, dtype=BFLOAT16, seed=0):
    """Rows, a row map, ids and probs. The padding is NaN, so reading it shows."""
    rng = np.random.default_rng(seed)
    ids, weights = samples.routing(rng, tokens, topk, experts)
    permuted = reference.permute(np.zeros((tokens, 0)), ids, weights, experts, 4)
    rows = samples.values(rng, (len(permuted.probs), width), dtype)
    rows[permuted.expert_indices < 0] = permuted.probs[permuted.expert_indices < 0] = np.nan
    return rows, permuted.rowmap, ids, permuted.probs


def run(backend, rows, rowmap, ids, probs, weighted=True, **options):
    arrays = map(backend.put, (rows, rowmap, ids, probs))
    got = moe_unpermute(*arrays, *rowmap.shape, using_weighted_combine=weighted, **options)
    return backend.get(got.tokens), backend.get(got.probs)


def check(backend, rows, rowmap, ids, probs, weighted=True, **options):
    got = run(backend, rows, rowmap, ids, probs, weighted, **options)
    wanted = reference.unpermute(rows, rowmap, ids, probs.ravel(), weighted)
    assert_same(got[0], wanted[0])
    assert_same(got[1], wanted[1])
    return got


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", SUMMABLE, ids=str)
@pytest.mark.parametrize("width", [1, 7, 64, 200])
def test_sums(backend, dtype, width, weighted):
    check(backend, *problem(width=width, dtype=dtype), weighted)


def test_low_precision_rows_are_summed_in_float32(backend):
    rows, ids = np.array([[256], [1], [1]], BFLOAT16), np.array([[0, 1, 2]])
    for mixed in (True, False):
        tokens, _ = check(
            backend, rows, ids, ids, np.ones(3, "f4"), False, using_mix_precision=mixed
        )
        assert tokens.item() == 258


def test_the_order_is_ascending_expert_id_whatever_the_columns_and_rows(backend):
    rows = np.array([[1], [-(2**24)], [2**24]], "f4")
    tokens, _ = check(backend, rows, np.array([[2, 0, 1]]), np.array([[2, 0, 1]]), np.ones(3, "f4"))
    assert tokens.item() == 0  # (2**24 + 1) - 2**24, where the 1 is rounded away.


def test_multiply_and_add_are_not_fused(backend):
    near_one, ids = np.float32(1 + 2**-12), np.array([[0, 1]])
    rows = np.array([[-(1 + 2**-11)], [near_one]], "f4").repeat(64, axis=1)
    tokens, _ = check(backend, rows, ids, ids, np.array([1, near_one], "f4"))
    assert not tokens.any()  # Fused, 2**-24 would be left.


@pytest.mark.parametrize("dtype", SUMMABLE[:2], ids=str)
def test_every_16_bit_value_rounds_correctly(backend, dtype):
    rows = np.arange(2**16, dtype="u2").view(dtype).reshape(1, -1).repeat(4, axis=0)
    rowmap = np.arange(4)[:, None]
    check(backend, rows, rowmap, 0 * rowmap, np.array([1, 0.5, 1.5, 1 / 3], "f4"))


def test_a_token_with_no_row_gives_zeros_and_one_row_is_still_weighted(backend):
    rowmap, ids = np.array([[-1, 1], [0, -1], [-1, -1]]), np.array([[-1, 1], [0, -1], [-1, -1]])
    tokens, probs = check(
        backend, np.full((2, 1), 8, "f4"), rowmap, ids, np.array([0.5, 0.25], "f4")
    )
    assert tokens.tolist() == [[2], [4], [0]]
    assert probs.tolist() == [[0, 0.25], [0.5, 0], [0, 0]]


@pytest.mark.parametrize("rows_dtype", ["f2", "f8"])
@pytest.mark.parametrize("dtype", SUMMABLE, ids=str)
def test_probs_of_any_float_dtype_as_a_column(backend, dtype, rows_dtype):
    rows, rowmap, ids, probs = problem(dtype=rows_dtype)
    check(backend, rows, rowmap.astype("i2"), ids, (probs.astype("f8") / 3).astype(dtype)[:, None])


@pytest.mark.parametrize("layout", samples.LAYOUTS)
def test_views_give_what_their_copies_give(backend, layout):
    check(backend, *(samples.laid_out(a, layout) for a in problem(width=8)))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_byte_swapped_and_unaligned_inputs(backend):
    arrays = problem(dtype="f4")
    check(backend, *(a.astype(a.dtype.newbyteorder()) for a in arrays))
    check(backend, *(samples.laid_out(a, "odd address") for a in arrays))


def test_unchecked_garbage_is_left_out(backend):
    rows, probs = np.array([[1], [2], [4]], "f4"), np.ones(3, "f4")
    rowmap = np.array([[0, 1, 2], [3, 2**32, 1], [-9, 0, 2]])
    ids = np.array([[0, 0, 2], [0, 1, 2], [0, 77, 1]])
    tokens, slot_probs = run(backend, rows, rowmap, ids, probs, check=False)
    assert tokens.tolist() == [[5], [2], [1]]
    assert slot_probs.tolist() == [[1, 0, 1], [0, 0, 1], [0, 0, 1]]


@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
def test_an_unchecked_call_never_waits_for_the_gpu(backend):
    backend.runtime.counters.reset()
    check(backend, *problem(), check=False)
    assert backend.runtime.counters.waits == 0


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, np.ones((2, 3), "i4"), TypeError, "hidden_states_unzipped has dtype int32"),
        (0, np.ones(2), ValueError, "hidden_states_unzipped has shape"),
        (1, np.array([[0, -1], [-1, 2]]), ValueError, "token 1 has a row outside the 2 rows"),
        (1, np.array([[-2, -1], [-1, 1]]), ValueError, "token 0 has a row outside"),
        (1, np.ones((2, 2)), TypeError, "zipped_expertwise_rowmap has dtype"),
        (2, np.array([[0], [2]]), ValueError, "token 1 names expert 2"),
        (2, np.array([[0, 0], [1, 0]]), ValueError, "token 0 names expert 0 twice"),
        (3, np.ones(3), ValueError, "token_prob_unzipped has shape"),
        (4, 3, ValueError, "total_zipped_tokens"),
        (5, 3, ValueError, "num_experts"),
    ],
)
def test_bad_arguments(backend, position, value, error, message):
    arguments = [
        np.ones((2, 3)),
        np.array([[0, -1], [-1, 1]]),
        np.array([[0], [1]]),
        np.ones(2),
        2,
        2,
    ]
    arguments[position] = value
    with pytest.raises(error, match=message):
        moe_unpermute(*map(backend.put, arguments[:4]), *arguments[4:])


@given(
    shape=st.tuples(
        st.integers(0, 99), st.integers(0, 300), st.integers(0, 12), st.integers(1, 40)
    ),
    dtype=st.sampled_from(SUMMABLE),
    layout=st.sampled_from(samples.LAYOUTS),
    weighted=st.booleans(),
    seed=st.integers(0, 999),
)
def test_random_problems(backend, shape, dtype, layout, weighted, seed):
    check(backend, *(samples.laid_out(a, layout) for a in problem(*shape, dtype, seed)), weighted)
