"""Group one rank's tokens by expert."""

from typing import Literal, NamedTuple, overload

import numpy as np

from moempi.devices._arguments import (
    Counts,
    as_counts,
    as_flag,
    as_int,
    as_num_experts,
    check_ndim,
    check_routes,
    check_rows,
    check_shape,
    check_slots,
    inspect_ids,
    inspect_movable,
    inspect_summable,
    take_numbers,
    take_weights,
)
from moempi.devices._dtypes import FLOAT32, INT32, DType, HostArray
from moempi.devices._interface import Array, Device
from moempi.devices._lookup import device_of


class Permuted(NamedTuple):
    """What ``moe_permute`` returns."""

    tokens: Array
    rowmap: Array
    probs: Array
    scale: Array


class PermutedWithIndices(NamedTuple):
    """What ``moe_permute`` returns with ``return_expert_indices``."""

    tokens: Array
    rowmap: Array
    probs: Array
    scale: Array
    expert_indices: Array


@overload
def moe_permute(
    hidden_states: Array,
    scale: Array | None,
    expert_routemap_topk: Array,
    expert_prob_topk: Array,
    num_experts: int,
    tokens_per_expert: Counts | None = ...,
    padding_alignment: int = ...,
    do_gather: bool = ...,
    using_ue8m0_scale: bool = ...,
    return_expert_indices: Literal[False] = ...,
    override_buffer_size: int = ...,
    *,
    check: bool = ...,
) -> Permuted: ...


@overload
def moe_permute(
    hidden_states: Array,
    scale: Array | None,
    expert_routemap_topk: Array,
    expert_prob_topk: Array,
    num_experts: int,
    tokens_per_expert: Counts | None = ...,
    padding_alignment: int = ...,
    do_gather: bool = ...,
    using_ue8m0_scale: bool = ...,
    return_expert_indices: Literal[True] = ...,
    override_buffer_size: int = ...,
    *,
    check: bool = ...,
) -> PermutedWithIndices: ...


def moe_permute(
    hidden_states: Array,
    scale: Array | None,
    expert_routemap_topk: Array,
    expert_prob_topk: Array,
    num_experts: int,
    tokens_per_expert: Counts | None = None,
    padding_alignment: int = 1,
    do_gather: bool = True,
    using_ue8m0_scale: bool = False,
    return_expert_indices: bool = False,
    override_buffer_size: int = -1,
    *,
    check: bool = True,
) -> Permuted | PermutedWithIndices:
    """Copy each token to one row for each of its experts, grouped by expert.

    An expert's real rows are in token order, and padding follows them.

    Args:
        hidden_states: ``[T, H]`` tokens of any fixed-size dtype.
        scale: None, or ``[T, S]`` scales that move with their tokens.
        expert_routemap_topk: ``[T, K]`` expert ids, -1 for an empty slot.
        expert_prob_topk: ``[T, K]`` weights.
        num_experts: E.
        tokens_per_expert: ``[E]`` slots of each expert, or None to have them counted.
        padding_alignment: Each expert owns a multiple of this many rows.
        do_gather: False leaves the tokens and scales out and gives only the maps and probs.
        using_ue8m0_scale: Whether ``scale`` is int32, four scales a word, and not float32.
        return_expert_indices: Whether to add the ``expert_indices`` field.
        override_buffer_size: If 0 or more, R; ``tokens_per_expert`` is then ignored.
        check: False drops the slots that would have raised. Together with host counts or a buffer
            size, the call then never waits for the GPU.

    Returns:
        ``tokens`` ``[R, H]``, ``rowmap`` ``[T, E]`` int32 (a slot's row, or -1), ``probs`` ``[R]``,
        ``scale`` ``[R, S]`` or ``[0]``, and on request ``expert_indices`` ``[R]`` int32. Padding is
        0, and -1 in ``expert_indices``.
    """
    device = device_of(
        hidden_states=hidden_states,
        scale=scale,
        expert_routemap_topk=expert_routemap_topk,
        expert_prob_topk=expert_prob_topk,
    )
    num_experts = as_num_experts("num_experts", num_experts)
    alignment = as_int("padding_alignment", padding_alignment, 1)
    buffer_size = as_int("override_buffer_size", override_buffer_size, -1)
    do_gather, check = as_flag("do_gather", do_gather), as_flag("check", check)
    with_indices = as_flag("return_expert_indices", return_expert_indices)
    shape, dtype = inspect_movable(device, "hidden_states", hidden_states)
    check_ndim("hidden_states", shape, 2, "[tokens, width]")
    num_tokens, width = shape
    _check_routing(device, expert_routemap_topk, expert_prob_topk, num_tokens)
    scale_dtype = _check_scale(device, scale, num_tokens, using_ue8m0_scale)
    claimed = None
    if buffer_size < 0 and tokens_per_expert is not None:
        claimed = as_counts("tokens_per_expert", tokens_per_expert, num_experts, "num_experts")
        claimed = claimed.reshape(-1)

    num_rows = buffer_size if claimed is None else _rows_needed(claimed, alignment)
    ids = take_numbers(device, expert_routemap_topk)
    routes = device.route(ids, num_experts)
    padded = True
    if check or num_rows < 0:
        tally = device.download(routes.tally)
        if check:
            check_routes(device, "expert_routemap_topk", ids, tally[-2:], num_experts)
        num_rows = _settle_rows(tally[:-2], claimed, alignment, buffer_size)
        padded = num_rows != tally[:-2].sum()
    counts = routes.tally[:num_experts]
    owned = counts if claimed is None else device.upload(claimed)
    segments = device.lay_out(counts, owned, alignment, num_rows)

    weights = take_weights(device, expert_prob_topk)
    probs = device.result((num_rows,), weights.dtype)
    rowmap = device.result((num_tokens, num_experts), INT32)
    rows = device.place_slots(
        routes, segments, by_turn=False, weights=weights, row_weights=probs, dense=rowmap
    )
    labels = device.number_rows(segments, num_rows) if with_indices or padded else None

    tokens = device.result((num_rows if do_gather else 0, width), dtype)
    scales = device.result((0,), scale_dtype)
    if do_gather:
        pairs = [(device.take(hidden_states), tokens)]
        if scale is not None:
            source = device.take(scale)
            scales = device.result((num_rows, source.shape[1]), scale_dtype)
            pairs.append((source, scales))
        device.scatter_rows(pairs, rows, labels=labels if padded else None)
    fields = [device.give(buffer) for buffer in (tokens, rowmap, probs, scales)]
    if with_indices:
        return PermutedWithIndices._make([*fields, device.give(labels)])
    return Permuted._make(fields)


