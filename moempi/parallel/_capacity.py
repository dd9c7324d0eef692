"""Decide, over all ranks and before any row is sent, which slots an overfull expert keeps."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from moempi.devices._buffer import Buffer
from moempi.devices._dtypes import INT64, HostArray
from moempi.devices._kernels import Routes
from moempi.parallel._journeys import post_all, values_home
from moempi.parallel._placement import Placement
from moempi.parallel._plan import Layout, SlotMaps

if TYPE_CHECKING:
    from moempi.comm._call import Call


def grant(
    call: Call, placement: Placement, by_source: HostArray, capacity: int
) -> HostArray | None:
    """This rank's ``[E]`` quotas if the earliest slots stay, or None if no expert is overfull."""
    earlier = by_source.cumsum(axis=0) - by_source
    granted = np.clip(capacity - earlier, 0, by_source)
    numbers = np.zeros((placement.size, 1 + placement.experts_by_rank.shape[1]), INT64)
    numbers[:, 0] = (granted != by_source).any()
    numbers[:, 1 : 1 + granted.shape[1]] = granted
    theirs = call.swap(numbers)
    return theirs[placement.owner, 1 + placement.local_index] if theirs[:, 0].any() else None


def keep_earliest(call: Call, ids: Buffer, routes: Routes[Buffer], quota: HostArray) -> Buffer:
    """``ids`` with -1 in the slots past their expert's quota."""
    device = call.device
    kept = device.kernels.keep_slots(
        ids.reshape((-1,)), routes.position.reshape((-1,)), device.arrays.upload(quota)
    )
    return kept.reshape(ids.shape)


def keep_heaviest(
    call: Call,
    placement: Placement,
    ids: Buffer,
    weights: Buffer,
    routes: Routes[Buffer],
    sent: HostArray,
    layout: Layout,
    capacity: int,
) -> Buffer:
    """``ids`` with -1 in the slots that their expert's rank, shown all their weights, drops."""
    device = call.device
    slots = SlotMaps(device, placement, routes, sent, layout)
    home, visiting = slots.traffic
    mine = device.arrays.empty((home.total,), weights.dtype)
    arrived, by_row = (device.arrays.empty((visiting.total, 1), weights.dtype) for _ in range(2))
    device.kernels.place_slots(
        routes, slots.home_runs, by_turn=False, weights=weights, row_weights=mine
    )
    call.commit()
    post_all(call, mine, home, arrived, visiting)()
    call.reopen()

    device.kernels.scatter_rows([(arrived, by_row)], slots.rows.reshape((visiting.total, 1)))
    segments = layout.segments(device.arrays.upload(layout.table))
    dropped = values_home(
        call, slots, device.kernels.mark_lightest(by_row.reshape((-1,)), segments, capacity)
    )
    call.reopen()
    # A mark of 0 is within a quota of 1, and a mark of 1 is not.
    quota = device.arrays.upload(np.ones(placement.num_experts, INT64))
    return device.kernels.keep_slots(ids.reshape((-1,)), dropped.reshape((-1,)), quota).reshape(
        ids.shape
    )
