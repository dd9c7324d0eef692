"""The rows for one rank's operators, and for the backward calls of a layer of one rank."""

from typing import Any

import numpy as np

import moempi
from moempi.cli.bench._case import Case
from moempi.cli.bench._inputs import Inputs
from moempi.devices._dtypes import FLOAT8, HostArray, wide_float
from moempi.devices._fp8_format import BLOCK
from moempi.ops._permute import Permuted


def permute_tokens(p: Inputs, counts: HostArray | None = None) -> Permuted:
    experts = p.workload.experts
    return moempi.moe_permute(p.x, None, p.ids, p.weights, experts, counts, check=counts is None)


def permute(p: Inputs, group: moempi.Group, *, checked: bool = True) -> Case:
    slots = p.own_slots
    counts = None if checked else _counts(p)

    def check(result: Permuted) -> None:
        rowmap = np.full((p.workload.tokens, p.workload.experts), -1, np.int32)
        np.put_along_axis(rowmap, p.host_ids, np.argsort(slots).reshape(p.host_ids.shape), 1)
        p.expect_rows("the rows", result.tokens, p.host_x, slots)
        p.expect("the row maps", result.rowmap, rowmap)
        p.expect("the weights", result.probs, p.host_weights.take(slots))

    return Case(lambda: permute_tokens(p, counts), check, p.traffic(len(slots)))


def unpermute(
    p: Inputs, group: moempi.Group, *, checked: bool = True, permuted: Permuted | None = None
) -> Case:
    y, rowmap, probs, _ = permuted or permute_tokens(p)
    tokens, experts = p.workload.tokens, p.workload.experts

    def run() -> Any:
        return moempi.moe_unpermute(
            y, rowmap, p.ids, probs, tokens, experts, using_weighted_combine=True, check=checked
        )

    def check(result: Any) -> None:
        p.expect_sums("the sums", result.tokens, p.host_weights, by_rank=False)
        p.expect("the weights", result.probs, p.host_weights)

    return Case(run, check, p.traffic(len(y)))


def combine_backward(p: Inputs, group: moempi.Group) -> Case:
    """With the tokens as the result's gradient, and experts that return their rows."""
    ep = moempi.ExpertParallel(p.workload.experts, group)
    batch, slots, dtype = ep.dispatch(p.x, p.ids, p.weights), p.own_slots, p.host_x.dtype

    def scaled(at: slice) -> HostArray:
        rows = p.host_x[slots[at] // p.workload.topk].astype(wide_float(dtype))
        rows *= p.host_weights.take(slots[at])[:, None]
        return rows.astype(dtype)

    def check(result: tuple[Any, Any]) -> None:
        p.expect_each("the rows' gradients", result[0], (len(slots), p.workload.width), scaled)
        p.expect_squares("the weights' gradients", result[1])

    traffic = p.traffic(2 * len(slots))
    return Case(lambda: ep.combine_backward(p.x, batch.x, batch.handle), check, traffic)


def dispatch_backward(p: Inputs, group: moempi.Group) -> Case:
    """With the experts' rows as their own gradient."""
    ep = moempi.ExpertParallel(p.workload.experts, group)
    batch, ones = ep.dispatch(p.x, p.ids, p.weights), np.ones_like(p.host_weights)
    return Case(
        lambda: ep.dispatch_backward(batch.x, batch.handle)[0],
        lambda result: p.expect_sums("the tokens' gradients", result, ones, by_rank=False),
        p.traffic(len(p.own_slots)),
    )


def gate_traffic(p: Inputs) -> int:
    return p.logits.nbytes + p.host_ids.nbytes + p.host_weights.nbytes


def gate(p: Inputs, group: moempi.Group) -> Case:
    logits = p.rig.arrays.put(p.logits)
    return Case(
        lambda: moempi.topk_gate(logits, p.workload.topk),
        lambda result: p.expect_gate(*result, normalize=True),
        gate_traffic(p),
    )


def number_count(p: Inputs, group: moempi.Group) -> Case:
    counts = _counts(p)
    return Case(
        lambda: moempi.number_count(p.ids, len(counts)),
        lambda result: p.expect("the counts", result, counts),
        p.host_ids.nbytes + counts.nbytes,
    )


def assign_pos(p: Inputs, group: moempi.Group) -> Case:
    ends = _counts(p).cumsum()
    return Case(
        lambda: moempi.assign_pos(p.ids, ends),
        lambda result: p.expect("the positions", result, p.own_slots),
        p.host_ids.nbytes + p.own_slots.nbytes,
    )


def prune(p: Inputs, group: moempi.Group) -> Case:
    """With the mean load as every expert's quota."""
    counts = _counts(p)
    quota = np.full_like(counts, counts.mean())
    position = np.argsort(p.own_slots).reshape(p.host_ids.shape)
    position -= (counts.cumsum() - counts)[p.host_ids]
    return Case(
        lambda: moempi.prune_gate_by_capacity(p.ids, quota, len(quota), 1),
        lambda result: p.expect("the ids", result, np.where(position < quota[0], p.host_ids, -1)),
        2 * p.host_ids.nbytes,
    )


def quantize(p: Inputs, group: moempi.Group) -> Case:
    codes, scales = plain_fp8(p.host_x)

    def check(result: Any) -> None:
        p.expect("the values", p.rig.arrays.get(result.q).view(np.uint8), codes)
        p.expect("the scales", result.scale, scales)

    traffic = p.traffic(0) + codes.nbytes + scales.nbytes
    return Case(lambda: moempi.quantize_fp8(p.x), check, traffic)


def dequantize(p: Inputs, group: moempi.Group) -> Case:
    codes, scales = plain_fp8(p.host_x)
    q, scale, dtype = p.rig.arrays.put(codes), p.rig.arrays.put(scales), p.host_x.dtype

    def wanted(at: slice) -> HostArray:
        values = codes[at].view(FLOAT8).astype(wide_float(dtype))
        values *= scales[at].repeat(BLOCK, axis=1)[:, : codes.shape[1]]
        return values.astype(dtype)

    return Case(
        lambda: moempi.dequantize_fp8(q, scale, dtype),
        lambda result: p.expect_each("the values", result, codes.shape, wanted),
        p.traffic(0) + codes.nbytes + scales.nbytes,
    )


def plain_fp8(x: HostArray) -> tuple[HostArray, HostArray]:
    """The FP8 codes, as uint8, and the scales of finite rows."""
    starts = range(0, x.shape[1], BLOCK)
    codes, scales = np.empty(x.shape, FLOAT8), np.empty((len(x), len(starts)), np.float32)
    for block, start in enumerate(starts):
        values = x[:, start : start + BLOCK].astype(np.float32)
        scales[:, block] = np.abs(values).max(axis=1, initial=1e-4) / 448
        codes[:, start : start + BLOCK] = (values / scales[:, block, None]).clip(-448, 448)
    return codes.view(np.uint8), scales


def _counts(p: Inputs) -> HostArray:
    return np.bincount(p.host_ids.ravel(), minlength=p.workload.experts)
