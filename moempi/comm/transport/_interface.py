"""What a transport does: move blocks of bytes between ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, TypeAlias

from moempi.devices._buffer import B, Buffer
from moempi.devices._dtypes import HostArray
from moempi.devices._streams import Streams

Block: TypeAlias = tuple[int, Buffer]
"""Another rank, and a buffer to send to it or to fill from it. Between two ranks, blocks match in
order and have equal sizes; an empty one is no message."""
Blocks: TypeAlias = Sequence[tuple[int, B]]
Wait: TypeAlias = Callable[[], None]


class Transport(ABC, Generic[B]):
    returns_early = False
    """Whether a transfer may still fail after its wait has returned. If so, the host never waits
    for one, and it can be captured in a CUDA graph."""

    @abstractmethod
    def start(self, streams: Streams, sends: Blocks[B], receives: Blocks[B]) -> Wait:
        """Start moving blocks, none empty, after the current stream's work so far.

        The stream's later work runs beside the transfer until the result is called, and behind it
        from then on. On a GPU, one transfer is waited for before the next starts.
        """

    def new_heartbeat(self) -> HostArray | None:
        """A pinned int64 word by which transfers can time out where the host has no part in them.

        Kernels set it to a new number before each one, and to 0 after it.
        """
        return None

    def check(self) -> None:
        """Raise if a transfer that ``returns_early`` is known to have failed. Never blocks."""

    def finish(self) -> None:
        """Wait until the device is done with the transport's transfers."""

    def close(self, *, abort: bool) -> None:
        """Free what the transport holds; with ``abort``, without help from other ranks."""
