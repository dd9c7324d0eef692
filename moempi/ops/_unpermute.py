"""Sum the experts' rows back into one rank's tokens."""

from typing import NamedTuple

from moempi.devices._arguments import (
    as_flag,
    as_float,
    as_int,
    as_num_experts,
    check_ndim,
    check_routes,
    check_rows,
    check_shape,
    check_slots,
    give_numbers,
    inspect_ids,
    inspect_summable,
    take_numbers,
    take_weights,
)
from moempi.devices._dtypes import wide_float
from moempi.devices._interface import NO_FAULT, Array, Buffer
from moempi.devices._lookup import device_of


class Unpermuted(NamedTuple):
    """What ``moe_unpermute`` returns."""

    tokens: Array
    probs: Array


def moe_unpermute(
    hidden_states_unzipped: Array,
    zipped_expertwise_rowmap: Array,
    expert_routemap_topk: Array,
    token_prob_unzipped: Array,
    total_zipped_tokens: int,
    num_experts: int,
    using_mix_precision: bool = True,
    using_weighted_combine: bool = False,
    *,
    check: bool = True,
) -> Unpermuted:
    """Sum each token's rows in ascending expert id, in float32 or float64, and round once.

    Args:
        hidden_states_unzipped: ``[R, H]`` rows: float16, bfloat16, float32 or float64.
        zipped_expertwise_rowmap: The ``[T, E]`` ``rowmap`` from ``moe_permute``.
        expert_routemap_topk: ``[T, K]`` expert ids, -1 for an empty slot.
        token_prob_unzipped: ``[R]`` or ``[R, 1]`` weight of each row.
        total_zipped_tokens: T.
        num_experts: E.
        using_mix_precision: Accepted for Paddle's sake; sums are always made in the wide type.
        using_weighted_combine: Whether to multiply each row by its weight.
        check: False leaves out the slots that would have raised, and never waits for the GPU.

    Returns:
        ``tokens`` ``[T, H]``, zero for a token with no row, and ``probs`` ``[T, K]``, zero for a
        slot with no row.
    """
    device = device_of(
        hidden_states_unzipped=hidden_states_unzipped,
        zipped_expertwise_rowmap=zipped_expertwise_rowmap,
        expert_routemap_topk=expert_routemap_topk,
        token_prob_unzipped=token_prob_unzipped,
    )
    num_tokens = as_int("total_zipped_tokens", total_zipped_tokens, 0)
    num_experts = as_num_experts("num_experts", num_experts)
    as_flag("using_mix_precision", using_mix_precision)
    weighted = as_flag("using_weighted_combine", using_weighted_combine)
    check = as_flag("check", check)
    shape, dtype = inspect_summable(device, "hidden_states_unzipped", hidden_states_unzipped)
    check_ndim("hidden_states_unzipped", shape, 2, "[rows, width]")
    num_rows, width = shape
    check_rows("rows in hidden_states_unzipped", num_rows)
    shape, _ = inspect_ids(device, "zipped_expertwise_rowmap", zipped_expertwise_rowmap)
    wanted = (num_tokens, num_experts)
    check_shape("zipped_expertwise_rowmap", shape, wanted, "[total_zipped_tokens, num_experts]")
    shape, _ = inspect_ids(device, "expert_routemap_topk", expert_routemap_topk)
    check_ndim("expert_routemap_topk", shape, 2, "[tokens, k]")
    check_shape("expert_routemap_topk", shape, (num_tokens, shape[1]), "one row for each token")
    check_slots("expert_routemap_topk", *shape)
    shape, _ = inspect_summable(device, "token_prob_unzipped", token_prob_unzipped)
    if shape != (num_rows, 1):
        check_shape("token_prob_unzipped", shape, (num_rows,), "one weight for each row")

    ids = take_numbers(device, expert_routemap_topk)
    rowmap = take_numbers(device, zipped_expertwise_rowmap)
    row_weights = take_weights(device, token_prob_unzipped).reshape(-1)

    def check_faults(faults: Buffer) -> None:
        if not check:
            return
        faults = device.download(faults)
        check_routes(device, "expert_routemap_topk", ids, faults[:2], num_experts)
        if faults[2] != NO_FAULT:
            raise ValueError(
                f"zipped_expertwise_rowmap: token {faults[2]} has a row outside the {num_rows} "
                "rows of hidden_states_unzipped; pass the rowmap that came with those rows"
            )

    source = take_numbers(device, hidden_states_unzipped)
    weights = as_float(device, row_weights, wide_float(source.dtype)) if weighted else None
    tokens = device.result((num_tokens, width), source.dtype)
    probs = device.unpermute(source, rowmap, ids, row_weights, weights, tokens, check_faults)
    return Unpermuted(give_numbers(device, tokens, dtype), device.give(probs))
