"""Decide, over all ranks and before any row is sent, which slots an overfull expert keeps."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from moempi.devices._buffer import Buffer
from moempi.devices._dtypes import INT64, HostArray
from moempi.devices._kernels import Segments
from moempi.parallel._counts import EXPERTS, Counted
from moempi.parallel._exchange import SlotValues
from moempi.parallel._expert_map import ExpertMap, Paths
from moempi.parallel._inputs import DispatchArguments
from moempi.parallel._plan import Layout
from moempi.parallel._slots import map_slots, upload_tables

if TYPE_CHECKING:
    from moempi.comm._collective import Collective


def apply(
    call: Collective,
    experts: ExpertMap,
    paths: Paths,
    given: DispatchArguments,
    mine: Counted,
    theirs: HostArray,
) -> Buffer | None:
    """The ids with -1 in the dropped slots, or None if no expert on any rank is overfull."""
    device, capacity = call.device, given.capacity or 0
    by_source = theirs[:, EXPERTS : EXPERTS + len(experts.local_experts)]
    quota = _grant(call, experts, by_source, capacity)
    if quota is None:
        return None
    position = mine.routes.position
    if given.drop == "weight":
        # A mark of 0 is within a quota of 1, and a mark of 1 is not.
        position = _mark_lightest(call, experts, paths, given.weights, mine, by_source, capacity)
        quota = np.ones(experts.num_experts, INT64)
    flat = given.ids.reshape((-1,)), position.reshape((-1,))
    return device.kernels.keep_slots(*flat, device.arrays.upload(quota)).reshape(given.ids.shape)


def _grant(
    call: Collective, experts: ExpertMap, by_source: HostArray, capacity: int
) -> HostArray | None:
    """This rank's ``[E]`` quotas if the earliest slots stay, or None if no expert is overfull."""
    earlier = by_source.cumsum(axis=0) - by_source
    granted = np.clip(capacity - earlier, 0, by_source)
    numbers = np.zeros((experts.size, 1 + experts.experts_by_rank.shape[1]), INT64)
    numbers[:, 0] = (granted != by_source).any()
    numbers[:, 1 : 1 + granted.shape[1]] = granted
    theirs = call.swap(numbers)
    return theirs[experts.owner, 1 + experts.local_index] if theirs[:, 0].any() else None


def _mark_lightest(
    call: Collective,
    experts: ExpertMap,
    paths: Paths,
    weights: Buffer,
    mine: Counted,
    by_source: HostArray,
    capacity: int,
) -> Buffer:
    """``[T, K]``: 1 in the slots that their expert's rank, shown all their weights, drops."""
    device, rank, layout = call.device, experts.rank, Layout(by_source, 1)
    known = experts, paths, mine.routes, mine.sent, layout
    slots, packed = map_slots(device, *known, weights=weights)
    send, recv, peers = slots.hop.send, slots.hop.recv, call.channel.peers
    arrived, by_row = (device.arrays.empty((recv.total, 1), weights.dtype) for _ in range(2))
    call.commit()
    if packed is not None:
        wait = call.transfer(send.blocks(packed, peers), recv.blocks(arrived, peers))
        device.arrays.copy(packed[send.spans[rank]], arrived[recv.spans[rank]])
        wait()
    call.reopen()

    device.kernels.scatter_rows([(arrived, by_row)], slots.rows.reshape((recv.total, 1)))
    segments = Segments(*upload_tables(device, layout.offsets[:-1], layout.counts))
    marks = device.kernels.mark_lightest(by_row.reshape((-1,)), segments, capacity)
    home = SlotValues(device, paths, rank, slots, marks)
    call.commit()
    dropped = home.run(call)
    call.reopen()
    return dropped
