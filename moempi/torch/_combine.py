"""``ExpertParallel.combine`` under eager autograd."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moempi.parallel import Batch, ExpertParallel, Handle, interface_of
from moempi.torch._backward import enter_experts, wrapper_of
from moempi.torch._dispatch import LinkedBatch
from moempi.torch._nodes import (
    Chain,
    Flagged,
    Gradients,
    HandOver,
    Pending,
    anchor,
    needs_gradients,
)
from moempi.torch._ranks import check_tensor, eager, node, state_of_layer


@eager
def eager_combine(
    ep: ExpertParallel, y: Tensor, batch: Batch, weighted: bool, started: bool | Chain = False
) -> Any:
    """The sums, or a ``Work`` of them."""
    state, tracking = state_of_layer(ep), torch.is_grad_enabled()
    link = batch._link if tracking and isinstance(batch, LinkedBatch) else None
    link = link if needs_gradients(link) else None
    mine = [link is not None or (tracking and needs_gradients(y))]
    wrappers: list[Any] = []

    def prepare() -> Flagged:
        check_tensor("y", y)
        if isinstance(batch, Handle):
            raise TypeError("batch is a handle; pass the whole batch that dispatch returned")
        if not isinstance(batch, Batch):
            raise TypeError(f"batch is of type {type(batch).__name__}; pass dispatch's result")
        task = interface_of(ep).combine(y, batch.handle, weighted, copy=started is True)
        wrappers.append(wrapper_of(ep))
        return Flagged(task, mine)

    pending, token = Pending(state, "combine", prepare, started), None
    if tracking and isinstance(y, Tensor) and isinstance(batch, Batch):
        handle, keeps_y = batch.handle, bool(isinstance(weighted, int | np.generic) and weighted)
        linked, chain = link is not None, pending.chain

        def reverse(gradients: Gradients, saved: Sequence[Tensor]) -> Flagged:
            enter_experts(ep, handle if linked else None, chain, wrappers[0])
            return backward_task(ep, handle, gradients[0], saved[0] if keeps_y else None)

        pending.reverse = reverse
        token = node(_Combine, y, anchor(y) if link is None else link, keeps_y, pending)
    else:
        with torch.no_grad():
            pending.launch()
    saved = () if pending.chain is None else (y,)

    def finish(result: tuple[Tensor, list[bool]]) -> Any:
        out, wanted = result
        if token is None or not any(wanted):
            return out
        pending.saved = saved
        return HandOver.join(token, pending, (out,), wanted, zeros=True)[0]

    return pending.then(finish)


def backward_task(
    ep: ExpertParallel, handle: Handle, grad_out: Tensor | None, y: Tensor | None
) -> Flagged:
    return Flagged(interface_of(ep).combine_backward(grad_out, y, handle), [])


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, link: Tensor, keeps_y: bool, pending: Pending) -> Tensor:
        pending.launch()
        ctx.pending, ctx.linked = pending, not link.is_leaf
        ctx.save_for_backward(y if keeps_y and pending.chain is None else link)
        return link.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        (grad_y, grad_topk), _flags = ctx.pending.backward(ctx)
        return grad_y, grad_topk if ctx.linked else None, None, None
