"""How rows travel along a plan's hops: out to the experts' ranks, and back.

On each hop a rank reaches its own rows directly, and those of its node's other ranks too when the
call has shared memory. All others need messages, and what is in reach is worked on while they fly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from moempi.devices._buffer import Buffer, Form
from moempi.devices._device import Device
from moempi.devices._dtypes import INT32, HostArray
from moempi.devices._kernels import metadata_width
from moempi.parallel._expert_map import Paths
from moempi.parallel._plan import Hop, Plan, Relay, Slots

if TYPE_CHECKING:
    from moempi.comm._collective import Collective

_ALIGNMENT = 64

Blocks: TypeAlias = list[tuple[int, Buffer]]


class Part(NamedTuple):
    """Some of the tokens that this rank's experts get."""

    span: slice
    """Which of them."""
    arrays: Sequence[Buffer]
    """Their rows in each source."""
    in_place: bool
    """Whether those are still among the sender's other rows, at the plan's ``tokens``."""
    metadata: Buffer | None


class Metadata(NamedTuple):
    """How a dispatch makes the metadata that goes with its tokens, and with it the hops' maps."""

    pack: Callable[[Buffer], None]
    """Fills the buffer for the direct hop."""
    pack_far: Callable[[Buffer], None]
    """Fills that for other nodes."""
    relay_table: Buffer | None


