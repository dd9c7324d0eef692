"""The exchange with fixed shapes, beneath ``ep.fixed`` and the layer's small batches.

A dispatch is an all-gather of every rank's tokens and routing, so no rank needs counts from
another. Where the group shares memory, a rank posts them in a slab, and a barrier is all that it
takes. Otherwise they travel as messages of one size. Where the host waits for those, the ranks meet
in a round first, since MPI cannot match the messages of different calls. Where it does not, only
their *tags* show that ranks are in one call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np

from moempi.comm.control._signature import Signature
from moempi.devices._buffer import Buffer, Form
from moempi.devices._device import Device
from moempi.devices._dtypes import INT32, DType, HostArray
from moempi.devices._fixed import (
    FAULTY,
    HEADER_WORDS,
    STATUS_WORDS,
    TAG_BITS,
    FixedLayout,
    FixedMaps,
    Inbox,
)
from moempi.devices._limits import MAX_ROWS
from moempi.parallel._expert_map import ExpertMap

if TYPE_CHECKING:
    from moempi.comm._collective import Collective
    from moempi.comm.transport._interface import Block
    from moempi.comm.transport._shm import Slab

Rows: TypeAlias = Sequence[tuple[int, DType]]
"""The width and dtype of the tokens, and of their scales if there are any."""

_ALIGNMENT = 128


def lay_out(
    experts: ExpertMap,
    topk: int,
    max_tokens: int,
    weights: DType,
    alignment: int,
    by_slot: bool,
    max_rows: int | None = None,
) -> FixedLayout:
    """The layout for a slab. Without ``max_rows``, it has room for any routing."""
    num_local = len(experts.local_experts)
    slots = experts.size * max_tokens * min(topk, num_local)
    padded = slots + min(num_local, slots) * (alignment - 1)
    return FixedLayout(
        owner=experts.owner,
        rank=experts.rank,
        size=experts.size,
        topk=topk,
        max_tokens=max_tokens,
        weights=weights,
        num_local=num_local,
        columns=min(topk, experts.experts_by_rank.shape[1]),
        alignment=alignment,
        num_rows=padded // alignment * alignment if max_rows is None else max_rows,
        row_limit=MAX_ROWS if max_rows is None else max_rows // alignment * alignment,
        by_slot=by_slot,
        shared=True,
    )


def slab_bytes(layout: FixedLayout, rows: Rows, returning_bytes: int) -> int:
    """What a dispatch needs, and a combine of rows of so many bytes."""
    return max(_starts(_forms(layout, rows))[-1], layout.returning_rows * returning_bytes)


def _forms(layout: FixedLayout, rows: Rows) -> list[Form]:
    routing: Form = (layout.size, layout.routing_words), INT32
    return [routing, *(((layout.size * layout.max_tokens, n), dtype) for n, dtype in rows)]


def _starts(forms: Sequence[Form]) -> list[int]:
    starts = [0]
    for shape, dtype in forms:
        starts.append(starts[-1] - -math.prod(shape) * dtype.itemsize // _ALIGNMENT * _ALIGNMENT)
    return starts


def _tag(signature: Signature, serial: int) -> int:
    return (signature.digest + serial) & (1 << TAG_BITS) - 1


def _block(index: int, rows: int) -> slice:
    return slice(index * rows, (index + 1) * rows)


class Copies:
    """With no counts to go by, token t of rank r takes copy ``(r + t) % n`` of an expert's n."""

    def __init__(self, device: Device, experts: ExpertMap) -> None:
        self._device, self._rank, placement = device, experts.rank, experts.placement
        tables = (
            placement.first,
            placement.num_copies,
            placement.expert,
            np.ones(experts.num_experts),
        )
        self._first, self._count, self._expert, self._ones = (
            device.arrays.upload(it.astype(INT32)) for it in tables
        )

    def choose(self, ids: Buffer) -> tuple[Buffer, Buffer]:
        """The ``[T, K]`` physical ids, and room for those that are kept."""
        chosen, kept = (self._device.arrays.empty(ids.shape, INT32) for _ in range(2))
        self._device.kernels.pick_copies(ids, self._first, self._count, chosen, shift=self._rank)
        return chosen, kept

    def name(self, physical: Buffer, out: Buffer) -> None:
        """The way back."""
        self._device.kernels.pick_copies(physical, self._expert, self._ones, out)


