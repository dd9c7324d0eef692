"""Maps for moving something for each slot, where the usual exchange moves it for each token."""

import numpy as np

from moempi.devices._buffer import Buffer
from moempi.devices._device import Device
from moempi.devices._dtypes import INT32, INT64, HostArray
from moempi.devices._kernels import Routes, Segments
from moempi.parallel._expert_map import ExpertMap, Paths
from moempi.parallel._plan import Hop, Layout, Plan, Slots, Splits


def slot_splits(experts: ExpertMap, paths: Paths, sent: HostArray) -> Splits:
    """This rank's slots by the rank of their experts."""
    counts = np.bincount(experts.owner, sent, experts.size).astype(INT64)
    return Splits(counts.tolist(), paths.send_order)


def map_slots(
    device: Device,
    experts: ExpertMap,
    paths: Paths,
    routes: Routes[Buffer],
    sent: HostArray,
    layout: Layout,
    *,
    weights: Buffer | None = None,
    their_starts: list[int] | None = None,
) -> tuple[Slots, Buffer | None]:
    """The maps, and ``[T, K]`` ``weights`` in the order in which their slots are sent.

    With ``their_starts`` the maps serve a sum: each token's slots then stand by ascending expert.
    """
    send = slot_splits(experts, paths, sent)
    recv = Splits(layout.by_source.sum(axis=1).tolist(), paths.recv_order)
    in_order = np.argsort(np.argsort(paths.send_order)[experts.owner], kind="stable")
    starts = np.empty_like(sent)
    starts[in_order] = sent[in_order].cumsum() - sent[in_order]
    lengths = layout.by_source[paths.recv_order].ravel()
    runs = lengths.cumsum() - lengths, lengths, layout.first_rows[paths.recv_order]
    tables = upload_tables(device, starts, sent, *runs)

    packed = None if weights is None else device.arrays.empty((send.total,), weights.dtype)
    by_turn = their_starts is not None
    index = device.kernels.place_slots(
        routes, Segments(*tables[:2]), by_turn=by_turn, weights=weights, row_weights=packed
    )
    rows = device.kernels.number_rows(Segments(*tables[2:4]), recv.total, tables[4])
    return Slots(Hop(send, recv, index, [], [], their_starts or []), rows), packed


def slots_of(plan: Plan, device: Device) -> Slots:
    """A plan's maps, made when first needed and for the current stream alone."""
    stream = device.streams.current()
    if plan.slots is None or plan.slots[0] != stream:
        given = plan.experts, plan.paths, plan.routes, plan.sent, plan.layout
        plan.slots = stream, map_slots(device, *given)[0]
    return plan.slots[1]


def upload_tables(device: Device, *tables: HostArray | list[int]) -> list[Buffer]:
    """Several small tables as flat int32 buffers, for the price of one. The first is a result."""
    joined = np.concatenate(tables, axis=None, dtype=INT32, casting="unsafe")
    uploaded, parts, stop = device.arrays.upload(joined, result=True), [], 0
    for table in tables:
        size = len(table) if isinstance(table, list) else table.size
        parts.append(uploaded[stop : (stop := stop + size)])
    return parts
