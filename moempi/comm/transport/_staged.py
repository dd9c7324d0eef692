"""Device arrays over any MPI, through a fixed ring of pinned host buffers each way.

The bytes for a peer are cut into chunks. While one chunk is on the wire, later ones are being
copied off the GPU and earlier ones onto it, on a stream for each direction. Every rank works
through its chunks in the same global order, by distance to the peer and then by offset, so the
first unfinished chunk always has a buffer at both ends and the exchange cannot stall.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moempi.comm.control._channel import Channel, Requests, keep_forever
from moempi.comm.control._timeouts import Pace
from moempi.comm.transport._interface import Blocks, Transport, Wait
from moempi.devices._dtypes import HostArray
from moempi.devices._streams import Event, Streams
from moempi.devices.cuda._buffer import DeviceArray
from moempi.devices.cuda._runtime import Runtime

CHUNK_BYTES = 2 << 20
RING_SLOTS = 16


class _Chunk(NamedTuple):
    peer: int
    spans: list[tuple[int, int, int]]
    """The device address, offset in the chunk, and length of each piece."""
    nbytes: int


def _cut(blocks: Blocks[DeviceArray], peers: Sequence[int]) -> Iterator[_Chunk]:
    by_peer: dict[int, list[tuple[int, int]]] = {peer: [] for peer in peers}
    for peer, buffer in blocks:
        by_peer[peer].append((buffer.address, buffer.nbytes))
    for peer, extents in by_peer.items():
        spans, filled = [], 0
        for address, left in extents:
            while left:
                length = min(left, CHUNK_BYTES - filled)
                spans.append((address, filled, length))
                address, left, filled = address + length, left - length, filled + length
                if filled == CHUNK_BYTES:
                    yield _Chunk(peer, spans, filled)
                    spans, filled = [], 0
        if spans:
            yield _Chunk(peer, spans, filled)


class _Slot(NamedTuple):
    memory: HostArray
    address: int


class _Ring:
    """Pinned slots. Each is free, waiting for a copy, or waiting for a message."""

    def __init__(self, runtime: Runtime) -> None:
        memory = runtime.pinned(RING_SLOTS * CHUNK_BYTES).reshape(RING_SLOTS, CHUNK_BYTES)
        self.stream = runtime.new_stream()
        self.free = [_Slot(slot, slot.ctypes.data) for slot in memory]
        self.copying: deque[tuple[_Slot, _Chunk, Event]] = deque()
        self.flying: deque[tuple[_Slot, _Chunk, Requests]] = deque()
        self.queued: deque[_Chunk] = deque()


class StagedTransport(Transport[DeviceArray]):
    def __init__(self, channel: Channel, runtime: Runtime) -> None:
        self._channel, self._runtime = channel, runtime
        self._out, self._in = _Ring(runtime), _Ring(runtime)
        self._filled = Event()
        """The end of the copies onto the GPU so far."""

    def start(
        self, streams: Streams, sends: Blocks[DeviceArray], receives: Blocks[DeviceArray]
    ) -> Wait:
        channel, out, into, ready = self._channel, self._out, self._in, streams.record()
        channel.held.append((sends, receives))
        for ring in out, into:
            with self._runtime.use_stream(ring.stream):
                self._runtime.wait(ready)
        out.queued.extend(_cut(sends, channel.peers))
        into.queued.extend(_cut(receives, channel.peers[::-1]))
        self._step()

        def missing() -> list[int]:
            return [chunk.peer for _, chunk, _ in (*out.flying, *into.flying)] or [channel.rank]

        def wait() -> None:
            while out.queued or out.copying or out.flying or into.queued or into.flying:
                channel.wait(self._step, missing, Pace.BUSY)
            if receives:
                streams.wait(self._filled)
                streams.hold(into)  # The group may be dropped while copies still read the ring.

        return wait

    def _step(self) -> bool:
        """Take every step that can be taken now, and say whether there was one."""
        return self._send() | self._receive()

    def _send(self) -> bool:
        ring, channel, moved = self._out, self._channel, False
        while ring.queued and ring.free:
            self._copy(ring, ring.free.pop(), ring.queued.popleft())
            moved = True
        while ring.copying and ring.copying[0][2].done:
            (slot, chunk, _), requests, moved = ring.copying.popleft(), channel.requests(), True
            channel.send(requests, slot.memory[: chunk.nbytes], chunk.peer)
            ring.flying.append((slot, chunk, requests))
        while ring.flying and ring.flying[0][2].done():
            ring.free.append(ring.flying.popleft()[0])
            moved = True
        return moved

    def _receive(self) -> bool:
        ring, channel, moved = self._in, self._channel, False
        while ring.queued and (ring.free or (ring.copying and ring.copying[0][2].done)):
            slot = ring.free.pop() if ring.free else ring.copying.popleft()[0]
            chunk, requests, moved = ring.queued.popleft(), channel.requests(), True
            channel.receive(requests, slot.memory[: chunk.nbytes], chunk.peer)
            ring.flying.append((slot, chunk, requests))
        while ring.flying and ring.flying[0][2].done():
            (slot, chunk, _), moved = ring.flying.popleft(), True
            self._filled = self._copy(ring, slot, chunk)
        return moved

    def _copy(self, ring: _Ring, slot: _Slot, chunk: _Chunk) -> Event:
        runtime = self._runtime
        with runtime.use_stream(ring.stream):
            for address, offset, length in chunk.spans:
                if ring is self._out:
                    runtime.copy(slot.address + offset, address, length)
                else:
                    runtime.copy(address, slot.address + offset, length)
            end = runtime.record()
        ring.copying.append((slot, chunk, end))
        return end

    def finish(self) -> None:
        self._channel.wait(lambda: self._filled.done, lambda: [self._channel.rank], Pace.IDLE)

    def close(self, *, abort: bool) -> None:
        if abort:
            keep_forever(self)
