"""The first half of a dispatch: from this rank's routing to a plan that all ranks agree on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from moempi.devices._arguments import check_routes, check_rows
from moempi.devices._buffer import Buffer, Shape
from moempi.devices._device import Device
from moempi.devices._dtypes import INT32, INT64, HostArray
from moempi.devices._kernels import Routes
from moempi.devices.cpu._arrivals import COUNTS, CROSSING, TOKENS, tell_peers
from moempi.parallel import _capacity
from moempi.parallel._journeys import post_all
from moempi.parallel._placement import Placement
from moempi.parallel._plan import Layout, Plan, Shares, Traffic

if TYPE_CHECKING:
    from moempi.comm._call import Call


class Routing(NamedTuple):
    """One rank's routing, counted."""

    ids: Buffer
    routes: Routes[Buffer]
    sent: HostArray
    """``[E]`` slots for each expert."""
    numbers: HostArray
    """A row for each rank."""


def count_routes(device: Device, placement: Placement, ids: Buffer) -> Routing:
    """Check and count ``[T, K]`` ids. This is where a dispatch waits for the device."""
    experts, by_rank = placement.num_experts, placement.experts_by_rank
    routes, counted = device.kernels.route(
        ids, experts, placement.tables(device)[0], placement.size
    )
    tally = counted.wait()
    numbers = np.empty((placement.size, COUNTS + by_rank.shape[1]), INT64)
    if tell_peers(tally, by_rank, len(ids), numbers):
        check_routes(device, "topk_idx", ids, tally[-2:].tolist(), experts)
    return Routing(ids, routes, tally[:experts], numbers)


def apply_capacity(
    call: Call,
    placement: Placement,
    routing: Routing,
    weights: Buffer,
    theirs: HostArray,
    capacity: int,
    drop: str,
) -> tuple[Routing, HostArray]:
    """This rank's routing and the others' numbers for it, after drops."""
    ids, routes, sent, _ = routing
    layout = Layout(theirs, len(placement.local_experts), 1)
    quota = _capacity.grant(call, placement, layout.by_source, capacity)
    if quota is None:
        if ids.dtype.kind == "u":  # The batch's dtype must not depend on whether a slot is dropped.
            routing = routing._replace(ids=_capacity.keep_earliest(call, ids, routes, sent))
        return routing, theirs
    if drop == "weight":
        ids = _capacity.keep_heaviest(call, placement, ids, weights, routes, sent, layout, capacity)
    else:
        ids = _capacity.keep_earliest(call, ids, routes, quota)
    routing = count_routes(call.device, placement, ids)
    return routing, call.swap(routing.numbers)


class Planner:
    """Makes a plan. Its visitors' maps are filled from tickets, once the call has committed."""

    def __init__(
        self,
        device: Device,
        placement: Placement,
        routing: Routing,
        weights: Buffer,
        layout: Layout,
        leading: Shape,
        serial: int,
    ) -> None:
        """``layout`` has an extra entry for each rank."""
        theirs, order = layout.theirs, placement.order
        home = Shares(routing.numbers[:, CROSSING].tolist(), order)
        visiting = Shares(theirs[:, CROSSING].tolist(), order)
        check_rows("arriving tokens", visiting.total)
        layout.table[-len(order) :] = home.starts
        table = device.arrays.upload(layout.table)
        starts, self._first_rows = table[-len(order) :], layout.first_rows(table)
        self._outbox, tickets = device.kernels.write_tickets(
            routing.routes, weights, *placement.tables(device), starts, home.total
        )
        self._inbox = device.arrays.empty((visiting.total, self._outbox.shape[1]), INT32)
        labels = None
        if layout.padded:
            labels = device.kernels.number_rows(layout.segments(table), layout.num_rows)
        self.plan = Plan(
            placement=placement,
            device=device,
            serial=serial,
            leading=leading,
            ids=device.arrays.duplicate(routing.ids),
            routes=routing.routes,
            sent=routing.sent,
            traffic=Traffic(home, visiting),
            peer_tokens=theirs[:, TOKENS].tolist(),
            layout=layout,
            offsets=layout.offsets(table),
            tickets=tickets,
            tokens=device.arrays.empty((visiting.total,), INT32),
            rows=device.arrays.empty((visiting.total, weights.shape[1]), INT32),
            weights=device.arrays.empty((layout.num_rows,), weights.dtype),
            labels=labels,
        )

    def deliver(self, call: Call, start_rows: Callable[[], None]) -> None:
        """Commit the call, send the tickets ahead of the rows, and read those that come."""
        plan, outbox, inbox = self.plan, self._outbox, self._inbox
        home, visiting = plan.traffic
        size = 4 * outbox.shape[1]
        # Every rank knows every T, so all agree on whether the tickets fit in the last round.
        if plan.device.on_host and max(plan.peer_tokens) * size <= call.PARCEL_BYTES:
            call.commit([np.asarray(outbox[span]).tobytes() for span in home.spans])
            start_rows()
            spans = visiting.spans
            parcels = [
                call.parcel(rank, (spans[rank].stop - spans[rank].start) * size)
                for rank in plan.placement.order
            ]
            inbox = np.ndarray(inbox.shape, INT32, b"".join(parcels))
        else:
            call.commit()
            wait = post_all(call, outbox, home, inbox, visiting)
            start_rows()
            wait()
        plan.device.kernels.read_tickets(
            inbox, self._first_rows, plan.tokens, plan.rows, plan.weights
        )


def plan_slot_sum(plan: Plan, weights: Buffer) -> None:
    """Prepare for summing every row at home."""
    device, slots = plan.device, plan.slots(plan.device)
    slot_weights = device.arrays.empty((slots.traffic.home.total,), weights.dtype)
    index = device.kernels.place_slots(
        plan.routes, slots.home_runs, by_turn=True, weights=weights, row_weights=slot_weights
    )
    plan.slot_sum = index, slot_weights