class Outbound:
    """Tokens on their way to the experts."""

    def __init__(
        self,
        device: Device,
        plan: Plan,
        sources: Sequence[Buffer],
        metadata: Metadata | None = None,
    ) -> None:
        self._device, self._plan, self._sources, self._metadata = device, plan, sources, metadata
        self._hops = [plan.direct] if plan.relay is None else [plan.direct, plan.relay.onward]
        self._words = metadata_width(plan.rows.shape[1], plan.weights.dtype) if metadata else 0

    @property
    def window_bytes(self) -> int:
        forms = self._published(self._plan.experts.rank)
        return sum(rows * width * dtype.itemsize + _ALIGNMENT for (rows, width), dtype in forms)

    def _published(self, rank: int) -> list[Form]:
        """What a rank puts in its window: for each hop its inputs, and then their metadata."""
        forms: list[Form] = []
        for hop in self._hops:
            for source in self._sources:
                forms.append(((hop.their_inputs[rank], source.shape[1]), source.dtype))
            forms.append(((hop.their_totals[rank], self._words), INT32))
        return forms

    def _carve(self, window: HostArray, rank: int) -> list[list[Buffer]]:
        views: list[Buffer] = []
        start, each = 0, len(self._sources) + 1
        for shape, dtype in self._published(rank):
            views.append(view := np.ndarray(shape, dtype, window, start))
            start += -(-view.nbytes // _ALIGNMENT) * _ALIGNMENT
        return [views[:each], views[each:]]

    def _like_sources(self, rows: int) -> list[Buffer]:
        empty = self._device.arrays.empty
        return [empty((rows, source.shape[1]), source.dtype) for source in self._sources]

    def _for_metadata(self, rows: int) -> Buffer:
        return self._device.arrays.empty((rows, self._words), INT32)

    def allocate(self, shared: bool) -> None:
        paths, relay = self._plan.paths, self._plan.relay
        self._peers = peers = ([] if paths.relayed else paths.far) + ([] if shared else paths.near)
        self._boxes: list[tuple[list[Buffer], list[Buffer]]] = []
        """For each hop, what is packed for ``peers``; and what arrives, then its metadata."""
        self._packed: list[Buffer] = []
        """Each hop's metadata, unless the window holds it."""
        for hop in self._hops:
            if peers:
                sent, count = hop.send.span_of(peers).stop, hop.recv.span_of(peers).stop
                arrived = [*self._like_sources(count), self._for_metadata(count)]
                self._boxes.append((self._like_sources(sent), arrived))
            if not shared:
                self._packed.append(self._for_metadata(hop.send.total))
        if relay is not None:
            count = relay.recv.total
            self._far_out = self._like_sources(relay.send.starts[self._plan.experts.node])
            self._far_in = [] if shared else self._like_sources(count)
            places = self._device.arrays.empty(
                (count if self._words else 0, relay.map.shape[1]), INT32
            )
            self._far_metadata = (
                self._for_metadata(relay.send.total),
                self._for_metadata(count),
                places,
            )

    def parts(self, call: Collective) -> Iterator[Part]:
        """Move the tokens, once the call has committed. Each part lasts until the call ends."""
        call.phase("pack")
        relay, rank = self._plan.relay, self._plan.experts.rank
        self._views: dict[int, list[list[Buffer]]] = {}
        if call.shm is not None:
            self._views = {r: self._carve(part, r) for r, part in call.shm.rows.parts.items()}
            self._packed = [views[-1] for views in self._views[rank] if views]
            self._far_in = self._views[rank][1][:-1]
        if self._metadata is not None:
            self._metadata.pack(self._packed[0])
        if relay is None:
            yield from self._cross(call, 0, self._sources, [], [])
            return
        yield from self._cross(call, 0, self._sources, *self._pack_far(relay))
        call.phase("relay")
        if self._metadata is not None and (table := self._metadata.relay_table) is not None:
            _, arrived, places = self._far_metadata
            kernels = self._device.kernels
            kernels.relay_metadata(arrived, places, table, self._packed[1], relay.onward.map)
        yield from self._cross(call, 1, self._far_in, [], [])

    def _pack_far(self, relay: Relay) -> tuple[Blocks, Blocks]:
        experts, kernels = self._plan.experts, self._device.kernels
        outgoing, incoming = self._far_out, self._far_in
        if self._metadata is not None:
            packed, *arrived = self._far_metadata
            self._metadata.pack_far(packed)
            kernels.scatter_rows([(self._plan.direct.map, relay.places)], relay.map)
            outgoing, incoming = [packed, relay.places, *outgoing], [*arrived, *incoming]
        kernels.scatter_rows(list(zip(self._sources, self._far_out, strict=True)), relay.map)
        return far_blocks(self._plan, relay, outgoing), [
            block
            for it in incoming
            for block in relay.recv.blocks(it, experts.sources[experts.rank])
        ]

    def _cross(
        self,
        call: Collective,
        which: int,
        inputs: Sequence[Buffer],
        sends: Blocks,
        receives: Blocks,
    ) -> Iterator[Part]:
        """Take one hop, and move some other blocks in the same transfer."""
        hop, metadata, peers = self._hops[which], self._packed[which], self._peers
        kernels, near, rank = self._device.kernels, self._plan.paths.near, self._plan.experts.rank

        def part(span: slice, arrays: Sequence[Buffer], in_place: bool, described: Buffer) -> Part:
            span = slice(hop.first + span.start, hop.first + span.stop)
            return Part(span, arrays, in_place, described if self._words else None)

        if peers:
            packed, arrived = self._boxes[which]
            kernels.scatter_rows(list(zip(inputs, packed, strict=True)), hop.map)
            for outgoing, incoming in zip([*packed, metadata], arrived, strict=True):
                sends += hop.send.blocks(outgoing, peers)
                receives += hop.recv.blocks(incoming, peers)
        wait = call.transfer(sends, receives) if sends or receives else None
        if call.shm is not None:
            if which == 0:  # Relayed tokens were received into the window.
                for source, view in zip(inputs, self._views[rank][0], strict=False):
                    kernels.publish_rows(source, hop.map, hop.send.span_of(near), view)
            call.shm.mailbox.arrive()
        call.phase("expand")
        yield part(hop.recv.spans[rank], inputs, True, metadata[hop.send.spans[rank]])
        if call.shm is not None:
            call.shm.mailbox.wait()
            for peer in near:
                span, start = hop.recv.spans[peer], hop.their_starts[peer]
                if span.stop > span.start:
                    *arrays, theirs = self._views[peer][which]
                    yield part(span, arrays, True, theirs[start : start + span.stop - span.start])
        if wait is not None:
            call.phase("transfer")
            wait()
        if peers and len(arrived[-1]):
            call.phase("expand")
            yield part(hop.recv.span_of(peers), arrived[:-1], False, arrived[-1])


def far_blocks(plan: Plan, relay: Relay, buffers: Sequence[Buffer]) -> Blocks:
    """Each other node's share of buffers laid out by ``relay.send``, for its gateway."""
    gateways = plan.experts.gateways
    nodes = [node for node in range(len(gateways)) if node != plan.experts.node]
    return [(gateways[node], rows) for it in buffers for node, rows in relay.send.blocks(it, nodes)]


Make: TypeAlias = Callable[[slice, Buffer], None]
"""``make(span, out)`` computes the rows that go back for a span of the items that a rank got."""


class Inbound:
    """A row for each item that a hop brought, on its way back to the rank that sent it."""

    inbox: Buffer
    """The rows of the items that this rank sent. It may be shared memory, so use it in the call."""

    def __init__(
        self,
        device: Device,
        paths: Paths,
        rank: int,
        hop: Hop,
        like: Buffer,
        *,
        in_node: bool = False,
        after: Hop | None = None,
    ) -> None:
        """``like`` has the rows' width and dtype. In a window, those of ``after`` come first."""
        self._device, self._paths, self._rank, self._hop = device, paths, rank, hop
        self._width, self._dtype = like.shape[1], like.dtype
        self._far, self._after = [] if in_node else paths.far, after
        self._rows = hop.send.spans[rank].stop if in_node else hop.send.total

    @property
    def window_bytes(self) -> int:
        return self._rows * self._width * self._dtype.itemsize

    def allocate(self, shared: bool) -> None:
        self._shared = shared
        self._outboxes: list[tuple[list[int], slice, Buffer]] = []
        empty = self._device.arrays.empty
        for peers in self._far, [] if shared else self._paths.near:
            if peers:
                span = self._hop.recv.span_of(peers)
                outbox = empty((span.stop - span.start, self._width), self._dtype)
                self._outboxes.append((peers, span, outbox))
        if not shared:
            self.inbox = empty((self._rows, self._width), self._dtype)

    def run(
        self,
        call: Collective,
        make: Make,
        *,
        own: bool,
        others: tuple[Blocks, Blocks] | None = None,
    ) -> slice | None:
        """Move the rows, and some ``others`` in the same transfer, once the call has committed.

        This rank's own rows are made if ``own`` says so, or to fill a wait for messages. Otherwise
        the span of its own items is returned, for the caller to fuse them into its sum.
        """
        call.phase("reduce")
        hop, rank, first = self._hop, self._rank, self._hop.first
        shm = call.shm if self._shared else None
        sends, receives = others or ([], [])
        if shm is not None:
            self.inbox = self._window(shm.rows.parts[rank], rank, 0, self._rows)
        for peers, span, outbox in self._outboxes:
            make(slice(first + span.start, first + span.stop), outbox)
            sends += hop.recv.blocks(outbox, peers, span.start)
            receives += hop.send.blocks(self.inbox, peers)
        wait = call.transfer(sends, receives) if sends or receives else None
        if shm is not None:
            for peer in self._paths.near:
                span = hop.recv.spans[peer]
                if count := span.stop - span.start:
                    out = self._window(shm.rows.parts[peer], peer, hop.their_starts[peer], count)
                    make(slice(first + span.start, first + span.stop), out)
            shm.mailbox.arrive()
        span = hop.recv.spans[rank]
        left: slice | None = slice(first + span.start, first + span.stop)
        if left is not None and (own or wait is not None):
            make(left, self.inbox[hop.send.spans[rank]])
            left = None
        call.phase("transfer")
        if wait is not None:
            wait()
        if shm is not None:
            shm.mailbox.wait()
        call.phase("reduce")
        return left

    def _window(self, memory: HostArray, rank: int, start: int, count: int) -> HostArray:
        start += 0 if self._after is None else self._after.their_totals[rank]
        offset = start * self._width * self._dtype.itemsize
        return np.ndarray((count, self._width), self._dtype, memory, offset)


class SlotValues:
    """A value for each expert row, on its way by message to its slot on the token's rank."""

    def __init__(
        self, device: Device, paths: Paths, rank: int, slots: Slots, values: Buffer
    ) -> None:
        """The ``[R]`` values need not be ready before ``run``."""
        self._kernels, self._slots = device.kernels, slots
        self._values = values.reshape((len(values), 1))
        self._back = Inbound(device, paths, rank, slots.hop, self._values)
        self._back.allocate(False)
        self._out = device.arrays.result(slots.hop.map.shape, values.dtype)

    def run(self, call: Collective) -> Buffer:
        """The ``[T, K]`` result, zero in an empty slot, once the call has committed."""
        gather, slots, out = self._kernels.gather_rows, self._slots, self._out
        self._back.run(
            call, lambda span, rows: gather(self._values, slots.rows[span], rows), own=True
        )
        gather(self._back.inbox, slots.hop.map.reshape((-1,)), out.reshape((out.size, 1)))
        return out
