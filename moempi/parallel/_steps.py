"""The layer's calls once their arguments are checked, as rounds, journeys and kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from moempi.devices._arguments import as_float
from moempi.devices._dtypes import INT64, DType, wide_float
from moempi.devices._interface import Buffer, Device
from moempi.parallel._batch import Batch
from moempi.parallel._journeys import Outbound, bring_home, values_home, window_bytes
from moempi.parallel._plan import Handle, Plan
from moempi.parallel._planning import Planner

if TYPE_CHECKING:
    from moempi.comm._call import Call


def expand(
    call: Call, handle: Handle, sources: Sequence[Buffer], planner: Planner | None = None
) -> Batch:
    """Send tokens, and their scales if there are two sources, to their rows. Commits."""
    device, plan = call.device, handle._plan
    layout = plan.layout
    outs = [device.result((layout.num_rows, it.shape[1]), it.dtype) for it in sources]
    weights = device.result(plan.weights.shape, plan.weights.dtype)
    # The caller gets copies, so that nothing done to a batch can change its handle.
    offsets = device.duplicate(plan.offsets)
    ids = device.duplicate(plan.ids.reshape((*plan.leading, plan.ids.shape[1])))
    outbound = Outbound(call, plan, sources)
    if planner is None:
        call.commit()
        outbound.start()
    else:
        planner.deliver(outbound.start)
    for part, rows, index, labels in outbound.parts():
        device.scatter_rows(list(zip(part, outs, strict=True)), rows, index, labels)
    device.copy(plan.weights, weights)
    tables = layout.table[: 2 * len(plan.offsets) - 1].astype(INT64)
    return Batch(
        device.give(outs[0]),
        device.give(weights),
        device.give(outs[1]) if len(outs) > 1 else None,
        tables[len(plan.offsets) :],
        layout.offsets(tables),
        device.give(offsets),
        device.give(ids),
        handle,
    )


def reduce(
    call: Call, device: Device, plan: Plan, y: Buffer, weighted: bool, terms: Mapping[str, object]
) -> Buffer:
    """Sum ``[R, H]`` rows into their tokens, from the call's opening round to its commit."""
    if plan.slot_sum is None:
        traffic, index, home_weights = plan.traffic, plan.tickets, None
        weights = _in_sum_dtype(device, plan.weights, y.dtype) if weighted else None

        def make(span: slice, out: Buffer) -> None:
            device.reduce_rows(y, plan.rows[span], weights, out)
    else:
        traffic, index = plan.slots.traffic, plan.slot_sum[0]
        home_weights = _in_sum_dtype(device, plan.slot_sum[1], y.dtype) if weighted else None

        def make(span: slice, out: Buffer) -> None:
            device.gather_rows(y, plan.slots.rows[span], out)

    width = y.shape[1]
    out = device.result((len(index), width), y.dtype)
    their_starts = call.agree(
        device,
        np.array(traffic.home.starts, INT64)[:, None],
        {"dtype": y.dtype, "width": width, "weighted_flag": weighted, **terms},
        serial=plan.serial,
        window=traffic.home.total * width * y.dtype.itemsize,
    )
    inbox, whole = bring_home(call, plan.placement, traffic, their_starts.ravel().tolist(), y, make)
    own, place = traffic.visiting.spans[call.link.rank], traffic.home.spans[call.link.rank]
    if not whole and plan.slot_sum is None:
        device.reduce_twice(y, plan.rows[own], weights, inbox, place, index, out)
    else:
        if not whole:
            make(own, inbox[place])
        device.reduce_rows(inbox, index, home_weights, out)
    return out.reshape((*plan.leading, width))


def differentiate_sum(
    call: Call, device: Device, plan: Plan, gradient: Buffer, y: Buffer | None
) -> tuple[Buffer, Buffer | None]:
    """The gradients of ``reduce``'s rows and, if ``y`` is given for a weighted sum, its weights."""
    terms = {"dtype": gradient.dtype, "width": gradient.shape[1], "weighted_flag": y is not None}
    call.agree(device, None, terms, serial=plan.serial, window=window_bytes([gradient]))
    out = device.result((plan.layout.num_rows, gradient.shape[1]), gradient.dtype)
    if y is not None:
        weights = _in_sum_dtype(device, plan.weights, y.dtype)
        dots = device.empty(weights.shape, weights.dtype)
    outbound = Outbound(call, plan, [gradient])
    call.commit()

    outbound.start()
    for (source,), rows, index, labels in outbound.parts():
        if y is None:
            device.scatter_rows([(source, out)], rows, index, labels)
        else:
            device.scatter_gradient(source, rows, index, labels, weights, y, out, dots)
    return out, None if y is None else weight_gradients(call, plan, dots)


def weight_gradients(call: Call, plan: Plan, values: Buffer) -> Buffer:
    """``[R]`` values as ``[..., K]`` on their tokens' ranks, as the next stage of a call."""
    call.reopen()
    out = values_home(call, plan.slots, as_float(call.device, values, plan.weights.dtype))
    return out.reshape((*plan.leading, out.shape[1]))


def _in_sum_dtype(device: Device, weights: Buffer, rows: DType) -> Buffer:
    return as_float(device, weights, wide_float(rows))
