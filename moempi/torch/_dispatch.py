"""``ExpertParallel.dispatch`` as a node of the autograd graph."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from moempi.devices._arguments import as_flag
from moempi.devices._buffer import Array
from moempi.ops._fp8 import dequantize_fp8, quantize_fp8
from moempi.parallel._batch import Batch
from moempi.parallel._layer import ExpertParallel
from moempi.torch._ranks import (
    add_up,
    anchor,
    begin_backward,
    check_tensor,
    context_of_layer,
    eager,
    errors_shared,
    needs_gradients,
    node,
)

_SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FIELDS = [field.name for field in fields(Batch)]


@dataclass(eq=False, slots=True)
class LinkedBatch(Batch):
    """A batch whose dispatch is in the autograd graph, on every rank."""

    _link: Tensor
    """Shaped like ``topk_weights``. It holds nothing, and brings their gradient from a combine."""


@eager
def dispatch(
    ep: ExpertParallel,
    x: Tensor,
    topk_idx: Array,
    topk_weights: Array,
    *,
    fp8: bool = False,
    **options: Any,
) -> Batch:
    """``ep.dispatch``, with a differentiable ``batch.x`` and ``batch.weights``.

    Each needs gradients on all ranks if its source does on any, since the rows come from all.

    Args:
        ep: The layer.
        x: ``[..., H]`` tokens.
        topk_idx: ``[..., K]`` expert ids, -1 for an empty slot.
        topk_weights: ``[..., K]`` weights.
        fp8: Whether to send the tokens as block-scaled FP8. They arrive in ``x``'s dtype, and their
            gradients pass straight through, in that dtype.
        options: ``capacity``, ``drop`` and ``scale``, as for ``ep.dispatch``.
    """
    context = context_of_layer(ep)
    with errors_shared(context, "dispatch"):
        check_tensor("x", x)
        fp8 = as_flag("fp8", fp8)
        if fp8 and options.get("scale") is not None:
            raise ValueError("scale was given, but fp8=True makes its own; pass one of the two")
        if not torch.is_grad_enabled():
            return _send(ep, x, topk_idx, topk_weights, fp8, options)
        if x.requires_grad and x.dtype not in _SUMMABLE:
            raise TypeError(
                f"x needs gradients and has dtype {x.dtype}, in which they cannot be summed; pass "
                "float16, bfloat16, float32 or float64, with fp8=True to send it as FP8"
            )
        if needs_gradients(options.get("scale")):
            raise TypeError("scale needs gradients, which it cannot get; pass scale.detach()")

        mine = [x.requires_grad, needs_gradients(topk_weights)]
        wanted = add_up(context, "dispatch in grad mode", mine, {"dtype": x.dtype}).tolist()
        if not any(wanted):
            return _send(ep, x, topk_idx, topk_weights, fp8, options)
        rows, weights, link, batch = node(
            _Dispatch, x, topk_weights, anchor(x), ep, topk_idx, fp8, options, wanted
        )
        batch.x, batch.weights = rows, weights
        return LinkedBatch(**{name: getattr(batch, name) for name in _FIELDS}, _link=link)


def _send(
    ep: ExpertParallel, x: Tensor, ids: Array, weights: Array, fp8: bool, options: dict[str, Any]
) -> Batch:
    if not fp8:
        return ep.dispatch(x, ids, weights, **options)
    values, scale = quantize_fp8(x)
    batch = ep.dispatch(values, ids, weights, **options | {"scale": scale})
    batch.x, batch.scale = dequantize_fp8(batch.x, batch.scale, x.dtype), None
    return batch


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        topk_weights: Array,
        anchor: Tensor,
        ep: ExpertParallel,
        topk_idx: Array,
        fp8: bool,
        options: dict[str, Any],
        wanted: list[int],
    ) -> tuple[Tensor, Tensor, Tensor, Batch]:
        batch = _send(ep, x, topk_idx, topk_weights, fp8, options)
        outputs = batch.x, batch.weights
        ctx.ep, ctx.handle, ctx.wanted = ep, batch.handle, wanted
        ctx.shape, ctx.dtype = batch.x.shape, x.dtype
        ctx.mark_non_differentiable(*(it for it, by in zip(outputs, wanted, strict=True) if not by))
        ctx.save_for_backward(anchor)
        ctx.set_materialize_grads(False)
        return *outputs, batch.weights.new_zeros(()).expand(batch.topk_idx.shape), batch

    @staticmethod
    def backward(
        ctx: Any,
        grad_rows: Tensor | None,
        grad_weights: Tensor | None,
        grad_topk: Tensor | None,
        _: None,
    ) -> tuple[Tensor | None, ...]:
        context, grad_x = context_of_layer(ctx.ep), None
        with errors_shared(context, "dispatch_backward"):
            (anchor,) = begin_backward(ctx, "dispatch")
            # Experts may have used the rows, or their weights, on only some ranks.
            mine = [grad_rows is not None, grad_weights is not None]
            used = add_up(context, "dispatch's backward pass", mine, None, ctx.handle._plan.serial)
            rows_used, weights_used = (used * ctx.wanted).tolist()
            if rows_used or weights_used:
                if not rows_used:
                    grad_rows = anchor.new_empty((ctx.shape[0], 0), dtype=torch.float32)
                elif grad_rows is None:
                    grad_rows = anchor.new_zeros(ctx.shape, dtype=ctx.dtype)
                if not weights_used:
                    grad_weights = None
                elif grad_weights is None:
                    grad_weights = anchor.new_zeros(ctx.shape[0], dtype=torch.float32)
                grad_x, more = ctx.ep.dispatch_backward(
                    grad_rows, ctx.handle, grad_weights=grad_weights
                )
                if more is not None:
                    grad_topk = more if grad_topk is None else grad_topk + more
        needs_x, needs_topk = ctx.needs_input_grad[:2]
        grad_x = grad_x if needs_x and rows_used else None
        return grad_x, grad_topk if needs_topk else None, *[None] * 6
