"""Recycled memory and threads."""

import gc
import os
import threading
import tracemalloc

import numpy as np
import pytest

import moempi
from moempi.devices.cpu import _pool, _scatter, _threads, _unpermute
from tests import reference, samples
from tests.reference import SUMMABLE, assert_same

MIB = 1 << 20
BYTE = np.dtype("u1")


def address(array):
    return array.__array_interface__["data"][0]


def test_memory_is_recycled_only_once_its_last_view_is_gone():
    pool = _pool.Pool(64 * MIB)
    first = pool.empty((1024, 1024), BYTE)
    where, survivors = address(first), [first[5:].T[::2], memoryview(first.view("f4"))]
    del first
    while survivors:
        assert address(pool.empty((MIB,), BYTE)) != where
        survivors.pop()
    assert address(pool.empty((MIB - 100,), BYTE)) == where


def test_idle_memory_is_bounded_and_can_be_released():
    pool = _pool.Pool(5 * MIB)
    arrays = [pool.empty((size * MIB,), BYTE) for size in (2, 2, 2, 6)]
    assert pool.idle_bytes() == 0
    arrays.clear()
    assert pool.idle_bytes() == 4 * MIB
    pool.release()
    assert pool.idle_bytes() == 0


def test_changing_sizes_do_not_pile_blocks_up():
    pool, rng = _pool.Pool(1 << 40), np.random.default_rng(0)
    for size in rng.integers(MIB // 4, 64 * MIB, 1000):
        pool.empty((int(size),), BYTE)
    assert pool.idle_bytes() <= 2 * 64 * MIB


def test_release_memory_leaves_live_results_alone():
    x, ids = np.full((1, MIB), 3, "u1"), np.zeros((1, 1), int)
    kept, dropped = (moempi.moe_permute(x, None, ids, np.ones((1, 1)), 1).tokens for _ in range(2))
    del dropped
    assert _pool.POOL.idle_bytes() >= MIB
    moempi.release_memory()
    assert _pool.POOL.idle_bytes() == 0
    assert (kept == 3).all()


@pytest.mark.mpi
@pytest.mark.parametrize("call", ["permute", "unpermute", "layer"])
def test_working_memory_grows_with_the_slots_alone(monkeypatch, call):
    monkeypatch.setattr(_pool, "SMALLEST", 1 << 62)  # So that tracemalloc sees everything.
    tokens, topk, experts = 2000, 4, 512
    ids, weights = samples.routing(np.random.default_rng(0), tokens, topk, experts)
    x = np.ones((tokens, 2048), "f4")
    rows, rowmap, probs, _ = moempi.moe_permute(x, None, ids, weights, experts)
    from mpi4py import MPI

    ep = moempi.ExpertParallel(experts, MPI.COMM_SELF)
    run = {
        "permute": lambda: moempi.moe_permute(x, None, ids, weights, experts),
        "unpermute": lambda: moempi.moe_unpermute(rows, rowmap, ids, probs, tokens, experts),
        "layer": lambda: [ep.dispatch(x, ids, weights).x],
    }[call]
    run()
    gc.collect()
    tracemalloc.start()
    results = run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0 < peak - sum(array.nbytes for array in results) < 100 * tokens * topk


@pytest.mark.parametrize(
    ("environment", "allowed", "sharers", "wanted"),
    [
        ({}, 16, 1, 16),
        ({}, 4, 1, 4),
        ({"MPI_LOCALNRANKS": "4"}, 16, 1, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "32"}, 16, 1, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4, 1, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x8),4", "SLURM_CPUS_ON_NODE": "8"}, 8, 1, 2),
        ({}, 8, 4, 2),
        ({"OMP_NUM_THREADS": "6,1", "MPI_LOCALNRANKS": "16"}, 16, 16, 6),
        ({"OMP_NUM_THREADS": "6"}, 2, 1, 2),
        ({"OMP_NUM_THREADS": "many"}, 16, 1, 16),
    ],
)
def test_a_rank_takes_its_share_of_16_cores(monkeypatch, environment, allowed, sharers, wanted):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(_threads, "_container_quota", lambda: None)
    monkeypatch.setattr(_threads, "allowed_cores", lambda: set(range(allowed)))
    monkeypatch.setattr(_threads, "_sharers", sharers)
    monkeypatch.setattr(_threads, "_node_share", _threads._node_share.__wrapped__)
    count = _threads.thread_count()
    monkeypatch.undo()
    assert count == wanted


