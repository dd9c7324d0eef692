"""Started calls give the blocking calls' results and errors, and never wait to start."""

import contextlib
import gc
import sys
import threading
import time

import numpy as np
import pytest

import moempi
from moempi.comm import _work
from moempi.comm._work import Job
from moempi.devices._lookup import device_of
from tests.parallel.model import Model
from tests.ranks import RANK, SIZE, WORLD, everywhere, on, several_ranks
from tests.reference import assert_same

pytestmark = pytest.mark.mpi

TOKENS = [9 + 5 * rank % 7 for rank in range(SIZE)]
LAST = RANK == SIZE - 1


def inputs(model):
    model.kept = model.ids
    return [model.put(it[model.mine]) for it in (model.x, model.ids, model.weights)]


def until_done(work):
    while not work.done():
        time.sleep(0.001)


@everywhere
@pytest.mark.parametrize(
    "options",
    [{"alignment": 4}, {"rank_invariant": True}, {"capacity": 5, "drop": "weight"}],
    ids=lambda options: "-".join(options),
)
def test_some_ranks_start_while_others_block(backend, group, options):
    Model(TOKENS, started=RANK % 2 == 0, **options).join(backend, group).everything()


@everywhere
def test_calls_keep_their_order_and_ranks_wait_in_any(backend, group):
    ep = moempi.ExpertParallel(10, group)
    models = [Model(TOKENS, 8 + seed, seed=seed).use(backend, ep, RANK) for seed in range(4)]
    works = [ep.start_dispatch(*inputs(model)) for model in models[:3]]
    models[3].dispatch()
    assert isinstance(works[0], moempi.Work)
    for index in np.random.default_rng(RANK).permutation(3):
        models[index].batch = batch = works[index].wait()
        assert works[index].wait() is batch
        models[index].check_batch(batch, models[index].x)
    for model in models:
        model.combine()


@everywhere
def test_rows_move_with_no_further_call(backend, group):
    """Each rank starts only after the one before has, and none waits until all are done."""
    model = Model(TOKENS).join(backend, group)
    given = inputs(model)
    if RANK:
        WORLD.recv(source=RANK - 1)
    work = model.ep.start_dispatch(*given)
    assert LAST or not work.done()
    if not LAST:
        WORLD.send(None, RANK + 1)
    until_done(work)
    barrier = WORLD.Ibarrier()
    while not barrier.Test():
        time.sleep(0.001)
    model.check_batch(work.wait(), model.x)


@everywhere
def test_inputs_may_be_refilled_before_the_wait(backend, group, monkeypatch):
    """The progress thread is held back until they have been."""

    def late(job, execute):
        with gate:
            run(job, execute)

    def started_then_refilled(name, *arguments, **options):
        arrays, copies = device_of(x=arguments[0]).arrays, []

        def copy(value):
            if not hasattr(value, "shape"):
                return value
            copies.append(arrays.duplicate(arrays.take(value)))
            return arrays.give(copies[-1])

        start, options = getattr(model.ep, f"start_{name}"), {k: copy(options[k]) for k in options}
        with gate:
            work = start(*map(copy, arguments), **options)
            for it in copies:
                arrays.copy(arrays.upload(np.zeros(it.shape, it.dtype)), it)
        return work.wait()

    model, gate, run = Model(TOKENS).join(backend, group), threading.Lock(), Job.run
    monkeypatch.setattr(Job, "run", late)
    model.call = started_then_refilled
    model.dispatch(scale=model.weights)
    model.combine()


@on("cpu/shm", "emulated/nccl")
def test_a_call_costs_the_same_however_many_are_outstanding(backend, group):
    """Counted in lines of Python, with works that are held, failed or done."""

    def count(frame, event, _):
        lines.append(event)
        return count if frame.f_code.co_filename == _work.__file__ else None

    def lines_with(more):
        for _ in range(more):
            works.extend([ep.start_combine(y, handle), ep.start_combine(y, None)])
            works.append(ep.start_combine(y, handle))
            works[-1].wait()
        ep.load()
        lines.clear()
        sys.settrace(count)
        try:
            work = ep.start_combine(y, handle)
            ep.load()  # It looks for lost errors, as the progress thread does before each call.
            work.wait()
        finally:
            sys.settrace(tracer)
        return lines.count("line")

    works, lines, tracer = [], [], sys.gettrace()
    with group.split(RANK) as alone:
        ep = moempi.ExpertParallel(1, alone)
        batch = ep.dispatch(*map(backend.put, (np.ones(3), np.zeros(1, int), np.ones(1))))
        y, handle = batch.x, batch.handle
        assert lines_with(130) + 10 > lines_with(130)
        for work in works[1::3]:
            with pytest.raises(TypeError, match="handle is of type NoneType"):
                work.wait()


@everywhere
@pytest.mark.parametrize("fault", ["type", "id"])
def test_an_error_comes_from_wait_on_every_rank(backend, group, fault):
    model = Model(TOKENS).join(backend, group)
    x, ids, weights = inputs(model)
    bad = ("x", ids) if fault == "type" else (x, model.put(model.ids[model.mine] + 50))
    failing = model.ep.start_dispatch(*(bad if LAST else (x, ids)), weights)
    following = model.ep.start_dispatch(x, ids, weights)
    model.check_batch(following.wait(), model.x)
    for _ in range(2):
        with pytest.raises(
            TypeError if fault == "type" else ValueError, match=f"^rank {SIZE - 1}: "
        ):
            failing.wait()
    del failing
    model.everything()


@everywhere
def test_a_dropped_work_completes_and_its_inputs_live_until_then(backend, group):
    model = Model(TOKENS).join(backend, group)
    work = model.ep.start_dispatch(*inputs(model))
    if RANK == 0:
        del work
        gc.collect()
    else:
        model.check_batch(work.wait(), model.x)
    assert model.ep.load().sum() == (model.ids >= 0).sum()
    model.everything()


