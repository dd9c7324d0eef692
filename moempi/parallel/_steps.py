"""The layer's calls once their arguments are checked, as rounds, journeys and kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from moempi.comm._terms import Terms
from moempi.devices._arguments import as_float
from moempi.devices._buffer import Buffer
from moempi.devices._device import Device
from moempi.devices._dtypes import INT64, DType, HostArray
from moempi.parallel import _small
from moempi.parallel._batch import Batch, make_batch
from moempi.parallel._journeys import Outbound, bring_home, values_home, window_bytes
from moempi.parallel._placement import Placement
from moempi.parallel._plan import Handle, Layout, Plan, Request, weights_for
from moempi.parallel._planning import Planner, apply_capacity, count_routes, plan_slot_sum

if TYPE_CHECKING:
    from moempi.comm._call import Call


def dispatch(
    call: Call, placement: Placement, request: Request, alignment: int, rank_invariant: bool
) -> tuple[Batch, HostArray]:
    """The batch, and this rank's slots for each expert before drops. Commits."""
    device, terms, leading, sources, ids, weights, capacity, drop = request
    routing = wanted = count_routes(device, placement, ids)
    theirs = call.agree(device, routing.numbers, terms, window=window_bytes(sources))
    if capacity is not None:
        routing, theirs = apply_capacity(call, placement, routing, weights, theirs, capacity, drop)
    layout = Layout(theirs, len(placement.local_experts), alignment, extra=placement.size)
    serial = call.context.dispatches + 1
    planner = Planner(device, placement, routing, weights, layout, leading, serial)
    if rank_invariant:
        plan_slot_sum(planner.plan, weights)
    return expand(call, Handle(planner.plan), sources, planner), wanted.sent


def expand(
    call: Call, handle: Handle, sources: Sequence[Buffer], planner: Planner | None = None
) -> Batch:
    """Send tokens, and their scales if there are two sources, to their rows. Commits."""
    device, plan = call.device, handle._plan.full
    outs = [device.arrays.result((plan.layout.num_rows, it.shape[1]), it.dtype) for it in sources]
    weights = device.arrays.result(plan.weights.shape, plan.weights.dtype)
    batch = make_batch(device, handle, outs, weights, plan.offsets)
    outbound = Outbound(call, plan, sources)
    if planner is None:
        call.commit()
        outbound.start()
    else:
        planner.deliver(call, outbound.start)
    for part, rows, index, labels in outbound.parts():
        device.kernels.scatter_rows(list(zip(part, outs, strict=True)), rows, index, labels)
    device.arrays.copy(plan.weights, weights)
    return batch


@functools.lru_cache(maxsize=1024)
def _sum_terms(dtype: DType, width: int, weighted: bool, more: bool) -> Terms:
    terms = {"dtype": dtype, "width": width, "weighted_flag": weighted}
    return Terms({**terms, "grad_weights_argument": "given" if more else "absent"})


def reduce(
    call: Call, device: Device, plan: _small.AnyPlan, y: Buffer, weighted: bool, more: bool = False
) -> Buffer:
    """Sum ``[R, H]`` rows into their tokens, from the call's opening round to its commit.

    ``more`` says that the call will go on to ``weight_gradients``.
    """
    terms = _sum_terms(y.dtype, y.shape[1], weighted, more)
    if isinstance(plan, _small.SmallPlan) and not more:
        out = _small.reduce(call, device, plan, y, weighted, terms)
        if out is not None:
            return out
    return _reduce(call, device, plan.full, y, weighted, terms)


def _reduce(
    call: Call, device: Device, plan: Plan, y: Buffer, weighted: bool, terms: Terms
) -> Buffer:
    if plan.slot_sum is None:
        traffic, index, home_weights = plan.traffic, plan.tickets, None
        weights = weights_for(device, plan.weights, y.dtype) if weighted else None

        def make(span: slice, out: Buffer) -> None:
            device.kernels.reduce_rows(y, plan.rows[span], weights, out)
    else:
        slots = plan.slots(device)
        traffic, index = slots.traffic, plan.slot_sum[0]
        home_weights = weights_for(device, plan.slot_sum[1], y.dtype) if weighted else None

        def make(span: slice, out: Buffer) -> None:
            device.kernels.gather_rows(y, slots.rows[span], out)

    width = y.shape[1]
    out = device.arrays.result((len(index), width), y.dtype)
    their_starts = call.agree(
        device,
        np.array(traffic.home.starts, INT64)[:, None],
        terms,
        serial=plan.serial,
        window=traffic.home.total * width * y.dtype.itemsize,
    )
    inbox, whole = bring_home(call, plan.placement, traffic, their_starts.ravel().tolist(), y, make)
    own, place = traffic.visiting.spans[call.link.rank], traffic.home.spans[call.link.rank]
    if not whole and plan.slot_sum is None:
        device.kernels.reduce_twice(y, plan.rows[own], weights, inbox, place, index, out)
    else:
        if not whole:
            make(own, inbox[place])
        device.kernels.reduce_rows(inbox, index, home_weights, out)
    return out.reshape((*plan.leading, width))


def differentiate_sum(
    call: Call, device: Device, plan: Plan, gradient: Buffer, y: Buffer | None
) -> tuple[Buffer, Buffer | None]:
    """The gradients of ``reduce``'s rows and, if ``y`` is given for a weighted sum, its weights."""
    terms = {"dtype": gradient.dtype, "width": gradient.shape[1], "weighted_flag": y is not None}
    call.agree(device, None, terms, serial=plan.serial, window=window_bytes([gradient]))
    out = device.arrays.result((plan.layout.num_rows, gradient.shape[1]), gradient.dtype)
    if y is not None:
        weights = weights_for(device, plan.weights, y.dtype)
        dots = device.arrays.empty(weights.shape, weights.dtype)
    outbound = Outbound(call, plan, [gradient])
    call.commit()

    outbound.start()
    for (source,), rows, index, labels in outbound.parts():
        if y is None:
            device.kernels.scatter_rows([(source, out)], rows, index, labels)
        else:
            device.kernels.scatter_gradient(source, rows, index, labels, weights, y, out, dots)
    return out, None if y is None else weight_gradients(call, plan, dots)


def weight_gradients(call: Call, plan: Plan, values: Buffer) -> Buffer:
    """``[R]`` values as ``[..., K]`` on their tokens' ranks, as the next stage of a call."""
    call.reopen()
    out = values_home(
        call, plan.slots(call.device), as_float(call.device, values, plan.weights.dtype)
    )
    return out.reshape((*plan.leading, out.shape[1]))