class Posts:
    """The buffers and kernels for batches of one shape."""

    def __init__(
        self,
        device: Device,
        experts: ExpertMap,
        layout: FixedLayout,
        rows: Rows,
        slab: Slab | None,
        load: Buffer,
        heartbeat: HostArray | None = None,
    ) -> None:
        self.device, self.experts, self.layout, arrays = device, experts, layout, device.arrays
        self._slab, self._host_waits = slab, heartbeat is None
        self.copies = Copies(device, experts) if experts.placement.has_copies else None
        self.status = arrays.upload(np.full(STATUS_WORDS, -1, INT32))
        self.kernels = device.kernels.fixed(layout, self.status, load, heartbeat)
        self.new_weights = arrays.allocator((layout.num_rows,), layout.weights, result=True)
        self.new_offsets = arrays.allocator((layout.num_local + 1,), INT32, result=True)
        self._mailbox = None if slab is None else slab.mailbox
        self._returning: dict[tuple[int, DType], list[Buffer]] = {}
        self._node_maps: tuple[Buffer, Buffer] | None = None
        nothing = (0, layout.topk)
        self.no_slots = arrays.empty(nothing, INT32), arrays.empty(nothing, layout.weights)
        self._inboxes = [
            Inbox(routing, list(map(arrays.as_bytes, sources)))
            for routing, *sources in self._carve(_forms(layout, rows))
        ]

    def _carve(self, forms: Sequence[Form]) -> list[list[Buffer]]:
        """Buffers of these forms: a set in each half of the slab, or else one new set."""
        if self._slab is None:
            return [[self.device.arrays.empty(*form) for form in forms]]
        places = list(zip(forms, _starts(forms), strict=False))
        return [
            [np.ndarray(*it, half, start) for it, start in places] for half in self._slab.halves
        ]

    def sum_by_node(self, nodes: list[list[int]]) -> None:
        """From now on add up each node's ranks' sums first, for the bits of ``node_sums``."""
        rank, size, tokens = self.layout.rank, self.layout.size, self.layout.max_tokens
        if 1 < len(nodes) < size:
            blocks = np.full((len(nodes), max(map(len, nodes))), -1)
            for row, ranks in zip(blocks, nodes, strict=True):
                row[: len(ranks)] = [peer + size * (peer != rank) for peer in ranks]
            rows = np.where(blocks < 0, -1, blocks * tokens + np.arange(tokens)[:, None, None])
            sums = np.arange(tokens * len(nodes), dtype=INT32).reshape(tokens, -1)
            upload = self.device.arrays.upload
            self._node_maps = upload(rows.astype(INT32).reshape(sums.size, -1)), upload(sums)

    def post(self, sources: Sequence[Buffer], ids: Buffer, weights: Buffer) -> Inbox[Buffer] | None:
        """Put a batch where the group's next round shows it to all, unless it has bad ids."""
        inbox = self._inboxes[self._mailbox.count % 2 if self._mailbox else 0]
        if self.kernels.post(inbox, 0, sources, ids, weights):
            cast(HostArray, self.status)[:] = -1
            return None
        return inbox

    def gather(
        self,
        call: Collective,
        sources: Sequence[Buffer],
        ids: Buffer,
        weights: Buffer,
        signature: Signature,
        serial: int,
        faulty: bool,
    ) -> Inbox[Buffer]:
        """Post a batch, and get the other ranks'. ``faulty`` says that the host has a fault."""
        if self._slab is None:
            self._begin_transfer(call, signature, serial)
        inbox = self._inboxes[self._mailbox.count % 2 if self._mailbox else 0]
        self.kernels.post(inbox, _tag(signature, serial) | FAULTY * faulty, sources, ids, weights)
        if self._slab is not None:
            call.phase("agree")
            call.meet(signature, serial)
        else:
            rank, peers, sends, receives = self.layout.rank, call.channel.peers, [], []
            for buffer in inbox.routing, *inbox.sources:
                rows = len(buffer) // self.layout.size
                sends += [(peer, buffer[_block(rank, rows)]) for peer in peers]
                receives += [(peer, buffer[_block(peer, rows)]) for peer in peers]
            self._transfer(call, sends, receives)
        call.phase("expand")
        return inbox

    def returning(self, width: int, dtype: DType) -> Buffer:
        """Where the next round's rows go back. In a slab, it has only as many as fit."""
        views = self._returning.get((width, dtype))
        if views is None:
            rows = self.layout.returning_rows
            if self._slab is not None:
                rows = min(rows, len(self._slab.halves[0]) // max(width * dtype.itemsize, 1))
            views = [view for (view,) in self._carve([((rows, width), dtype)])]
            self._returning = {(width, dtype): views}
        return views[self._mailbox.count % 2 if self._mailbox else 0]

    def combine(
        self,
        call: Collective,
        maps: FixedMaps[Buffer],
        y: Buffer | None,
        weighted: bool,
        returning: Buffer,
        out: Buffer,
        signature: Signature,
        serial: int,
    ) -> None:
        """Send the sums of ``y`` back, or else NaN, and add up in ``[T, H]`` those that come."""
        if self._slab is None:
            self._begin_transfer(call, signature, serial)
            if not self.device.on_host:
                self.kernels.post(self._inboxes[0], _tag(signature, serial), [], *self.no_slots)
        call.phase("reduce")
        if y is None:
            self.kernels.withhold(maps, returning)
        else:
            self.kernels.reduce(maps, y, weighted, returning)
        if self._slab is not None:
            call.phase("agree")
            call.meet(signature, serial)
        else:
            self._send_back(call, returning)
        call.phase("reduce")
        if self._node_maps is None:
            self.kernels.add_up(maps, returning, weighted, out)
        else:
            (ranks, nodes), reduce_rows = self._node_maps, self.device.kernels.reduce_rows
            sums = self.device.arrays.empty((len(out) * nodes.shape[1], out.shape[1]), out.dtype)
            reduce_rows(returning, ranks[: len(sums)], None, sums)
            reduce_rows(sums, nodes[: len(out)], None, out)

    def spoil(self, maps: FixedMaps[Buffer], out: Buffer) -> None:
        """After ``combine``, make the sums that a fault has touched NaN."""
        self.kernels.spoil(maps, self._inboxes[0].routing, out)

    def _send_back(self, call: Collective, returning: Buffer) -> None:
        """Send each rank its block; on a GPU, after the header of a post with no tokens."""
        (rank, size), peers = (self.layout.rank, self.layout.size), call.channel.peers
        inbox, rows, sends, receives = self._inboxes[0], self.layout.block_rows, [], []
        if not self.device.on_host:
            words, each = inbox.routing.reshape((-1,)), self.layout.routing_words
            headers = [words[start : start + HEADER_WORDS] for start in range(0, len(words), each)]
            sends += [(peer, headers[rank]) for peer in peers]
            receives += [(peer, headers[peer]) for peer in peers]
        sends += [(peer, returning[_block(peer, rows)]) for peer in peers]
        receives += [(peer, returning[_block(size + peer, rows)]) for peer in peers]
        self._transfer(call, sends, receives)

    def _begin_transfer(self, call: Collective, signature: Signature, serial: int) -> None:
        if self._host_waits:
            call.agree(None, None, signature, serial=serial, last=True)
        else:
            call.channel.begun += 1

    def _transfer(self, call: Collective, sends: list[Block], receives: list[Block]) -> None:
        call.phase("transfer")
        call.transports.start(self.device, sends, receives)()
