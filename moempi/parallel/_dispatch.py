"""Tokens out to their experts: count, agree, plan, and expand what arrives."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from moempi.devices._buffer import Array, Buffer
from moempi.devices._device import Device
from moempi.devices._dtypes import HostArray, signed
from moempi.devices._kernels import Segments
from moempi.devices._lookup import device_of
from moempi.parallel import _capacity, _copies, _inputs, _small
from moempi.parallel._batch import Batch
from moempi.parallel._counts import EXPERTS, count_routes, make_plan
from moempi.parallel._exchange import Metadata, Outbound
from moempi.parallel._inputs import Layer
from moempi.parallel._plan import Handle, Plan
from moempi.parallel._slots import upload_tables

if TYPE_CHECKING:
    from moempi.comm._collective import Collective


class Dispatch:
    """Making it checks and takes the arguments. Running it is collective."""

    counted = True
    """Whether the slots add to the layer's load."""
    load: HostArray | None = None
    """``[E]`` zeros, on all ranks or on none, which become all ranks' slots before drops."""

    def __init__(
        self,
        layer: Layer,
        x: Array,
        topk_idx: Array,
        topk_weights: Array,
        scale: Array | None = None,
        capacity: int | None = None,
        drop: str = "position",
    ) -> None:
        given = _inputs.take_dispatch(layer, x, topk_idx, topk_weights, scale, capacity, drop)
        self._layer, self._given, self.device = layer, given, given.device

    def copy_inputs(self) -> Dispatch:
        """Let the caller write to them before this has run."""
        self._given.copy_arrays()
        return self

    def run(self, call: Collective) -> Batch:
        layer, device, given = self._layer, self.device, self._given
        call.totals = self.load
        if device.on_host and (batch := _small.dispatch(call, layer, given)) is not None:
            if not self.counted:
                layer.load[layer.experts.local_experts] -= batch.counts
            return batch

        experts, arrays = layer.first_holders, device.arrays
        copied = experts is not layer.experts
        # A token with one slot goes to one rank anyway.
        relayed = layer.relays and given.ids.shape[1] > 1
        paths = experts.relayed if relayed and not copied else experts.direct
        call.phase("count")
        kept, invariant = given.ids, layer.rank_invariant
        if copied and given.capacity is None:
            position, wanted, numbers = _copies.rank_slots(device, experts, kept)
        else:
            mine = count_routes(device, experts, paths, kept, invariant)
            wanted, numbers = mine.sent, mine.numbers
        if not call.flags & call.POSTED:
            call.flags |= call.COUNTED
            theirs = call.agree(device, numbers, given.signature)
        if call.flags & call.POSTED:  # By some ranks, before they heard of a large batch.
            theirs = call.swap(numbers)
        if self.load is not None:
            own = experts.local_experts
            self.load[own] = theirs[:, EXPERTS : EXPERTS + len(own)].sum(0)
        if given.capacity is not None:
            call.phase("drop")
            fewer = _capacity.apply(call, experts, paths, given, mine, theirs)
            if fewer is not None:
                mine = count_routes(device, experts, paths, fewer, invariant)
                theirs = call.swap(mine.numbers)
            kept, position = mine.routes.expert, mine.routes.position
        if copied:
            call.phase("cut")
            chosen, experts = _copies.choose(call, layer, kept, position, theirs), layer.experts
            paths = experts.relayed if relayed else experts.direct
            mine = count_routes(device, experts, paths, chosen, invariant, kept)
            theirs = call.swap(mine.numbers)

        call.phase("plan")
        id_dtype = given.ids.dtype if given.capacity is None else signed(given.ids.dtype)
        facts = layer.state.dispatches + 1, given.leading, id_dtype
        plan, table = make_plan(layer, device, paths, mine, theirs, given.weights, *facts)
        layout, relay = plan.layout, plan.relay
        node_starts: list[HostArray | list[int]] = (
            [] if relay is None else [relay.send.starts, table]
        )
        offsets, counts, first_rows, starts, *far = upload_tables(
            device, layout.offsets, layout.counts, layout.first_rows, mine.send.starts, *node_starts
        )
        first_rows = first_rows.reshape(layout.first_rows.shape)
        outs, weights, ids = _results(device, plan, given.sources)
        if copied:
            fill = arrays.copy if kept.dtype == ids.dtype else arrays.convert
            fill(kept.reshape(ids.shape), ids)
            plan.named = arrays.duplicate(ids)

        def pack(out: Buffer) -> None:
            maps = plan.direct.map, None if copied else ids
            device.kernels.pack_metadata(
                mine.routes, given.weights, experts.rank, starts, out, *maps
            )

        def pack_far(out: Buffer) -> None:
            if relay is not None and mine.by_node is not None:
                routes = mine.by_node[0]
                device.kernels.pack_metadata(
                    routes, given.weights, experts.rank, far[0], out, relay.map
                )

        metadata = Metadata(pack, pack_far, far[1].reshape(table.shape) if far else None)
        outbound = Outbound(device, plan, given.sources, metadata)
        call.prepare(device, outbound)

        labels = plan.labels
        for span, sources, in_place, described in outbound.parts(call):
            tokens, rows = plan.tokens[span], plan.rows[span]
            padding = None if labels is None else (Segments(offsets[:-1], counts), labels)
            if described is not None:
                both = plan.weights, weights
                device.kernels.read_metadata(
                    described, mine.tables.local, first_rows, tokens, rows, both, padding
                )
            pairs = list(zip(sources, outs, strict=True))
            device.kernels.scatter_rows(pairs, rows, tokens if in_place else None, labels)
            labels = None

        if not device.on_host:
            plan.made = device.streams.current(), device.streams.record()
        layer.state.dispatches += 1
        if self.counted:
            np.add(layer.load, wanted, out=layer.load)
        return _batch(arrays.give, plan, outs, weights, offsets, ids)

    def lend(self, batch: Batch, lend: Callable[[Array], Array]) -> Batch:
        batch.x, batch.weights, batch.topk_idx = map(lend, (batch.x, batch.weights, batch.topk_idx))
        batch.device_offsets = lend(batch.device_offsets)
        batch.scale = None if batch.scale is None else lend(batch.scale)
        return batch


