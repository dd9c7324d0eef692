"""Turn a router's logits into each token's experts and their weights."""

import math
import numbers
from typing import Any, Literal, NamedTuple

import numpy as np

from moempi.devices._arguments import (
    as_flag,
    as_float,
    as_int,
    as_num_experts,
    cached_check,
    check_shape,
    check_slots,
    check_summable,
    weight_dtype,
)
from moempi.devices._buffer import Array, Form
from moempi.devices._dtypes import FLOAT32, DType
from moempi.devices._kernels import GateOptions
from moempi.devices._limits import MAX_TOPK
from moempi.devices._lookup import device_of

_FLOAT32_MAX = float(np.finfo(FLOAT32).max)


class Gated(NamedTuple):
    """What ``topk_gate`` returns."""

    topk_idx: Array
    topk_weights: Array


def topk_gate(
    logits: Array,
    k: int,
    *,
    score: Literal["softmax", "sigmoid"] = "softmax",
    normalize: bool = True,
    bias: Array | None = None,
    num_groups: int = 1,
    topk_groups: int | None = None,
    group_top: int = 2,
    scaling: float = 1.0,
) -> Gated:
    """Choose each token's ``k`` best experts and weigh them, in one kernel.

    Ids are valid and distinct, whatever the logits hold. A token's weights are all NaN if they have
    no value, as with a NaN among its logits or in the bias. Minus infinity masks an expert.

    Args:
        logits: ``[..., E]`` float16, bfloat16, float32 or float64.
        k: Experts to choose for each token.
        score: The function that turns logits into scores.
        normalize: Whether to divide the chosen scores by their sum.
        bias: ``[E]``, added to the scores for the choice but not for the weights.
        num_groups: The number of equal, consecutive groups that the experts form.
        topk_groups: Choose only within this many groups, those whose best experts add up to the
            most. None allows every group.
        group_top: How many of a group's best experts that sum takes.
        scaling: A factor that multiplies the weights last.

    Returns:
        int32 ``topk_idx`` and float32 ``topk_weights`` (float64 for float64 logits), both
        ``[..., k]``, best first, with ties to the larger logit and then to the lower id.
    """
    ids, weights, _ = _gate(
        False, logits, k, score, normalize, bias, num_groups, topk_groups, group_top, scaling
    )
    return Gated(ids, weights)


DEFAULTS: dict[str, Any] = topk_gate.__kwdefaults__ or {}


def gate_with_scores(logits: Array, k: int, **options: Any) -> tuple[Array, Array, Array]:
    """``topk_gate``'s two results, then the ``[..., E]`` scores before bias and scaling."""
    for name in options:
        if name not in DEFAULTS:
            raise TypeError(f"{name} is no option of topk_gate; pass any of {', '.join(DEFAULTS)}")
    return _gate(True, logits, k, **(DEFAULTS | options))


def _gate(
    with_scores: bool,
    logits: Array,
    k: int,
    score: str,
    normalize: bool,
    bias: Array | None,
    num_groups: int,
    topk_groups: int | None,
    group_top: int,
    scaling: float,
) -> tuple[Array, Array, Array]:
    device = device_of(logits=logits, bias=bias)
    arrays = device.arrays
    forms = arrays.inspect(logits), None if bias is None else arrays.inspect(bias)
    options, wide = _check(forms, k, score, normalize, num_groups, topk_groups, group_top)
    shape, factor = forms[0][0], _as_factor(scaling, wide)

    rows = arrays.take_numbers(logits)
    if bias is not None:
        bias = as_float(device, arrays.take_numbers(bias), wide)
    if len(shape) != 2:
        rows = rows.reshape((math.prod(shape[:-1]), shape[-1]))
    scores = arrays.result(rows.shape, wide) if with_scores else None
    ids, weights = device.kernels.topk_gate(rows, bias, options, factor, scores)
    if len(shape) != 2:
        chosen = (*shape[:-1], options.k)
        ids, weights = ids.reshape(chosen), weights.reshape(chosen)
    if scores is not None:
        scores = arrays.give(scores.reshape(shape))
    return arrays.give(ids), arrays.give(weights), scores


@cached_check
def _check(
    forms: tuple[Form, Form | None],
    topk: object,
    score: object,
    normalize: object,
    num_groups: object,
    topk_groups: object,
    group_top: object,
) -> tuple[GateOptions, DType]:
    """The options, and the dtype to compute in."""
    (shape, dtype), bias = forms
    check_summable("logits", dtype)
    if not shape:
        raise ValueError("logits has shape (); pass [..., experts]")
    num_experts = as_num_experts("the number of experts in logits", shape[-1])
    k = as_int("k", topk, 1, MAX_TOPK)
    if k > num_experts:
        raise ValueError(f"k is {k}, but logits has {num_experts} experts; pass at most that")
    check_slots("topk_idx", math.prod(shape[:-1]), k)
    flags = _is_sigmoid(score), as_flag("normalize", normalize)
    groups = _as_groups(num_groups, topk_groups, num_experts, k)
    top = as_int("group_top", group_top, 1, MAX_TOPK)
    if top > max(size := num_experts // groups[0], 2) and groups[0] > 1:
        raise ValueError(f"group_top is {top}, but a group has {size} experts; pass at most that")
    if bias is not None:
        check_summable("bias", bias[1])
        check_shape("bias", bias[0], (num_experts,), "one number for each expert")
    return GateOptions(k, *flags, *groups, top), weight_dtype(dtype)


def _is_sigmoid(score: object) -> bool:
    if isinstance(score, str) and score in ("softmax", "sigmoid"):
        return score == "sigmoid"
    error = ValueError if isinstance(score, str) else TypeError
    raise error(f"score is {score!r:.40}; pass 'softmax' or 'sigmoid'")


def _as_groups(num_groups: object, topk_groups: object, experts: int, k: int) -> tuple[int, int]:
    """Both numbers, or ``(1, 1)`` where the groups cannot change the choice."""
    groups = as_int("num_groups", num_groups, 1)
    size, spare = divmod(experts, groups)
    if spare:
        raise ValueError(f"num_groups is {groups}; pass a divisor of the {experts} experts")
    if topk_groups is None:
        return 1, 1
    kept = as_int("topk_groups", topk_groups, 1)
    if kept > groups:
        raise ValueError(f"topk_groups is {kept}, but num_groups is {groups}; pass at most that")
    if k > kept * size:
        raise ValueError(
            f"k is {k}, but topk_groups={kept} leaves {kept * size} experts to choose from; "
            "lower k or raise topk_groups"
        )
    if kept == groups or size == 1:
        return 1, 1
    return groups, as_int("topk_groups", kept, 1, MAX_TOPK)


def _as_factor(scaling: Any, dtype: DType) -> float:
    if type(scaling) is not float:
        if isinstance(scaling, bool) or not isinstance(scaling, numbers.Real):
            raise TypeError(f"scaling is of type {type(scaling).__name__}; pass a number")
        try:
            scaling = float(scaling)
        except OverflowError:
            scaling = math.inf
    if not abs(scaling) <= _FLOAT32_MAX and (dtype == FLOAT32 or not math.isfinite(scaling)):
        raise ValueError(f"scaling is {scaling}; pass a number that is finite in {dtype}")
    return float(scaling)
