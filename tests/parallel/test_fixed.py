"""The layer with fixed shapes, against the plain reference."""

import numpy as np
import pytest

import moempi
from tests import samples
from tests.ops import fp8_reference
from tests.parallel.fixed_model import FixedModel
from tests.parallel.model import Model
from tests.ranks import RANK, SIZE, everywhere, make_group, node_ranks, on, pretend, several_ranks
from tests.reference import BFLOAT16, assert_same

pytestmark = pytest.mark.mpi

UNEVEN = [5 + 4 * rank % 7 for rank in range(SIZE)]
SHUFFLED = [expert * 7 % 11 % SIZE for expert in range(10)]
LAST = SIZE - 1
three_ways = on("cpu/shm", "cpu/mpi", "emulated/nccl")
long = pytest.mark.long


@everywhere
def test_steps_of_changing_size(backend, group):
    first = FixedModel(UNEVEN).join(backend, group)
    first.round_trip()
    for seed, tokens in enumerate([[12] * SIZE, [0] * SIZE, [rank % 2 for rank in range(SIZE)]]):
        FixedModel(tokens, seed=seed).follow(first).round_trip()
    first.check_batch(first.batch, first.x)
    first.combine(weighted=False)
    first.fixed.check()


@three_ways
@pytest.mark.parametrize(
    "options",
    [
        {"alignment": 8, "placement": SHUFFLED},
        {"placement": [LAST] * 10, "layout": "shifted", "width": 7},
        {"placement": SHUFFLED, "rank_invariant": True, "alignment": 3},
        pytest.param({"experts": 2}, marks=long),
        pytest.param({"experts": 3000, "topk": 40, "max_tokens": 70}, marks=long),
        pytest.param({"width": 0}, marks=long),
        pytest.param({"weight_dtype": "f8", "dtype": np.dtype("f2")}, marks=long),
        pytest.param({"weight_dtype": "f2", "dtype": np.dtype("f8")}, marks=long),
        pytest.param({"dtype": np.dtype("f8"), "rank_invariant": True}, marks=long),
    ],
    ids="-".join,
)
def test_options(backend, group, options):
    model = FixedModel(UNEVEN, **options).join(backend, group)
    model.round_trip()
    model.combine(weighted=False)
    model.fixed.check()


@on("cpu/shm", "emulated/nccl")
def test_node_sums_round_as_they_do_in_the_usual_call(backend, transport, monkeypatch):
    pretend(monkeypatch)
    real = moempi.all_gather(np.array(node_ranks()[0])).tolist()
    nodes = [(real[rank], rank % 2) for rank in range(SIZE)]
    with make_group(transport, [rank % 2 for rank in range(SIZE)]) as group:
        options = {"node_sums": True, "nodes": nodes, "topk": 8, "placement": SHUFFLED}
        FixedModel(UNEVEN, **options).join(backend, group).round_trip()


@on("cpu/shm", "cpu/mpi")
def test_a_batch_that_threads_share(backend, group):
    FixedModel([40] * SIZE, width=9000, max_tokens=40).join(backend, group).round_trip()


@on("cpu/shm")
def test_byte_swapped_arrays_and_unsigned_ids(backend, group):
    model = FixedModel(UNEVEN, dtype=np.dtype(">f4"), weight_dtype=">f4", layout="odd address")
    model.ids = samples.routing(model.rng, sum(UNEVEN), 3, 10, empty=0, dtype=">u2")[0]
    model.join(backend, group).round_trip()


@three_ways
def test_fp8(backend, group):
    model = FixedModel(UNEVEN, width=130, alignment=4, fp8=True).join(backend, group)
    q, scale = fp8_reference.quantize_fp8(model.x)
    batch = model.fixed.dispatch(*model.inputs())
    model.kept, model.batch = model.ids, batch
    model.check_batch(batch, q.view(batch.x.dtype), scale)
    model.combine()


