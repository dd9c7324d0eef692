"""The fused gate, with its derivative."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moempi.ops._gate import DEFAULTS, gate_with_scores
from moempi.torch._ranks import check_tensor, eager, node


class Gated(NamedTuple):
    """What ``topk_gate`` returns."""

    topk_idx: Tensor
    topk_weights: Tensor
    scores: Tensor


def topk_gate(logits: Tensor, k: int, **options: Any) -> Gated:
    """``moempi.topk_gate``, differentiable in the logits. No other rank takes part.

    Args:
        logits: ``[..., E]`` float16, bfloat16, float32 or float64.
        k: Experts to choose for each token.
        options: Those of ``moempi.topk_gate``. ``bias`` changes only the choice, so it has no
            gradient.

    Returns:
        int32 ``topk_idx`` and ``topk_weights``, both ``[..., k]``, and every expert's ``[..., E]``
        ``scores`` before bias and scaling. The last two are float32, or float64 for such logits.
    """
    if torch.compiler.is_compiling() and _traceable(logits, options):
        weights, scores, ids = _gate_op(logits, k, **DEFAULTS | options)
        return Gated(ids, weights, scores)
    return _eager_gate(logits, k, options)


@eager
def _eager_gate(logits: Tensor, k: int, options: dict[str, Any]) -> Gated:
    check_tensor("logits", logits)
    if torch.is_grad_enabled():
        return Gated(*node(_Gate, logits, k, options))
    return Gated(*gate_with_scores(logits, k, **options))


def _traceable(logits: object, options: dict[str, Any]) -> bool:
    known = all(name in DEFAULTS for name in options)
    return known and isinstance(logits, Tensor) and isinstance(options.get("bias"), Tensor | None)


def _remember(ctx: Any, results: tuple[Tensor, ...], options: Mapping[str, Any]) -> None:
    ctx.sigmoid = options.get("score") == "sigmoid"
    ctx.normalize = bool(options.get("normalize", True))
    ctx.scaling = float(options.get("scaling", 1.0))
    ctx.save_for_backward(*results)
    ctx.set_materialize_grads(False)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, k: int, options: dict[str, Any]) -> tuple[Tensor, ...]:
        results = gate_with_scores(logits, k, **options)
        _remember(ctx, results, options)
        return results

    @staticmethod
    def backward(
        ctx: Any, _: None, grad_weights: Tensor | None, grad_scores: Tensor | None
    ) -> tuple[Tensor, None, None]:
        # This goes by way of the scores' logarithms, so that nothing divides by a tiny score.
        ids, weights, scores = ctx.saved_tensors
        grad = torch.zeros_like(scores) if grad_scores is None else grad_scores * scores
        total = grad.sum(-1, keepdim=True)
        if grad_weights is not None and ctx.scaling:
            chosen = grad_weights * weights
            chosen_total = chosen.sum(-1, keepdim=True)
            if ctx.normalize:  # Softmax's denominator cancels, so the others' logits get exactly 0.
                chosen = chosen - weights / ctx.scaling * chosen_total
            else:
                total = total + chosen_total
            grad = grad.scatter_add(-1, ids.long(), chosen)
        return grad * (1 - scores) if ctx.sigmoid else grad - scores * total, None, None


@torch.library.custom_op("moempi::topk_gate", mutates_args=())
def _gate_op(
    logits: Tensor,
    k: int,
    bias: Tensor | None,
    *,
    score: str,
    normalize: bool,
    num_groups: int,
    topk_groups: int | None,
    group_top: int,
    scaling: float,
) -> tuple[Tensor, Tensor, Tensor]:
    groups = {"num_groups": num_groups, "topk_groups": topk_groups, "group_top": group_top}
    weighing = {"score": score, "normalize": normalize, "scaling": scaling}
    ids, weights, scores = gate_with_scores(logits, k, bias=bias, **groups, **weighing)
    return weights, scores, ids  # opcheck cannot take an integer tensor first.


@_gate_op.register_fake
def _(logits: Tensor, k: int, bias: Tensor | None, **options: Any) -> tuple[Tensor, ...]:
    slots, wide = (*logits.shape[:-1], k), torch.promote_types(logits.dtype, torch.float32)
    ids = logits.new_empty(slots, dtype=torch.int32)
    return logits.new_empty(slots, dtype=wide), logits.new_empty(logits.shape, dtype=wide), ids


def _setup(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Any) -> None:
    _remember(ctx, (output[2], *output[:2]), keyword_only_inputs)


def _gradients(ctx: Any, grad_weights: Tensor | None, grad_scores: Tensor | None, _: None) -> Any:
    return _Gate.backward(ctx, None, grad_weights, grad_scores)


_gate_op.register_autograd(_gradients, setup_context=_setup)