def _check_routing(device: Device, ids: Array, weights: Array, num_tokens: int) -> None:
    shape, _ = inspect_ids(device, "expert_routemap_topk", ids)
    check_ndim("expert_routemap_topk", shape, 2, "[tokens, k]")
    check_shape("expert_routemap_topk", shape, (num_tokens, shape[1]), "one row for each token")
    check_slots("expert_routemap_topk", *shape)
    weights_shape, _ = inspect_summable(device, "expert_prob_topk", weights)
    check_shape("expert_prob_topk", weights_shape, shape, "the shape of expert_routemap_topk")


def _check_scale(device: Device, scale: Array | None, num_tokens: int, ue8m0: bool) -> DType:
    """The dtype of the result's scales."""
    wanted = INT32 if as_flag("using_ue8m0_scale", ue8m0) else FLOAT32
    if scale is None:
        return wanted
    shape, dtype = inspect_movable(device, "scale", scale)
    if dtype.newbyteorder("=") != wanted:
        raise TypeError(f"scale has dtype {dtype}; pass {wanted} with using_ue8m0_scale={ue8m0}")
    check_ndim("scale", shape, 2, "[tokens, scales]")
    check_shape("scale", shape, (num_tokens, shape[1]), "one row for each token")
    return dtype


def _rows_needed(counts: HostArray, alignment: int) -> int:
    check_rows("rows for one expert", int(counts.max()))
    blocks = counts if alignment == 1 else -(-counts // alignment)
    num_rows = int(blocks.sum()) * alignment
    check_rows("expert rows", num_rows)
    return num_rows


def _settle_rows(
    counts: HostArray, claimed: HostArray | None, alignment: int, buffer_size: int
) -> int:
    """R, once what the caller said is shown to fit the real counts."""
    if claimed is not None and not np.array_equal(counts, claimed):
        expert = int((counts != claimed).argmax())
        raise ValueError(
            f"tokens_per_expert[{expert}] is {claimed[expert]}, but the routes send "
            f"{counts[expert]} tokens to expert {expert}; pass None to have them counted"
        )
    needed = _rows_needed(counts, alignment)
    if 0 <= buffer_size < needed:
        raise ValueError(
            f"override_buffer_size is {buffer_size}, but the routes need {needed} rows; "
            "pass a larger size, or check=False to drop what does not fit"
        )
    return max(needed, buffer_size)