@three_ways
def test_any_leading_shape(backend, group):
    model = FixedModel([6] * SIZE).join(backend, group)
    flat = model.dispatch()
    arrays = model.x, model.ids, model.weights
    batch = model.fixed.dispatch(*(backend.put(a[model.mine].reshape(2, 3, -1)) for a in arrays))
    assert batch.topk_idx.shape == (2, 3, 3)
    outs = [backend.get(model.fixed.combine(it.x, it.handle)) for it in (batch, flat)]
    assert_same(outs[0], outs[1].reshape(2, 3, 40))


@three_ways
@pytest.mark.parametrize("options", [{}, {"alignment": 4, "rank_invariant": True}], ids="-".join)
def test_rows_past_max_rows_are_dropped_and_remembered(backend, group, options):
    model = FixedModel(UNEVEN, max_rows=7, **options).join(backend, group)
    model.round_trip()
    assert (model.kept != model.ids).any()
    with pytest.raises(
        ValueError, match=r"rank \d+: its experts needed \d+ rows, but max_rows is 7"
    ):
        model.fixed.check()
    model.fixed.check()


@three_ways
@pytest.mark.parametrize(("bad", "words"), [(10, "does not exist"), (None, "twice")])
def test_bad_ids_are_dropped_and_remembered(backend, group, bad, words):
    model = FixedModel(UNEVEN).join(backend, group)
    token = sum(UNEVEN[:LAST]) + 2
    model.ids[token] = 4, 7, bad or 4
    given = model.inputs()
    model.ids = model.ids.copy()
    model.ids[token, 2] = -1
    model.dispatch(given)
    model.combine()
    model.round_trip()
    with pytest.raises(ValueError, match=f"rank {LAST}: topk_idx: token 2 named .* {words}"):
        model.fixed.check()
    model.fixed.check()


@three_ways
@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda x, i, w: (x[:, :9], i, w), ValueError, "as wide as like's"),
        (lambda x, i, w: (x.astype("f4"), i, w), TypeError, "x has dtype float32"),
        (lambda x, i, w: (x, i[:, :2], w[:, :2]), ValueError, "k slots"),
        (lambda *it: [np.tile(a, (3, 1)) for a in it], ValueError, "max_tokens is 12"),
    ],
    ids=["width", "dtype", "k", "tokens"],
)
def test_a_rank_with_bad_arguments_takes_part_with_no_tokens(backend, group, spoil, error, words):
    model = FixedModel([*UNEVEN[:LAST], 0], placement=[0] * 10).join(backend, group)
    if RANK == LAST:
        good = np.ones((5, 40), BFLOAT16), np.tile(np.arange(3), (5, 1)), np.ones((5, 3), "f4")
        with pytest.raises(error, match=words):
            model.fixed.dispatch(*map(backend.put, spoil(*good)))
        with pytest.raises(TypeError, match="handle is of type NoneType"):
            model.fixed.combine(None, None)
    else:
        model.round_trip()
    with pytest.raises(error, match=f"rank {LAST}: fixed.dispatch: .*{words}"):
        model.fixed.check()
    FixedModel(UNEVEN, placement=[0] * 10).follow(model).round_trip()
    model.fixed.check()


@three_ways
def test_a_rank_with_bad_rows_sends_zeros_back(backend, group):
    model = FixedModel(UNEVEN).join(backend, group)
    model.round_trip()
    batch = model.dispatch()
    if RANK == LAST:
        with pytest.raises(ValueError, match="y has shape"):
            model.fixed.combine(batch.x[:1], batch.handle)
    else:
        out = model.fixed.combine(batch.x, batch.handle)
        model.kept = np.where(np.take(model.owner, model.ids) == LAST, -1, model.ids)
        assert_same(backend.get(out), model.sums(model.x[:, None].repeat(3, 1), True))
    with pytest.raises(ValueError, match=f"rank {LAST}: fixed.combine: y has shape"):
        model.fixed.check()


