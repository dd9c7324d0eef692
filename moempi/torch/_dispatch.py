"""``ExpertParallel.dispatch`` under autograd."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from moempi.comm._work import Work
from moempi.comm.control._signature import Signature
from moempi.devices._arguments import as_flag
from moempi.devices._buffer import Array
from moempi.ops._fp8 import dequantize_fp8, quantize_fp8
from moempi.parallel._batch import Batch
from moempi.parallel._dispatch import Dispatch
from moempi.parallel._layer import ExpertParallel
from moempi.torch._ranks import (
    Flagged,
    HandOver,
    Pending,
    add_up,
    anchor,
    begin_backward,
    check_tensor,
    eager,
    errors_shared,
    needs_gradients,
    node,
    state_of_layer,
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
    batch: Batch = _dispatch(False, ep, x, topk_idx, topk_weights, fp8, options)
    return batch


@eager
def start_dispatch(
    ep: ExpertParallel,
    x: Tensor,
    topk_idx: Array,
    topk_weights: Array,
    *,
    fp8: bool = False,
    **options: Any,
) -> Work[Batch]:
    """Start a ``dispatch``, and return at once. The grad mode at the start counts."""
    work: Work[Batch] = _dispatch(True, ep, x, topk_idx, topk_weights, fp8, options)
    return work


def _dispatch(
    started: bool,
    ep: ExpertParallel,
    x: Tensor,
    ids: Array,
    weights: Array,
    fp8: bool,
    options: dict[str, Any],
) -> Any:
    state, tracking = state_of_layer(ep), torch.is_grad_enabled()
    mine = [tracking and needs_gradients(it) for it in (x, weights)]

    def prepare() -> Flagged:
        check_tensor("x", x)
        values, given = x, options
        if mine[0] and x.dtype not in _SUMMABLE:
            raise TypeError(
                f"x needs gradients and has dtype {x.dtype}, in which they cannot be summed; pass "
                "float16, bfloat16, float32 or float64, with fp8=True to send it as FP8"
            )
        if tracking and needs_gradients(options.get("scale")):
            raise TypeError("scale needs gradients, which it cannot get; pass scale.detach()")
        if as_flag("fp8", fp8):
            if options.get("scale") is not None:
                raise ValueError("scale was given, but fp8=True makes its own; pass one of the two")
            values, scale = quantize_fp8(x)
            given = options | {"scale": scale}
        signature = Signature({"dtype_of_x": x.dtype}) if tracking else None
        return Flagged(Dispatch(ep._layer, values, ids, weights, **given), mine, signature)

    pending = Pending(ep, "dispatch in grad mode" if tracking else "dispatch", prepare, started)
    token = link = None
    if tracking and isinstance(x, Tensor):
        token, link = node(_Dispatch, x, weights, anchor(x), pending)
    else:
        with torch.no_grad():
            pending.launch()
    dtype = x.dtype if isinstance(x, Tensor) else None

    def finish(result: tuple[Batch, list[bool]]) -> Batch:
        batch, wanted = result
        if fp8:
            batch.x, batch.scale = dequantize_fp8(batch.x, batch.scale, dtype), None
        if token is None or link is None or not any(wanted):
            return batch
        pending.facts = batch.handle, wanted, batch.x.shape, dtype
        batch.x, batch.weights = HandOver.join(token, pending, (batch.x, batch.weights), wanted)
        return LinkedBatch(**{name: getattr(batch, name) for name in _FIELDS}, _link=link)

    with errors_shared(state, "dispatch"):
        return pending.then(finish)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, topk_weights: Array, anchor: Tensor, pending: Pending
    ) -> tuple[Tensor, Tensor]:
        pending.launch()
        ctx.pending = pending
        ctx.save_for_backward(anchor)
        ctx.set_materialize_grads(False)
        double = str(getattr(topk_weights, "dtype", "")).endswith(("float64", "f8"))
        link = anchor.new_empty((), dtype=torch.float64 if double else torch.float32)
        return anchor.new_empty(0), link.expand(getattr(topk_weights, "shape", ()))

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, grad_topk: Tensor | None) -> tuple[Tensor | None, ...]:
        pending, grad_x = ctx.pending, None
        (grad_rows, grad_weights), pending.gradients = pending.gradients or (None, None), ()
        state, (handle, wanted, shape, dtype) = pending.ep._state, pending.facts
        with errors_shared(state, "dispatch_backward"):
            (anchor,) = begin_backward(ctx, "dispatch")
            # Experts may have used the rows, or their weights, on only some ranks.
            mine = [grad_rows is not None, grad_weights is not None]
            used = add_up(state, "dispatch's backward pass", mine, None, handle.serial)
            rows_used, weights_used = (used * wanted).tolist()
            if rows_used or weights_used:
                if not rows_used:
                    grad_rows = anchor.new_empty((shape[0], 0), dtype=torch.float32)
                elif grad_rows is None:
                    grad_rows = anchor.new_zeros(shape, dtype=dtype)
                if not weights_used:
                    grad_weights = None
                elif grad_weights is None:
                    grad_weights = anchor.new_zeros(shape[0], dtype=torch.float32)
                grad_x, more = pending.ep.dispatch_backward(
                    grad_rows, handle, grad_weights=grad_weights
                )
                if more is not None:
                    grad_topk = more if grad_topk is None else grad_topk + more
        needs_x, needs_topk = ctx.needs_input_grad[:2]
        grad_x = grad_x if needs_x and rows_used else None
        return grad_x, grad_topk if needs_topk else None, None, None, None