def redispatch(
    call: Collective, layer: Layer, x: Array, handle: Handle, scale: Array | None
) -> Batch:
    device = device_of(x=x, scale=scale)
    plan = _small.full_plan(handle, layer, device)
    _inputs.borrow(call, device, plan)
    signature, sources = _inputs.take_redispatch(device, x, scale, plan.leading)
    outs, weights, ids = _results(device, plan, sources)
    device.arrays.copy(plan.weights, weights)
    if plan.named is None:
        device.arrays.convert(plan.routes.expert.reshape(ids.shape), ids)
    else:
        device.arrays.copy(plan.named, ids)
    (offsets,) = upload_tables(device, plan.layout.offsets)
    outbound = Outbound(device, plan, sources)
    call.prepare(device, outbound, signature, plan.serial)

    labels = plan.labels
    for span, arrays, in_place, _ in outbound.parts(call):
        index = plan.tokens[span] if in_place else None
        device.kernels.scatter_rows(
            list(zip(arrays, outs, strict=True)), plan.rows[span], index, labels
        )
        labels = None
    return _batch(device.arrays.give, plan, outs, weights, offsets, ids)


def _results(
    device: Device, plan: Plan, sources: list[Buffer]
) -> tuple[list[Buffer], Buffer, Buffer]:
    """A batch's rows for each source, its weights and its ids."""
    result, num_rows, outs = device.arrays.result, plan.layout.num_rows, []
    for source in sources:
        outs.append(result((num_rows, source.shape[1]), source.dtype))
    ids = result((*plan.leading, plan.rows.shape[1]), plan.id_dtype)
    return outs, result((num_rows,), plan.weights.dtype), ids


def _batch(
    give: Callable[[Buffer], Array],
    plan: Plan,
    outs: list[Buffer],
    weights: Buffer,
    offsets: Buffer,
    ids: Buffer,
) -> Batch:
    # The caller gets copies, so that nothing done to a batch can change its handle.
    scale = give(outs[1]) if len(outs) > 1 else None
    on_host = plan.layout.counts.copy(), plan.layout.offsets.copy()
    return Batch(give(outs[0]), give(weights), scale, *on_host, give(offsets), give(ids), plan)
