"""What the host's process is set to: its floating-point mode, and its memory limit."""

import contextlib
import platform

import numpy as np
import pytest
from mpi4py import MPI

import moempi
from moempi.devices.cpu import _float_mode, _memory_limit, _pool, _threads
from tests.reference import assert_same

FLUSH = 0x9FC0 if platform.machine() == "x86_64" else 1 << 24
"""What ``torch.set_flush_denormal(True)`` leaves in MXCSR or FPCR."""


@contextlib.contextmanager
def subnormals_flushed():
    tiny, mode = np.full(64, 1e-40, "f4"), _float_mode._swap(FLUSH)
    try:
        yield
        assert not (tiny * np.float32(1.5)).view("i4").any(), "the caller's mode must stay"
    finally:
        _float_mode._swap(mode)


def operators(x, ids, weights, logits):
    rows, rowmap, probs, _ = moempi.moe_permute(x, None, ids, weights, 4)
    yield from moempi.moe_unpermute(
        rows, rowmap, ids, probs, len(x), 4, using_weighted_combine=True
    )
    yield from moempi.topk_gate(logits, 3)
    yield from (quantized := moempi.quantize_fp8(x))
    yield moempi.dequantize_fp8(np.ones_like(quantized[0]), x[:, :1].copy(), "float32")
    yield moempi.random_routing(ids, x[:, :2].copy(), x[:, 2].copy())


def layer(x, ids, weights, logits):
    ep = moempi.ExpertParallel(4, MPI.COMM_SELF)
    for tokens, given, capacity in (9, weights, None), (9, x[:, :2], None), (300, x[:, :2], 99):
        batch = ep.dispatch(
            x[:tokens], ids[:tokens], given[:tokens], capacity=capacity, drop="weight"
        )
        ones = np.ones_like(batch.x)
        yield batch.topk_idx
        yield from (ep.combine(y, batch.handle) for y in (batch.x, ones, ones.astype("f8")))
        yield from ep.combine_backward(x[:tokens], ones, batch.handle)


@pytest.mark.parametrize("calls", [operators, layer])
def test_flushing_subnormals_changes_no_bit(calls, monkeypatch):
    monkeypatch.setattr(_threads, "thread_count", lambda: 2)
    monkeypatch.setattr(_threads, "BYTES_PER_THREAD", 1)
    rng = np.random.default_rng(0)
    x, weights = (rng.random((300, 64)) * 1e-38).astype("f4"), rng.random((300, 2), "f4")
    ids, logits = rng.random((300, 4)).argsort()[:, :2].copy(), rng.random((300, 3), "f4") * 100
    wanted = list(calls(x, ids, weights, logits))
    with subnormals_flushed():
        found = list(calls(x, ids, weights, logits))
    assert sum(((it > 0) & (it < 1e-38)).any() for it in wanted if it.dtype == "f4") >= 2
    for ours, theirs in zip(found, wanted, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "job/memory.max": 1 << 28,
            "job/step/memory.max": "max",
        },
        {"proc/self/cgroup": "0::/\n", "memory.max": 1 << 28},
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/job\n",
            "memory/job/memory.limit_in_bytes": 1 << 28,
        },
    ],
    ids=["an ancestor", "a container", "version 1"],
)
def test_the_pool_goes_by_a_cgroups_limit(files, tmp_path, monkeypatch):
    monkeypatch.setattr(_memory_limit, "_ROOT", tmp_path)
    monkeypatch.setattr(_pool, "ranks_on_node", lambda: 2)
    assert _pool._default_limit() > 1 << 25
    for name, text in files.items():
        path = tmp_path / ("" if name.startswith("proc") else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}")
    assert _pool._default_limit() == 1 << 25
