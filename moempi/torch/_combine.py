"""``ExpertParallel.combine`` under autograd."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from moempi.comm._work import Work
from moempi.parallel._batch import Batch
from moempi.parallel._combine import Combine
from moempi.parallel._layer import ExpertParallel
from moempi.parallel._plan import Handle
from moempi.torch._dispatch import LinkedBatch
from moempi.torch._ranks import (
    Flagged,
    HandOver,
    Pending,
    anchor,
    begin_backward,
    check_tensor,
    eager,
    errors_shared,
    needs_gradients,
    node,
    state_of_layer,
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
    out: Tensor = _combine(False, ep, y, batch, weighted)
    return out


@eager
def start_combine(
    ep: ExpertParallel, y: Tensor, batch: Batch, *, weighted: bool = True
) -> Work[Tensor]:
    """Start a ``combine``, and return at once. The grad mode at the start counts."""
    work: Work[Tensor] = _combine(True, ep, y, batch, weighted)
    return work


def _combine(started: bool, ep: ExpertParallel, y: Tensor, batch: Batch, weighted: bool) -> Any:
    state_of_layer(ep)
    tracking = torch.is_grad_enabled()
    link = batch._link if tracking and isinstance(batch, LinkedBatch) else None
    mine = [link is not None or (tracking and needs_gradients(y))]

    def prepare() -> Flagged:
        check_tensor("y", y)
        if isinstance(batch, Handle):
            raise TypeError("batch is a handle; pass the whole batch that dispatch returned")
        if not isinstance(batch, Batch):
            raise TypeError(f"batch is of type {type(batch).__name__}; pass dispatch's result")
        return Flagged(Combine(ep._layer, y, batch.handle, weighted), mine, None)

    pending = Pending(ep, "combine in grad mode" if tracking else "combine", prepare, started)
    token = None
    if tracking and isinstance(y, Tensor) and isinstance(batch, Batch):
        pending.facts = batch.handle, isinstance(weighted, int | np.generic) and weighted
        token = node(_Combine, y, anchor(y) if link is None else link, pending)
    else:
        with torch.no_grad():
            pending.launch()

    def finish(result: tuple[Tensor, list[bool]]) -> Any:
        out, wanted = result
        if token is None or not any(wanted):
            return out
        return HandOver.join(token, pending, (out,), wanted, zeros=True)[0]

    return pending.then(finish)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, link: Tensor, pending: Pending) -> Tensor:
        pending.launch()
        ctx.pending, ctx.linked = pending, not link.is_leaf
        ctx.save_for_backward(y if pending.facts[1] else link)
        return link.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        pending = ctx.pending
        ep, (handle, weighted), (grad_out,) = pending.ep, pending.facts, pending.gradients
        pending.gradients = ()
        with errors_shared(ep._state, "combine_backward"):
            (y,) = begin_backward(ctx, "combine")
            if weighted:
                grad_y, grad_topk = ep.combine_backward(grad_out, y, handle)
            else:  # Each row gets a copy of its token's gradient, so y did not have to be kept.
                grad_y, grad_topk = ep.redispatch(grad_out, handle).x, None
        return grad_y, grad_topk if ctx.linked else None, None
