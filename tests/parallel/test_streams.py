"""A layer and its handles may be used on any stream. The emulator fails on a missing wait."""

import contextlib
import gc

import numpy as np
import pytest

import moempi
from tests.ranks import SIZE, on

pytestmark = pytest.mark.mpi
each_transport = on("emulated/mpi", "emulated/cuda-mpi", "emulated/nccl")

TOKENS, EXPERTS = 12, 2 * SIZE
IDS = (np.arange(TOKENS)[:, None] + np.arange(2)) % EXPERTS
X = np.arange(TOKENS * 4, dtype=np.float32).reshape(TOKENS, 4)


@contextlib.contextmanager
def elsewhere(backend):
    with backend.runtime.use_stream(backend.runtime.new_stream()):
        yield


def dispatch(backend, ep):
    return ep.dispatch(backend.put(X), backend.put(IDS), backend.put(np.full(IDS.shape, 3, "f4")))


def ones_for(backend, batch):
    return backend.put(np.ones(batch.x.shape, "f4"))


@each_transport
@pytest.mark.parametrize("rank_invariant", [False, True])
def test_a_dropped_handle_lives_until_the_other_stream_is_done(backend, group, rank_invariant):
    ep = moempi.ExpertParallel(EXPERTS, group, rank_invariant=rank_invariant)
    batch = dispatch(backend, ep)
    with elsewhere(backend):
        out = ep.combine(ones_for(backend, batch), batch.handle)
    del batch
    gc.collect()
    backend.runtime.drain()  # The dispatch's stream first, which would now reuse the memory.
    assert (backend.get(out) == 6).all()


@each_transport
def test_every_call_on_a_handle_follows_its_dispatch(backend, group):
    ep = moempi.ExpertParallel(EXPERTS, group, alignment=4)
    batch = dispatch(backend, ep)
    for _ in range(2):  # What the first stream adds to the handle must not race with the second.
        with elsewhere(backend):
            again = ep.redispatch(backend.put(X), batch.handle)
            gradient, y = backend.put(np.ones_like(X)), ones_for(backend, batch)
            _, grad_weights = ep.combine_backward(gradient, y, batch.handle)
        with elsewhere(backend):
            grad_x, _ = ep.dispatch_backward(ones_for(backend, batch), batch.handle)
    wanted = backend.get(batch.x)
    del batch
    backend.runtime.drain()
    assert np.array_equal(backend.get(again.x), wanted)
    assert (backend.get(grad_weights) == X.shape[1]).all()
    assert (backend.get(grad_x) == 2).all()


@each_transport
def test_a_layer_dispatches_on_one_stream_after_another(backend, group):
    ep, outs = moempi.ExpertParallel(EXPERTS, group), []
    for _ in range(3):
        with elsewhere(backend):
            batch = dispatch(backend, ep)
            outs.append(ep.combine(batch.x, batch.handle))
    del ep, batch
    backend.runtime.drain()
    assert all(np.array_equal(backend.get(out), 6 * X) for out in outs)


@on("emulated/mpi")
def test_a_handle_from_one_array_library_serves_another(backend, group):
    """Each library has a current stream of its own, as CuPy and torch do."""
    other = type(backend)(private=True)
    other.runtime.streams = backend.runtime.streams
    ep = moempi.ExpertParallel(EXPERTS, group)
    batch = dispatch(backend, ep)
    with elsewhere(other):
        y = ones_for(other, batch)
        _, grad_weights = ep.combine_backward(other.put(np.ones_like(X)), y, batch.handle)
        out = ep.combine(y, batch.handle)
        del batch
        assert (other.get(out) == 6).all()
        assert (other.get(grad_weights) == X.shape[1]).all()
    backend.runtime.drain()


@on("emulated/mpi")
def test_held_handles_do_not_pile_up(backend, group):
    ep, side = moempi.ExpertParallel(EXPERTS, group), backend.runtime.new_stream()
    for _ in range(40):
        batch = dispatch(backend, ep)
        with backend.runtime.use_stream(side):
            backend.get(ep.combine(ones_for(backend, batch), batch.handle))
    assert len(backend.device.streams.held) < 20
