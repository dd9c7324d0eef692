"""The first half of a dispatch: from this rank's routing to a plan that all ranks agree on."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from moempi.comm._transport import Wait
from moempi.devices._arguments import check_routes, check_rows, result_copy
from moempi.devices._dtypes import INT32, INT64, HostArray
from moempi.devices._interface import NO_FAULT, Buffer, Device, Routes, Segments, Shape
from moempi.parallel import _capacity
from moempi.parallel._journeys import post_all
from moempi.parallel._placement import Placement
from moempi.parallel._plan import Layout, Plan, Shares, Traffic, upload_tables

if TYPE_CHECKING:
    from moempi.comm._call import Call

_TOKENS, _CROSSING, _COUNTS = range(3)
"""Columns of what a rank tells each peer: its T, its tokens for the peer, its slots by expert."""


class Routing(NamedTuple):
    """One rank's routing, counted."""

    ids: Buffer
    routes: Routes
    sent: HostArray
    """``[E]`` slots for each expert."""
    numbers: HostArray
    """A row for each rank."""


def count_routes(device: Device, placement: Placement, ids: Buffer) -> Routing:
    """Check and count ``[T, K]`` ids. This is where a dispatch waits for the device."""
    experts, by_rank = placement.num_experts, placement.experts_by_rank
    routes = device.route(ids, experts, placement.tables(device)[0], placement.size)
    tally = device.download(routes.tally)
    if tally[-2] != NO_FAULT or tally[-1] != NO_FAULT:
        check_routes(device, "topk_idx", ids, tally[-2:], experts)
    numbers = np.empty((placement.size, _COUNTS + by_rank.shape[1]), INT64)
    numbers[:, _TOKENS] = len(ids)
    numbers[:, _CROSSING] = tally[experts:-2]
    numbers[:, _COUNTS:] = tally[by_rank]
    return Routing(ids, routes, tally[:experts], numbers)


def _by_source(placement: Placement, theirs: HostArray) -> HostArray:
    return theirs[:, _COUNTS : _COUNTS + len(placement.local_experts)]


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
    by_source = _by_source(placement, theirs)
    quota = _capacity.grant(call, placement, by_source, capacity)
    if quota is None:
        if ids.dtype.kind == "u":  # The batch's dtype must not depend on whether a slot is dropped.
            routing = routing._replace(ids=_capacity.keep_earliest(call, ids, routes, sent))
        return routing, theirs
    if drop == "weight":
        ids = _capacity.keep_heaviest(
            call, placement, ids, weights, routes, sent, by_source, capacity
        )
    else:
        ids = _capacity.keep_earliest(call, ids, routes, quota)
    routing = count_routes(call.device, placement, ids)
    return routing, call.swap(routing.numbers)


class Planner:
    """Makes a plan. Its visitors' maps are filled from tickets, once the call has committed."""

    def __init__(
        self,
        call: Call,
        placement: Placement,
        routing: Routing,
        weights: Buffer,
        theirs: HostArray,
        leading: Shape,
        alignment: int,
    ) -> None:
        device, order = call.device, placement.order
        home = Shares(routing.numbers[:, _CROSSING].tolist(), order)
        visiting = Shares(theirs[:, _CROSSING].tolist(), order)
        check_rows("arriving tokens", visiting.total)
        layout = Layout(_by_source(placement, theirs), alignment)
        starts, self._first_rows, offsets, counts = upload_tables(
            device, np.array(home.starts()), layout.first_rows, layout.offsets, layout.counts
        )
        self._call = call
        self._outbox, tickets = device.write_tickets(
            routing.routes, weights, *placement.tables(device), starts, home.total
        )
        self._inbox = device.empty((visiting.total, self._outbox.shape[1]), INT32)
        labels = None
        if layout.padded:
            labels = device.number_rows(Segments(offsets[:-1], counts), layout.num_rows)
        self.plan = Plan(
            placement=placement,
            device=device,
            serial=call.context.dispatches + 1,
            leading=leading,
            ids=result_copy(device, routing.ids),
            routes=routing.routes,
            sent=routing.sent,
            traffic=Traffic(home, visiting),
            peer_tokens=theirs[:, _TOKENS].tolist(),
            layout=layout,
            offsets=offsets,
            tickets=tickets,
            tokens=device.empty((visiting.total,), INT32),
            rows=device.empty((visiting.total, weights.shape[1]), INT32),
            weights=device.empty((layout.num_rows,), weights.dtype),
            labels=labels,
        )

    def send_tickets(self) -> Wait:
        home, visiting = self.plan.traffic
        return post_all(self._call, self._outbox, home, self._inbox, visiting)

    def read_tickets(self) -> None:
        plan = self.plan
        plan.device.read_tickets(
            self._inbox, self._first_rows, plan.tokens, plan.rows, plan.weights
        )


def plan_slot_sum(plan: Plan, weights: Buffer) -> None:
    """Prepare for summing every row at home."""
    device, slots = plan.device, plan.slots
    slot_weights = device.empty((slots.traffic.home.total,), weights.dtype)
    index = device.place_slots(
        plan.routes, slots.home_runs, by_turn=True, weights=weights, row_weights=slot_weights
    )
    plan.slot_sum = index, slot_weights
