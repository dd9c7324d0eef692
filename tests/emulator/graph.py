"""CUDA graphs: work that is recorded once, and queued again at each replay.

A replay checks every address anew, so memory that the graph has not kept is found. As in CUDA, a
stream joins a capture by waiting for one of its events, and must be waited for before it ends.
"""

from tests.emulator.core import DeviceFault


class CapturedEvent:
    def __init__(self, graph, key, nodes):
        self.graph, self.key, self.nodes = graph, key, nodes

    @property
    def done(self):
        raise DeviceFault("an event that was recorded in a capture cannot be polled")

    def synchronize(self):
        raise DeviceFault("the host cannot wait for an event that was recorded in a capture")


class Graph:
    def __init__(self, runtime):
        self._runtime, self._origin = runtime, runtime.current_stream
        if not self._origin.handle or self._origin.graph is not None:
            raise DeviceFault("the default stream cannot be captured, nor any stream twice")
        self._origin.graph = self
        self._steps = []
        self._follows = {self._origin: frozenset()}
        """For each stream in the capture, the nodes that its next work comes after."""
        self._events = {}
        self.nodes = 0
        self.pool = []
        """The memory that was allocated during the capture."""
        self.held = []

    def add(self, stream, queue):
        self._follows[stream] |= {self.nodes}
        self.nodes += 1
        self._steps.append((stream, queue))

    def record(self, stream):
        events, runtime, key = self._events, self._runtime, len(self._steps)
        self._steps.append((stream, lambda: events.__setitem__(key, runtime.record())))
        return CapturedEvent(self, key, self._follows[stream])

    def wait(self, stream, event):
        if self._origin.graph is not self:
            raise DeviceFault("an event that was recorded in a capture has no meaning after it")
        stream.graph = self
        self._follows[stream] = self._follows.get(stream, frozenset()) | event.nodes
        events, runtime, key = self._events, self._runtime, event.key
        self._steps.append((stream, lambda: runtime.wait(events[key])))

    def check_joined(self):
        if len(self._follows[self._origin]) < self.nodes:
            raise DeviceFault("the capture ends with work on a stream that has not been waited for")

    def end(self):
        for stream in self._follows:
            stream.graph = None

    def replay(self):
        """Queue the work on the current stream."""
        launching = self._runtime.stream()
        for stream, queue in self._steps:
            with self._runtime.use_stream(launching if stream is self._origin else stream.handle):
                queue()
