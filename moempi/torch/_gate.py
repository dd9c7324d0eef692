"""The fused gate, with its derivative."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moempi.ops._gate import gate_with_scores
from moempi.torch._ranks import check_tensor, eager, node


class Gated(NamedTuple):
    """What ``topk_gate`` returns."""

    topk_idx: Tensor
    topk_weights: Tensor
    scores: Tensor


@eager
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
    check_tensor("logits", logits)
    if torch.is_grad_enabled():
        return Gated(*node(_Gate, logits, k, options))
    return Gated(*gate_with_scores(logits, k, **options))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, k: int, options: dict[str, Any]) -> tuple[Tensor, ...]:
        results = gate_with_scores(logits, k, **options)
        ctx.sigmoid = options.get("score") == "sigmoid"
        ctx.normalize = bool(options.get("normalize", True))
        ctx.scaling = float(options.get("scaling", 1.0))
        ctx.save_for_backward(*results)
        ctx.set_materialize_grads(False)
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
