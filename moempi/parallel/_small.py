"""A short cut for small batches on the host, when all ranks share a node.

For a few tokens, planning costs far more than moving them. So each rank posts its tokens and their
routing in the group's mailbox, and works its own rows out from what all have posted. Results have
the same bits as on the usual path, which takes over whenever one rank cannot post.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from moempi.comm._terms import Terms
from moempi.devices._buffer import Buffer, Shape
from moempi.devices._device import Device
from moempi.devices._dtypes import INT32, INT64, HostArray
from moempi.devices.cpu._arrivals import COUNTS, DECLINED, SLOT_WORDS
from moempi.parallel._batch import Batch, make_batch
from moempi.parallel._placement import Placement
from moempi.parallel._plan import Handle, Layout, Plan, Request, weights_for
from moempi.parallel._planning import Planner, count_routes

if TYPE_CHECKING:
    from moempi.comm._call import Call
    from moempi.comm._mailbox import Half
    from moempi.devices.cpu._kernels import CpuKernels


@dataclass(eq=False)
class SmallPlan:
    """What ``combine`` needs. Fields that a ``Plan`` also has mean the same."""

    placement: Placement
    device: Device
    serial: int
    leading: Shape
    ids: HostArray
    layout: Layout
    weights: HostArray
    most: int
    """The tokens that each rank had room for."""
    tokens: HostArray
    """``[N]`` place in the mailbox of each visiting token, in rank and token order."""
    rows: HostArray
    """``[N, K]`` their rows."""
    starts: list[int]
    """``[W + 1]`` where each rank's visiting tokens start among those of all ranks."""
    partials: HostArray
    """``[T, W]`` places of each own token among those."""

    @functools.cached_property
    def full(self) -> Plan:
        """The plan that the usual path would have made. No other rank is needed for it."""
        device, placement = self.device, self.placement
        routing = count_routes(device, placement, self.ids)
        unsent = np.zeros(self.ids.shape, self.weights.dtype)
        plan = Planner(
            device, placement, routing, unsent, self.layout, self.leading, self.serial
        ).plan
        source, token = np.divmod(self.tokens, max(self.most, 1))
        own_last = np.argsort(source == placement.rank, kind="stable")
        plan.tokens, plan.rows, plan.weights = token[own_last], self.rows[own_last], self.weights
        return plan


AnyPlan = Plan | SmallPlan


def dispatch(
    call: Call, placement: Placement, request: Request, alignment: int
) -> tuple[Batch, HostArray] | None:
    """The batch and this rank's slots for each expert; or None on all ranks, with the call open."""
    device, terms, leading = request[:3]
    ids, weights = np.asarray(request.ids), np.asarray(request.weights)
    kernels = cast("CpuKernels", device.kernels)
    mailbox = call.mailbox(device, terms)
    if mailbox is None:
        return None
    notes = mailbox.current.notes
    most, posted = _post(device, mailbox.current, placement, request)
    call.meet(mailbox)
    mailbox.turn_over()

    size, experts = placement.size, len(placement.local_experts)
    view = notes, most, placement.owner, placement.local_index, placement.rank
    theirs, starts = np.empty((size, COUNTS + experts), INT64), np.empty(size + 1, INT64)
    visiting = kernels.count_notes(*view, ids.shape[1], theirs, starts)
    if visiting == DECLINED:
        return None
    layout = Layout(theirs, experts, alignment, extra=size)
    table, num_rows = layout.table, layout.num_rows
    plan = SmallPlan(
        placement=placement,
        device=device,
        serial=call.context.dispatches + 1,
        leading=leading,
        ids=ids.copy(),
        layout=layout,
        weights=np.empty(num_rows, weights.dtype),
        most=most,
        tokens=np.empty(visiting, INT32),
        rows=np.empty((visiting, ids.shape[1]), INT32),
        starts=starts.tolist(),
        partials=np.empty((len(ids), size), INT32),
    )
    sent = np.empty(placement.num_experts, INT64)
    maps = plan.tokens, plan.rows, plan.weights.view(INT32), plan.partials, sent
    kernels.read_notes(*view, starts, layout.first_rows(table), weights.itemsize // 4, *maps)
    labels = device.kernels.number_rows(layout.segments(table), num_rows) if layout.padded else None
    outs = [device.arrays.result((num_rows, box.shape[1]), box.dtype) for box in posted]
    row_weights = device.arrays.duplicate(plan.weights)
    batch = make_batch(device, Handle(plan), outs, row_weights, layout.offsets(table))
    call.meet(mailbox, last=True)
    device.kernels.scatter_rows(
        list(zip(posted, outs, strict=True)), plan.rows, plan.tokens, labels
    )
    return batch, sent


def _post(
    device: Device, half: Half, placement: Placement, request: Request
) -> tuple[int, list[HostArray]]:
    """Post or decline. Returns the tokens that a rank has room for, and all ranks' sources."""
    (notes, space), sources, (count, topk) = half, request.sources, request.ids.shape
    rank, size, row_bytes = placement.rank, placement.size, 0
    for source in sources:
        row_bytes += source.shape[1] * source.dtype.itemsize
    # Leave room for each token's partial sums, or combine would need the full plan after all.
    most = len(space) // (size * min(topk or 1, size) * row_bytes or 1)
    most = min(most, (notes.shape[1] - 1) // (SLOT_WORDS * topk or 1))
    if count > most:
        notes[rank, 0] = DECLINED
        return most, []
    ids, weights = np.asarray(request.ids), np.asarray(request.weights)
    cast("CpuKernels", device.kernels).write_note(ids, weights, placement.num_experts, notes, rank)
    posted, start = [], 0
    for source in sources:
        box = np.ndarray((size * most, source.shape[1]), source.dtype, space, start)
        device.arrays.copy(source, box[rank * most : rank * most + count])
        posted.append(box)
        start += box.nbytes
    return most, posted


def reduce(
    call: Call,
    device: Device,
    plan: SmallPlan,
    y: Buffer,
    weighted: bool,
    terms: Terms,
) -> Buffer | None:
    """Sum ``[R, H]`` rows into their tokens in one round, unless the partial sums do not fit."""
    mailbox, rank, width = call.mailbox(device, terms, plan.serial), plan.placement.rank, y.shape[1]
    if mailbox is None or plan.starts[-1] * width * y.dtype.itemsize > len(mailbox.current.rows):
        return None
    out = device.arrays.result((len(plan.partials), width), y.dtype)
    sums = np.ndarray((plan.starts[-1], width), y.dtype, mailbox.current.rows)
    weights = weights_for(device, plan.weights, y.dtype) if weighted else None
    device.kernels.reduce_rows(
        y, plan.rows, weights, sums[plan.starts[rank] : plan.starts[rank + 1]]
    )
    call.meet(mailbox, last=True)
    mailbox.turn_over()
    device.kernels.reduce_rows(sums, plan.partials, None, out)
    return out.reshape((*plan.leading, width))