@several_ranks
@three_ways
@pytest.mark.parametrize("mistake", ["layer", "handle", "weighted"])
def test_ranks_in_different_calls_find_out(backend, group, mistake):
    model = FixedModel(UNEVEN).join(backend, group)
    other = model.ep.fixed(model.inputs()[0], 3, 12)
    early, late, odd = model.dispatch(), model.dispatch(), RANK == LAST

    def step():
        if mistake == "layer":
            (other if odd else model.fixed).dispatch(*model.inputs())
        else:
            batch = early if odd and mistake == "handle" else late
            model.fixed.combine(batch.x, batch.handle, weighted=mistake != "weighted" or odd)
        model.fixed.check()

    with pytest.raises(ValueError, match=r"ranks must agree on it|was in another call"):
        step()


@three_ways
def test_handles_stay_with_their_own_kind_of_call(backend, group):
    model = FixedModel(UNEVEN).join(backend, group)
    batch, usual = model.dispatch(), model.ep.dispatch(*model.inputs())
    for call in model.ep.combine, model.ep.dispatch_backward:
        with pytest.raises(ValueError, match=r"the handle is from ep\.fixed"):
            call(batch.x, batch.handle)
    with pytest.raises(ValueError, match=r"the handle is from ep\.dispatch or another"):
        model.fixed.combine(batch.x, usual.handle)


@on("cpu/shm")
@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"like": [1.0]}, TypeError, "like is of type list"),
        ({"like": np.ones(4, "i4")}, TypeError, "like has dtype int32"),
        ({"like": np.ones((), "f4")}, ValueError, "like has no axes"),
        ({"k": 0}, ValueError, "k is 0"),
        ({"max_tokens": 2**30}, ValueError, "above the limit"),
        ({"max_rows": -1}, ValueError, "max_rows is -1"),
        ({"fp8": "yes"}, TypeError, "fp8 is 'yes'"),
    ],
)
def test_bad_set_up_raises_on_all_ranks(backend, group, changes, error, words):
    ep, good = moempi.ExpertParallel(4, group), {"like": np.ones(4), "k": 2, "max_tokens": 3}
    with pytest.raises(error, match=f"rank {LAST}: .*{words}"):
        ep.fixed(**good | (changes if RANK == LAST else {}))
    if SIZE > 1:
        with pytest.raises(ValueError, match="the max tokens is"):
            ep.fixed(**good | {"max_tokens": 3 + (RANK == LAST)})


@three_ways
def test_load_counts_fixed_and_usual_calls(backend, group):
    model = FixedModel(UNEVEN, max_rows=3).join(backend, group)
    named = np.bincount(model.ids[model.ids >= 0], minlength=10)
    model.dispatch()
    model.ep.dispatch(*model.inputs())
    assert_same(model.ep.load(reset=True), 2 * named)
    model.dispatch()
    assert_same(model.ep.load(), named)


@three_ways
def test_between_started_and_usual_calls(backend, group):
    model = FixedModel(UNEVEN).join(backend, group)
    usual = Model(UNEVEN[::-1], seed=5).use(backend, model.ep, RANK)
    work = model.ep.start_dispatch(
        *(usual.put(a[usual.mine]) for a in (usual.x, usual.ids, usual.weights))
    )
    model.dispatch()
    usual.kept, usual.batch = usual.ids, work.wait()
    usual.check_batch(usual.batch, usual.x)
    usual.combine()
    model.combine()


@on("emulated/nccl", "emulated/mpi")
def test_calls_on_different_streams_are_ordered(backend, group):
    runtime, first = backend.runtime, FixedModel(UNEVEN).join(backend, group)
    models = [FixedModel(UNEVEN, seed=seed).follow(first) for seed in range(2)]
    streams = [runtime.new_stream() for _ in models]
    for model, stream in zip(models, streams, strict=True):
        with runtime.use_stream(stream):
            model.kept, model.batch = model.ids, model.fixed.dispatch(*model.inputs())
    for model, stream in zip(models, streams[::-1], strict=True):
        with runtime.use_stream(stream):
            model.combine()
            model.batch = None
    runtime.drain()
