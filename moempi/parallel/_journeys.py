"""How rows travel: out to the experts' ranks, and back home.

A rank reaches its own rows directly, and those of its node's other ranks too when the call has
shared windows. All other ranks need messages. They come first in every buffer, so one kernel
launch serves all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from moempi.comm._transport import Block, Wait
from moempi.devices._buffer import Buffer
from moempi.devices._dtypes import DType, HostArray
from moempi.parallel._placement import Placement
from moempi.parallel._plan import Plan, Shares, SlotMaps, Traffic

if TYPE_CHECKING:
    from moempi.comm._call import Call
    from moempi.devices.cpu._kernels import CpuKernels

_ALIGNMENT = 64


def window_bytes(sources: Sequence[Buffer]) -> int:
    """The shared memory that ``Outbound`` needs to publish these."""
    return sum(source.nbytes + _ALIGNMENT for source in sources)


def _view(window: HostArray, start: int, rows: int, width: int, dtype: DType) -> HostArray:
    return np.ndarray((rows, width), dtype, window, start)


def _published(window: HostArray, like: Sequence[Buffer], rows: int) -> list[HostArray]:
    views, start = [], 0
    for source in like:
        views.append(_view(window, start, rows, source.shape[1], source.dtype))
        start += -(-views[-1].nbytes // _ALIGNMENT) * _ALIGNMENT
    return views


def _split(call: Call, placement: Placement) -> tuple[list[int], list[int]]:
    """The ranks that need messages in this call, and those in reach, with this one last."""
    count = placement.size - (len(call.windows) or 1)
    return placement.order[:count], placement.order[count:]


def _blocks(buffer: Buffer, shares: Shares, peers: Sequence[int]) -> list[Block]:
    return [(peer, buffer[shares.spans[peer]]) for peer in peers]


def post_all(call: Call, source: Buffer, sent: Shares, out: Buffer, received: Shares) -> Wait:
    """Start an all-to-all of small items, by messages alone."""
    rank, peers = call.link.rank, call.link.peers
    wait = call.post(_blocks(source, sent, peers), _blocks(out, received, peers))
    call.device.arrays.copy(source[sent.spans[rank]], out[received.spans[rank]])
    return wait


class Outbound:
    """Tokens on their way to the experts. Make it before the call commits, and start it after."""

    def __init__(self, call: Call, plan: Plan, sources: Sequence[Buffer]) -> None:
        self._call, self._plan, self._sources = call, plan, sources
        self._far, self._near = _split(call, plan.placement)
        device, (home, visiting) = call.device, plan.traffic
        self._packed: list[Buffer] = []
        self._arrived: list[Buffer] = []
        far_end = home.spans[self._near[0]].start
        if self._far:
            arriving = visiting.spans[self._near[0]].start
            for source in sources:
                self._packed.append(device.arrays.empty((far_end, source.shape[1]), source.dtype))
                self._arrived.append(device.arrays.empty((arriving, source.shape[1]), source.dtype))
            device.kernels.scatter_rows(list(zip(sources, self._packed, strict=True)), plan.tickets)
        if call.windows:
            rank = call.link.rank
            wanted = slice(far_end, home.spans[rank].start)
            views = _published(call.windows[rank], sources, len(sources[0]))
            for source, view in zip(sources, views, strict=True):
                kernels = cast("CpuKernels", device.kernels)
                kernels.publish_rows(np.asarray(source), np.asarray(plan.tickets), wanted, view)

    def start(self) -> None:
        if self._far:
            (home, visiting), far = self._plan.traffic, self._far
            self._wait = self._call.post(
                [block for packed in self._packed for block in _blocks(packed, home, far)],
                [block for space in self._arrived for block in _blocks(space, visiting, far)],
            )

    def parts(self) -> Iterator[tuple[Sequence[Buffer], Buffer, Buffer | None, Buffer | None]]:
        """The sources, rows, index and labels of each ``scatter_rows`` that expands the tokens.

        Those in reach come first, so that they are expanded while the messages fly.
        """
        plan, labels = self._plan, self._plan.labels
        spans = plan.traffic.visiting.spans
        for peer in reversed(self._near):
            sources = self._sources
            if peer != plan.placement.rank:
                sources = _published(self._call.windows[peer], sources, plan.peer_tokens[peer])
            yield sources, plan.rows[spans[peer]], plan.tokens[spans[peer]], labels
            labels = None
        if self._far:
            self._wait()
            yield self._arrived, plan.rows[: len(self._arrived[0])], None, None


def bring_home(
    call: Call,
    placement: Placement,
    traffic: Traffic,
    their_starts: list[int],
    like: Buffer,
    make: Callable[[slice, Buffer], None],
) -> tuple[Buffer, bool]:
    """Return a row for each visiting item, and commit the call.

    Args:
        call: With windows, if any, of a row for each home item.
        placement: The layer's.
        traffic: Tokens or slots.
        their_starts: Where this rank's share starts among each rank's home items.
        like: Has the rows' width and dtype.
        make: ``make(span, out)`` computes the rows of a span of visiting items.

    Returns:
        The rows of the home items, which may be in shared memory, so use them within the call; and
        whether this rank's own share has been made. It is made only to fill a wait for messages.
    """
    device, rank, (home, visiting) = call.device, placement.rank, traffic
    width, dtype = like.shape[1], like.dtype
    far, near = _split(call, placement)
    inbox: Buffer
    if call.windows:
        inbox = _view(call.windows[rank], 0, home.total, width, dtype)
    else:
        inbox = device.arrays.empty((home.total, width), dtype)
    if far:
        span = slice(0, visiting.spans[near[0]].start)
        outbox = device.arrays.empty((span.stop, width), dtype)
        make(span, outbox)
    for peer in near[:-1]:
        span, start = visiting.spans[peer], their_starts[peer] * width * dtype.itemsize
        make(span, _view(call.windows[peer], start, span.stop - span.start, width, dtype))
    call.commit()
    if far:
        wait = call.post(_blocks(outbox, visiting, far), _blocks(inbox, home, far))
        make(visiting.spans[rank], inbox[home.spans[rank]])
        wait()
    return inbox, bool(far)


def values_home(call: Call, slots: SlotMaps, values: Buffer) -> Buffer:
    """One value for each expert row, as a ``[T, K]`` result on its token's rank. Commits."""
    device, (home, visiting) = call.device, slots.traffic
    outbox = device.arrays.empty((visiting.total, 1), values.dtype)
    inbox = device.arrays.empty((home.total, 1), values.dtype)
    out = device.arrays.result(slots.home.shape, values.dtype)
    device.kernels.gather_rows(values.reshape((len(values), 1)), slots.rows, outbox)
    call.commit()
    post_all(call, outbox, visiting, inbox, home)()
    device.kernels.gather_rows(inbox, slots.home.reshape((-1,)), out.reshape((out.size, 1)))
    return out