def test_split_covers_the_range_once_and_passes_errors_on(monkeypatch):
    monkeypatch.setattr(_threads, "thread_count", lambda: 3)
    monkeypatch.setattr(_threads, "_PIECES_PER_THREAD", 1)
    seen, together = [], threading.Barrier(3, timeout=60)
    _threads.split(lambda *span: (seen.append(span), together.wait()), 10, 1 << 30)
    assert sorted(seen) == [(0, 3), (3, 6), (6, 10)]
    with pytest.raises(ZeroDivisionError):
        _threads.split(lambda start, stop: 1 / (stop - 10), 10, 1 << 30)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("width", [320, 333])
@pytest.mark.parametrize("dtype", SUMMABLE, ids=str)
def test_threads_and_streaming_stores_change_no_bit(monkeypatch, threads, width, dtype):
    monkeypatch.setattr(_threads, "thread_count", lambda: threads)
    monkeypatch.setattr(_threads, "BYTES_PER_THREAD", 1)
    monkeypatch.setattr(_scatter, "STREAM_BYTES", 0)
    monkeypatch.setattr(_scatter, "COPY_STREAM_BYTES", 0)
    monkeypatch.setattr(_unpermute, "FEW_SLOTS", 0)
    monkeypatch.setattr(_pool, "SMALLEST", 1000)  # Pooled blocks are aligned, so they stream.
    rng = np.random.default_rng(0)
    x, (ids, weights) = samples.values(rng, (41, width), dtype), samples.routing(rng, 41, 3, 6)
    rows, rowmap, probs, _ = moempi.moe_permute(x, None, ids, weights, 6, None, 4)
    assert_same(rows, reference.permute(x, ids, weights, 6, 4).tokens)
    got = moempi.moe_unpermute(rows, rowmap, ids, probs, 41, 6, True, True)
    for part, wanted in zip(got, reference.unpermute(rows, rowmap, ids, probs, True), strict=True):
        assert_same(part, wanted)


@pytest.mark.parametrize(
    ("fault", "message"),
    [([0, 9], "names expert 9"), ([1, 1], "names expert 1 twice"), ([0, 2], "has a row outside")],
)
def test_threads_name_the_first_bad_token_and_survive_its_garbage(monkeypatch, fault, message):
    monkeypatch.setattr(_threads, "thread_count", lambda: 4)
    monkeypatch.setattr(_threads, "BYTES_PER_THREAD", 1)
    monkeypatch.setattr(_unpermute, "FEW_SLOTS", 0)
    ids, rowmap = np.tile([0, 1], (40, 1)), np.tile(np.int32([0, 1, 2**30]), (40, 1))
    ids[[17, 18, 33]] = fault
    arguments = np.ones((2, 64), "f4"), rowmap, ids, np.ones(2, "f4"), 40, 3
    with pytest.raises(ValueError, match=f"token 17 {message}"):
        moempi.moe_unpermute(*arguments)
    assert (moempi.moe_unpermute(*arguments, check=False).tokens[17] == 1).all()


@pytest.mark.skipif(len(_threads.allowed_cores()) < 2, reason="one core runs no helper thread")
def test_a_helper_thread_keeps_off_the_callers_core(monkeypatch):
    allowed, seen, together = _threads.allowed_cores(), [], threading.Barrier(2, timeout=60)
    monkeypatch.setattr(_threads, "thread_count", lambda: 2)
    monkeypatch.setattr(_threads, "_PIECES_PER_THREAD", 1)
    monkeypatch.setattr(_threads, "_current_core", lambda: min(allowed))
    _threads.split(lambda *_: (seen.append(_threads.allowed_cores()), together.wait()), 2, 1 << 30)
    assert sorted(seen, key=len) == [allowed - {min(allowed)}, allowed]
