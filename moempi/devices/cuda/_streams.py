"""CUDA streams, and memory that must outlive the work queued on them."""

import threading
from collections.abc import Hashable
from contextlib import AbstractContextManager

from moempi.devices._buffer import Array
from moempi.devices._dtypes import INT64, HostArray
from moempi.devices._streams import Event, Loan, Readback, Streams, not_capturable
from moempi.devices.cuda._runtime import Runtime

MOST_HELD = 16
"""With more, events are polled to let some go. A readback lets them go for nothing."""
_PER_THREAD_STREAM = 2
"""``cudaStreamPerThread``, the one handle that names another stream in each thread."""
_FEWEST_WORDS = 1024


class CudaStreams(Streams):
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.capturing = runtime, runtime.capturing
        self.held: dict[Event, tuple[Hashable, object]] = {}
        """By the event that ends its use, each owner with that event's stream. Oldest first."""
        self.idle_words: dict[int, list[tuple[HostArray, int]]] = {}
        """Pinned int64 memory and its address, by size, for readbacks."""

    def current(self) -> Hashable:
        handle = self.runtime.stream()
        return (handle, threading.get_ident()) if handle == _PER_THREAD_STREAM else handle

    def new_stream(self) -> object:
        return self.runtime.new_stream()

    def use(self, stream: object) -> AbstractContextManager[object]:
        return self.runtime.use_stream(stream)

    def record(self) -> Event:
        return self.runtime.record()

    def wait(self, event: Event) -> None:
        self.runtime.wait(event)

    def hold(self, owner: object) -> None:
        # Each replay uses it again, and events cannot be polled in or after a capture.
        if not self.runtime.hold_for_graph(owner):
            if len(self.held) >= MOST_HELD:
                self.release_finished()
            self.held[self.runtime.record()] = self.current(), owner

    def lend(self, array: Array) -> tuple[Array, Loan | None]:
        return self.runtime.lend(array)

    def synchronize(self) -> None:
        self.runtime.synchronize()

    def release_finished(self) -> None:
        busy = set()
        for event, (stream, _) in self.held.copy().items():
            if stream not in busy and event.done:
                self.held.pop(event, None)
            else:
                busy.add(stream)


class PinnedReadback(Readback):
    """Launch the kernel that writes ``count`` words to ``address``, and then call ``post``."""

    __slots__ = ("_count", "_earlier", "_event", "_stream", "_streams", "address")

    blocks = True

    def __init__(self, streams: CudaStreams, count: int) -> None:
        if streams.capturing():
            raise not_capturable("this call")
        self._streams, self._count = streams, count
        size = max(_FEWEST_WORDS, 1 << count.bit_length())
        try:
            self._values, self.address = streams.idle_words[size].pop()
        except (KeyError, IndexError):
            self._values = streams.runtime.pinned(size * INT64.itemsize).view(INT64)
            self.address = self._values.ctypes.data

    def post(self) -> None:
        streams = self._streams
        self._stream, self._earlier = streams.current(), streams.held.copy()
        self._event: Event | None = streams.runtime.record()
        # An error may keep the caller from waiting, and the kernel writes all the same.
        streams.held[self._event] = self._stream, self._values

    def wait(self) -> HostArray:
        event, streams, memory = self._event, self._streams, self._values
        if event is not None:
            if event in streams.held:  # Or the host has seen a later one pass.
                event.synchronize()
            for earlier, (stream, _) in self._earlier.items():
                if stream == self._stream:
                    streams.held.pop(earlier, None)
            streams.held.pop(event, None)
            self._event, self._earlier, self._values = None, {}, memory[: self._count].copy()
            streams.idle_words.setdefault(len(memory), []).append((memory, self.address))
        return self._values
