"""Run a ``MoE``'s router in float32 at least, since rounding would change the choice of experts."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from moempi.torch._compat import has_hooks
from moempi.torch._experts import check_result
from moempi.torch._ranks import is_sharded, node


def logits_of(router: nn.Module, tokens: Tensor, num_experts: int) -> Tensor:
    parameters = {name: it for name, it in router.named_parameters() if it.is_floating_point()}
    dtypes = [it.dtype for it in parameters.values()] or [tokens.dtype]
    wide = torch.float64 if torch.float64 in dtypes else torch.float32
    widened = {
        name: it.to(wide)
        for name, it in parameters.items()
        if it.dtype != wide and not is_sharded(it)
    }
    logits: Tensor
    with torch.autocast(tokens.device.type, enabled=False):
        if type(router) is nn.Linear and tokens.dtype != wide and not has_hooks(router):
            weight, bias = (widened.get(it, getattr(router, it)) for it in ("weight", "bias"))
            logits = node(_WideLinear, tokens, weight, bias)
        else:
            # The experts get the same tokens, so a router of the user's must not write to them.
            x = tokens.to(wide, copy=type(router) is not nn.Linear)
            logits = torch.func.functional_call(router, widened, (x,)) if widened else router(x)
    check_result("router", logits, (len(tokens), num_experts))
    result: Tensor = logits.to(wide)
    return result


class _WideLinear(torch.autograd.Function):
    """``linear`` in the weight's dtype, which keeps the tokens in theirs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(tokens, weight)
        return linear(tokens.to(weight.dtype), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        with torch.autocast(grad.device.type, enabled=False):
            return (
                (grad @ weight).to(tokens.dtype) if needs[0] else None,
                grad.T @ tokens.to(weight.dtype) if needs[1] else None,
                grad.sum(0) if needs[2] else None,
            )


def let_one_choice_learn(weights: Tensor, logits: Tensor, ids: Tensor, sigmoid: bool) -> Tensor:
    """Normalized top-1 weights are constant. Give them the gradient of ``p / p.detach()``."""
    scores = torch.nn.functional.logsigmoid(logits) if sigmoid else logits.log_softmax(-1)
    chosen = scores.gather(-1, ids.long())
    return weights * (1 + (chosen - chosen.detach()).nan_to_num())
