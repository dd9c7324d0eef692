"""Device arrays over any MPI, through a fixed ring of pinned host buffers each way.

The bytes for a peer are cut into chunks. While one chunk is on the wire, later ones are being
copied off the GPU and earlier ones onto it. Every rank works through its chunks in the same global
order, by distance to the peer and then by offset, so the first unfinished chunk always has a buffer
at both ends and the exchange cannot stall.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moempi.comm._link import DATA_TAG, Link, Pending, keep_forever, poll
from moempi.comm._transport import DeviceBlock, DeviceTransport
from moempi.devices._dtypes import HostArray
from moempi.devices._streams import Event
from moempi.devices.cuda._runtime import Runtime

CHUNK_BYTES = 2 << 20
RING_SLOTS = 16


class _Chunk(NamedTuple):
    peer: int
    spans: list[tuple[int, int, int]]
    """The device address, offset in the chunk, and length of each piece."""
    nbytes: int


def _cut(blocks: Sequence[DeviceBlock], peers: Sequence[int]) -> Iterator[_Chunk]:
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


class _Ring:
    """Pinned slots. Each is free, waiting for a copy, or waiting for a message."""

    def __init__(self, memory: HostArray) -> None:
        self.free = [(slot, slot.ctypes.data) for slot in memory.reshape(RING_SLOTS, CHUNK_BYTES)]
        self.copying: deque[tuple[tuple[HostArray, int], _Chunk, Event]] = deque()
        self.flying: deque[tuple[tuple[HostArray, int], _Chunk, Pending]] = deque()
        self.queued: deque[_Chunk] = deque()


class StagedTransport(DeviceTransport):
    def __init__(self, link: Link, runtime: Runtime) -> None:
        super().__init__()
        self._link = link
        self._out = _Ring(runtime.pinned(RING_SLOTS * CHUNK_BYTES))
        self._in = _Ring(runtime.pinned(RING_SLOTS * CHUNK_BYTES))

    def move(
        self, runtime: Runtime, sends: Sequence[DeviceBlock], receives: Sequence[DeviceBlock]
    ) -> None:
        link, out, into = self._link, self._out, self._in
        link.held.append((sends, receives))
        out.queued.extend(_cut(sends, link.peers))
        into.queued.extend(_cut(receives, link.peers[::-1]))
        while out.queued or out.copying or out.flying or into.queued or into.flying:
            if not poll(
                lambda: self._send(runtime) | self._receive(runtime), link.timeout, idle=False
            ):
                missing = [chunk.peer for _, chunk, _ in (*out.flying, *into.flying)]
                raise link.time_out(missing or [link.rank])

    def _send(self, runtime: Runtime) -> bool:
        """Take every step that can be taken now, and say whether there was one."""
        ring, moved = self._out, False
        while ring.queued and ring.free:
            slot, chunk, moved = ring.free.pop(), ring.queued.popleft(), True
            for address, offset, length in chunk.spans:
                runtime.copy(slot[1] + offset, address, length)
            ring.copying.append((slot, chunk, runtime.record()))
        while ring.copying and ring.copying[0][2].done:
            (slot, chunk, _), pending, moved = ring.copying.popleft(), self._link.begin(), True
            self._link.send(pending, slot[0][: chunk.nbytes], chunk.peer, DATA_TAG)
            ring.flying.append((slot, chunk, pending))
        while ring.flying and not ring.flying[0][2].missing():
            ring.free.append(ring.flying.popleft()[0])
            moved = True
        return moved

    def _receive(self, runtime: Runtime) -> bool:
        ring, moved = self._in, False
        while ring.copying and ring.copying[0][2].done:
            ring.free.append(ring.copying.popleft()[0])
            moved = True
        while ring.queued and ring.free:
            slot, chunk, pending = ring.free.pop(), ring.queued.popleft(), self._link.begin()
            self._link.receive(pending, slot[0][: chunk.nbytes], chunk.peer, DATA_TAG)
            ring.flying.append((slot, chunk, pending))
            moved = True
        while ring.flying and not ring.flying[0][2].missing():
            (slot, chunk, _), moved = ring.flying.popleft(), True
            for address, offset, length in chunk.spans:
                runtime.copy(address, slot[1] + offset, length)
            ring.copying.append((slot, chunk, runtime.record()))
        return moved

    def finish(self) -> None:
        # The ring may be dropped with its group, so no copy may be left reading from it.
        ring = self._in
        if ring.copying:
            if not poll(lambda: ring.copying[-1][2].done, self._link.timeout, idle=False):
                raise self._link.time_out([self._link.rank])
            while ring.copying:
                ring.free.append(ring.copying.popleft()[0])

    def close(self, *, abort: bool) -> None:
        if abort:
            keep_forever(self)
