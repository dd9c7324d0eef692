"""``ExpertParallel.combine`` as a node of the autograd graph."""

from typing import Any

import torch
from torch import Tensor

from moempi.parallel._batch import Batch
from moempi.parallel._layer import ExpertParallel
from moempi.parallel._plan import Handle
from moempi.torch._dispatch import LinkedBatch
from moempi.torch._ranks import (
    add_up,
    anchor,
    begin_backward,
    check_tensor,
    context_of_layer,
    eager,
    errors_shared,
    node,
)


@eager
def combine(ep: ExpertParallel, y: Tensor, batch: Batch, *, weighted: bool = True) -> Tensor:
    """``ep.combine``, differentiable in ``y`` and in the dispatch's ``topk_weights``.

    The result needs gradients on all ranks or on none. The backward pass is collective, so every
    rank's loss must depend on the result, even where that is empty.

    Args:
        ep: The layer.
        y: ``[R, H']`` rows laid out like ``batch.x``.
        batch: What ``dispatch`` returned.
        weighted: Whether to multiply each row by its routing weight.

    Returns:
        ``[..., H']`` in ``y``'s dtype.
    """
    context = context_of_layer(ep)
    with errors_shared(context, "combine"):
        check_tensor("y", y)
        if not isinstance(batch, Batch):
            raise TypeError(f"batch is of type {type(batch).__name__}; pass dispatch's result")
        link = None
        if torch.is_grad_enabled():
            if isinstance(batch, LinkedBatch):
                link = batch._link
            elif add_up(context, "combine in grad mode", [y.requires_grad]).any():
                link = anchor(y)
        out: Tensor = (
            ep.combine(y, batch.handle, weighted=weighted)
            if link is None
            else node(_Combine, y, link, ep, batch.handle, weighted)
        )
        return out


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, link: Tensor, ep: ExpertParallel, handle: Handle, weighted: bool
    ) -> Tensor:
        out: Tensor = ep.combine(y, handle, weighted=weighted)
        ctx.ep, ctx.handle, ctx.weighted, ctx.linked = ep, handle, weighted, not link.is_leaf
        ctx.save_for_backward(y if weighted else link)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        with errors_shared(context_of_layer(ctx.ep), "combine_backward"):
            (y,) = begin_backward(ctx, "combine")
            if ctx.weighted:
                grad_y, grad_topk = ctx.ep.combine_backward(grad_out, y, ctx.handle)
            else:  # Each row gets a copy of its token's gradient, so y did not have to be kept.
                grad_y, grad_topk = ctx.ep.redispatch(grad_out, ctx.handle).x, None
        return grad_y, grad_topk if ctx.linked else None, None, None, None