@on("cpu/shm", "emulated/nccl")
def test_a_dropped_works_error_raises_at_the_next_call_on_all(backend, group):
    model = Model(TOKENS).join(backend, group)
    x, ids, weights = inputs(model)
    work = model.ep.start_dispatch(None if LAST else x, ids, weights)
    if LAST:
        del work
    else:
        with pytest.raises(TypeError):
            work.wait()
    message = f"^rank {SIZE - 1}: an earlier start_dispatch failed.* x is of type NoneType"
    with pytest.raises(TypeError, match=message):
        model.ep.load()
    model.everything()


@on("cpu/shm")
def test_works_are_dropped_with_the_frame_that_an_error_left(backend, group):
    def step():
        works = [ep.start_combine(np.ones((1, 1)), None) for _ in range(2)]
        return [work.wait() for work in works]

    ep = moempi.ExpertParallel(2, group)
    gc.disable()
    try:
        with contextlib.suppress(TypeError):
            step()
        with pytest.raises(TypeError, match="an earlier start_combine failed"):
            ep.load()
    finally:
        gc.enable()


@on("cpu/shm")
def test_a_chain_of_dropped_works_keeps_its_first_error(backend, group):
    model = Model(TOKENS).join(backend, group)
    x, ids, weights = inputs(model)
    for index in range(12):
        model.ep.start_dispatch(x if index else None, ids, weights)
    with pytest.raises(TypeError, match="x is of type NoneType") as caught:
        model.ep.load()
    assert str(caught.value).count("was dropped") == 1


def test_or_else_when_the_group_is_closed():
    group = moempi.Group()
    moempi.ExpertParallel(2, group).start_combine(np.ones((1, 1)), None)
    with pytest.raises(TypeError, match=r"an earlier start_combine failed.* handle is of type"):
        group.close()
    with pytest.raises(RuntimeError, match="it has been closed"):
        moempi.all_gather(np.ones(1), group)


def test_a_result_can_be_collected_after_closing():
    with moempi.Group() as group:
        ep = moempi.ExpertParallel(1, group)
        work = ep.start_dispatch(np.ones(3), np.zeros(1, int), np.ones(1))
    assert len(work.wait().x) == SIZE * (RANK == 0)


@on("emulated/mpi", "emulated/cuda-mpi", "emulated/nccl")
def test_the_callers_later_work_is_not_waited_for(backend, group):
    model, runtime, blocked = Model(TOKENS).join(backend, group), backend.runtime, [True]
    model.started = True
    model.dispatch()
    work = model.ep.start_dispatch(*inputs(model))
    runtime.current_stream.submit(lambda: not blocked)
    until_done(work)
    batch = work.wait()
    assert_same(backend.peek(batch.x), model.rows_of(model.x).tokens)
    blocked.clear()


@on("emulated/mpi", "emulated/nccl")
def test_results_may_be_dropped_while_in_use_and_do_not_pile_up(backend, group):
    """The emulator fails if the side stream reuses memory that this one has yet to read."""
    model, runtime, live = Model(TOKENS).join(backend, group), backend.runtime, []
    given = inputs(model)
    work = model.ep.start_dispatch(*given)
    for _ in range(60):
        batch, work = work.wait(), model.ep.start_dispatch(*given)
        copy = moempi.quantize_fp8(batch.x)
        del batch
        backend.get(copy.q)
        work.wait()  # Or the count would depend on how far the progress thread has come.
        live.append(runtime.counters.live_bytes)
    model.check_batch(work.wait(), model.x)
    runtime.drain()
    assert max(live[30:]) < 1.5 * max(live[:30])


@on("emulated/mpi", "emulated/nccl")
def test_a_blocking_call_frees_the_results_that_were_dropped(backend, group):
    model, runtime = Model(TOKENS, 512).join(backend, group), backend.runtime
    given = inputs(model)

    def live_after_a_call():
        for _ in range(2):
            model.ep.dispatch(*given)
            runtime.drain()
        gc.collect()
        return runtime.counters.live_bytes

    before = live_after_a_call()
    batches = [model.ep.start_dispatch(*given).wait() for _ in range(8)]
    each = backend.get(batches[0].x).nbytes
    del batches
    assert live_after_a_call() <= before + each // 2


@on("emulated/mpi", "emulated/nccl")
def test_a_side_stream_that_fails_raises_on_every_rank(backend, group, monkeypatch):
    def refuse(stream):
        raise RuntimeError("the GPU fell off the bus")

    model = Model(TOKENS).join(backend, group)
    given = inputs(model)
    with monkeypatch.context() as patch:
        if LAST:
            patch.setattr(backend.runtime, "use_stream", refuse)
        with pytest.raises(RuntimeError, match="fell off the bus"):
            model.ep.start_dispatch(*given).wait()
    model.everything()


@on("emulated/nccl")
def test_waiting_on_another_stream_than_the_start(backend, group):
    model, runtime = Model(TOKENS).join(backend, group), backend.runtime
    work = model.ep.start_dispatch(*inputs(model))
    with runtime.use_stream(runtime.new_stream()):
        model.batch = work.wait()
        model.check_batch(model.batch, model.x)
        model.combine()
    runtime.drain()


@several_ranks
@on("cpu/shm")
def test_two_like_layers_are_told_apart(backend, group):
    layers = [moempi.ExpertParallel(10, group) for _ in range(2)]
    model = Model(TOKENS).use(backend, layers[RANK == 1], RANK)
    for model.started in False, True:
        with pytest.raises(ValueError, match=r"^rank 1: the layer is the group's ExpertParallel n"):
            model.dispatch()
