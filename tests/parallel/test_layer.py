from importlib import resources

import numpy as np
import pytest

import moempi
from tests import reference, samples
from tests.parallel.model import Model
from tests.ranks import RANK, SIZE, layer_routes, on
from tests.reference import SUMMABLE, assert_same

pytestmark = pytest.mark.mpi

UNEVEN = [17 + 9 * rank % 20 for rank in range(SIZE)]
SHUFFLED = [expert * 7 % 11 % SIZE for expert in range(10)]


@layer_routes
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alignment": 8},
        {"placement": SHUFFLED},
        {"placement": [SIZE - 1] * 10},
        {"placement": SHUFFLED, "rank_invariant": True, "alignment": 3},
        {"experts": 2},
        {"experts": 1000, "topk": 8},
        {"topk": 0},
        {"width": 0},
        {"width": 7, "layout": "shifted"},
        {"tokens": [0] * SIZE},
        {"tokens": [30 * (rank % 2 == 0) for rank in range(SIZE)]},
        {"capacity": 5, "placement": SHUFFLED, "alignment": 4},
        {"capacity": 5, "drop": "weight", "placement": SHUFFLED, "alignment": 4},
        {"capacity": 0, "drop": "weight"},
        {"capacity": 10**15},
        {"weight_dtype": "f8", "capacity": 6, "drop": "weight"},
        {"weight_dtype": "f2", "dtype": np.dtype("f8"), "rank_invariant": True},
    ],
    ids=lambda options: "-".join(options) or "default",
)
def test_forward_and_backward(backend, group, options):
    Model(**{"tokens": UNEVEN} | options).join(backend, group).everything()


@layer_routes
@pytest.mark.parametrize("rank_invariant", [False, True])
def test_a_handle_serves_any_width_and_dtype_any_number_of_times(backend, group, rank_invariant):
    model = Model(UNEVEN, rank_invariant=rank_invariant).join(backend, group)
    model.dispatch()
    for dtype in SUMMABLE:
        model.combine(width=3 * dtype.itemsize + 60, dtype=dtype, weighted=dtype.itemsize != 4)
    model.combine_backward(weighted=False)
    rows = backend.put(np.zeros((model.batch.x.shape[0], 2), "f4"))
    assert model.ep.dispatch_backward(rows, model.batch.handle)[1] is None


@layer_routes
def test_scales_go_with_their_rows_and_redispatch_reuses_the_routes(backend, group):
    model = Model(UNEVEN, width=130, dtype=np.dtype("u1"), alignment=4, capacity=9)
    model.join(backend, group).dispatch(scale=samples.values(model.rng, (sum(UNEVEN), 2), "f4"))
    x, scale = (samples.values(model.rng, (sum(UNEVEN), 3), dtype) for dtype in ("c8", "i4"))
    again = model.ep.redispatch(
        backend.put(x[model.mine]), model.batch.handle, scale=backend.put(scale[model.mine])
    )
    model.check_batch(again, x, scale)


@layer_routes
def test_results_and_handles_outlive_later_calls(backend, group):
    first = Model(UNEVEN, width=3000).join(backend, group)
    second = Model(UNEVEN[::-1], width=9000, seed=1).use(backend, first.ep, RANK)
    first.dispatch()
    second.dispatch()
    second.combine()
    first.combine()
    first.check_batch(first.batch, first.x)


@on("cpu/shm", "cpu/auto")
@pytest.mark.parametrize("rank_invariant", [False, True])
def test_changing_the_inputs_or_the_batch_leaves_the_handle_alone(backend, group, rank_invariant):
    model = Model(UNEVEN, rank_invariant=rank_invariant).join(backend, group)
    inputs = [a[model.mine].copy() for a in (model.x, model.ids, model.weights)]
    model.kept, model.batch = model.ids, model.ep.dispatch(*inputs)
    batch = model.batch
    for array in (*inputs, batch.weights, batch.counts, batch.offsets, batch.topk_idx):
        array[...] = 1
    model.combine()
    model.check_batch(model.ep.redispatch(model.x[model.mine], batch.handle), model.x)


@layer_routes
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0, 3)], ids=str)
def test_any_leading_shape(backend, group, leading):
    model = Model([int(np.prod(leading))] * SIZE).join(backend, group)
    flat = model.dispatch()
    arrays = (model.x, model.ids, model.weights)
    shaped = [backend.put(a[model.mine].reshape(*leading, a.shape[1])) for a in arrays]
    batch = model.ep.dispatch(*shaped)
    assert batch.topk_idx.shape == (*leading, 3)
    out = model.ep.combine(batch.x, batch.handle)
    wanted = backend.get(model.ep.combine(flat.x, flat.handle))
    assert_same(backend.get(out), wanted.reshape(*leading, 40))
    assert model.ep.combine_backward(out, batch.x, batch.handle)[1].shape == (*leading, 3)


@layer_routes
@pytest.mark.parametrize("capacity", [4, 999])
def test_unsigned_ids_come_back_as_int64_under_a_capacity(backend, group, capacity):
    model = Model(UNEVEN, capacity=capacity)
    model.ids = samples.routing(model.rng, sum(UNEVEN), 3, 10, empty=0, dtype="u1")[0]
    model.join(backend, group).everything()


@layer_routes
def test_dropping_by_weight_with_ties_and_special_values(backend, group):
    model = Model(UNEVEN, experts=3, drop="weight")
    special = np.array([np.nan, -np.inf, np.inf, -0.0, 0.0, -1, 1], "f4")
    model.weights = model.rng.choice(special, model.weights.shape)
    model.join(backend, group)
    for tenths in (1, 4, 7):
        model.capacity = sum(UNEVEN) * tenths // 10
        model.dispatch()


@on("cpu/shm", "cpu/mpi")
def test_byte_swapped_and_numpy_only_arrays(backend, group):
    model = Model(UNEVEN, dtype=np.dtype(">f4"), weight_dtype=">f8", layout="odd address")
    model.ids = model.ids.astype(">i2")
    model.join(backend, group).everything()
    for dtype in samples.HOST_ONLY:
        Model(UNEVEN, dtype=dtype).use(backend, model.ep, RANK).dispatch()


@layer_routes
def test_rank_invariant_sums_equal_one_process_on_the_shipped_routing(backend, group):
    with np.load(resources.files("moempi") / "data/granite_layer12.npz") as routing:
        ids, weights = routing["topk_idx"][::32], routing["topk_weights"][::32]
    x = samples.values(np.random.default_rng(0), (len(ids), 64))
    whole = reference.permute(x, ids, weights, 32)
    wanted, _ = reference.unpermute(whole.tokens, whole.rowmap, ids, whole.probs, True)
    ep = moempi.ExpertParallel(32, group, placement=np.arange(32) % SIZE, rank_invariant=True)
    batch = ep.dispatch(*(backend.put(np.array_split(a, SIZE)[RANK]) for a in (x, ids, weights)))
    assert_same(backend.get(ep.combine(batch.x, batch.handle)), np.array_split(wanted, SIZE)[RANK])


@layer_routes
def test_load_counts_all_ranks_before_drops(backend, group):
    model = Model(UNEVEN, capacity=2).join(backend, group)
    named = np.bincount(model.ids[model.ids >= 0], minlength=10)
    model.dispatch()
    model.ep.redispatch(backend.put(model.x[model.mine]), model.batch.handle)
    assert_same(model.ep.load(), named)
    model.dispatch()
    assert_same(model.ep.load(reset=True), 2 * named)
    assert_same(model.ep.load(), 0 * named)
