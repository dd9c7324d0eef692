"""Each family of kernels once, at a small and awkward size, gives the CPU's bits on every device.

These are the cases that ``scripts/gpu_check.sh`` runs under compute-sanitizer.
"""

import ml_dtypes
import numpy as np
import pytest

import moempi

TOKENS, K, EXPERTS = 67, 3, 11


def capacity(put, x, ids, weights):
    counts = moempi.number_count(ids, EXPERTS)
    quota = moempi.limit_by_capacity(counts, put(np.full(EXPERTS, 9)), 1)
    return [counts, quota, moempi.prune_gate_by_capacity(ids, quota, EXPERTS, 1)]


def permutation(put, x, ids, weights):
    rows, rowmap, probs, _ = moempi.moe_permute(x, None, ids, weights, EXPERTS, None, 4)
    back = moempi.moe_unpermute(rows, rowmap, ids, probs, TOKENS, EXPERTS, True, True)
    return [rows, rowmap, probs, *back]


def gate(put, x, ids, weights):
    return [*moempi.topk_gate(x, K), *moempi.topk_gate(x, K, score="sigmoid")]


def fp8(put, x, ids, weights):
    values, scale = moempi.quantize_fp8(x)
    return [scale, moempi.dequantize_fp8(values, scale, np.float32)]


def layer(put, x, ids, weights):
    with moempi.Group() as group:
        ep = moempi.ExpertParallel(EXPERTS, group, alignment=4)
        batch = ep.dispatch(x, ids, weights, capacity=9, drop="weight")
        out = ep.combine(batch.x, batch.handle)
        grad_y, grad_weights = ep.combine_backward(x, batch.x, batch.handle)
        grad_x, _ = ep.dispatch_backward(grad_y, batch.handle)
    return [batch.x, batch.weights, batch.topk_idx, out, grad_y, grad_weights, grad_x]


def fixed_layer(put, x, ids, weights):
    """The routes overflow, so every row is written."""
    with moempi.Group() as group:
        ep = moempi.ExpertParallel(EXPERTS, group, alignment=4)
        fixed = ep.fixed(x, K, 70, max_rows=148, overflow="drop")
        batch = fixed.dispatch(x, ids, weights)
        out = fixed.combine(batch.x, batch.handle)
    return [batch.x, batch.weights, batch.device_offsets, batch.topk_idx, out]


@pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("width", [135, 136])
@pytest.mark.parametrize("family", [capacity, permutation, gate, fp8, layer, fixed_layer])
def test_the_device_agrees_with_the_host(backend, family, width):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((TOKENS, width)).astype(ml_dtypes.bfloat16)
    ids = rng.random((TOKENS, EXPERTS)).argsort()[:, :K].astype(np.int32)
    ids[rng.random(ids.shape) < 0.1] = -1
    weights = rng.random(ids.shape, np.float32)

    expected = family(np.asarray, x, ids, weights)
    results = family(backend.put, backend.put(x), backend.put(ids), backend.put(weights))

    for result, wanted in zip(map(backend.get, results), expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        assert result.tobytes() == wanted.tobytes()
