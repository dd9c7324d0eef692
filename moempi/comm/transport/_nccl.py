"""Device arrays over NCCL: one group of sends and receives on a stream of the transport's own.

The host never waits for a transfer, and NCCL has no timeouts. So an error shows at the group's next
call, and the watchdog ends the job if a transfer has not finished after the timeout. It also covers
the NCCL calls that block. Those that may hold the GIL, which stops the watchdog, get a timer too.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Sequence
from typing import Any

from moempi.comm import _launch_order
from moempi.comm.control._abort import EXIT_GRACE, WATCHDOG, abort_after
from moempi.comm.control._channel import Channel, keep_forever
from moempi.comm.control._diagnosis import name_ranks
from moempi.comm.control._kill_timer import exit_after
from moempi.comm.control._timeouts import Pace, poll
from moempi.comm.transport._interface import Blocks, Transport, Wait
from moempi.devices._dtypes import INT64, HostArray
from moempi.devices._streams import Event, Streams
from moempi.devices.cuda._buffer import DeviceArray
from moempi.devices.cuda._runtime import Runtime

_WATCHES_A_TIMEOUT = 8
"""Transfers that start within this fraction of the timeout are watched as one."""
_ABORT_GRACE = 5.0
_LONGEST_REASON = 400


def load_nccl() -> Any:
    """The ``cupy.cuda.nccl`` module, or None if it cannot be used."""
    return _load()[0]


def load_problem() -> str:
    """What the loader said, if ``load_nccl`` gives None."""
    return _load()[1]


@functools.cache  # CuPy looks for the library once, so only the first try tells why it failed.
def _load() -> tuple[Any, str]:
    try:
        with warnings.catch_warnings(action="ignore"):  # CuPy warns at length if NCCL is missing.
            from cupy.cuda import nccl

            if not nccl.available:  # CuPy has swallowed the loader's error; this raises it again.
                importlib.import_module("cupy_backends.cuda.libs.nccl")
            nccl.get_version()
    except Exception as error:  # A library that is found but does not load is a RuntimeError.
        return None, " ".join(str(error).split())[:_LONGEST_REASON] or type(error).__name__
    return nccl, ""


def new_id() -> str:
    """A name for a new communicator, as text."""
    return bytes(load_nccl().get_unique_id()).hex()


class NcclTransport(Transport[DeviceArray]):
    returns_early = True

    def __init__(
        self, channel: Channel, runtime: Runtime, members: Sequence[int], name: str
    ) -> None:
        self._channel, self._runtime = channel, runtime
        self._nccl = load_nccl()
        # CuPy raises KeyError for the statuses that NCCL has added since its table was written.
        self._errors = (self._nccl.NcclError, KeyError)
        self._index = {member: index for index, member in enumerate(members)}
        self._stream = runtime.new_stream()
        self._latest: tuple[Event, set[int], str] = Event(), set(), ""
        """The end of the latest transfer, its peers and its call."""
        self._closed = self._captured = False
        self._started = self._finished = 0
        """The transfers outside graphs, and how many of them the host has seen end."""
        self._heartbeats: list[HostArray] = []
        with (
            runtime.activate(),
            abort_after(channel.timeout, "NCCL's set-up"),
            exit_after(channel.timeout + EXIT_GRACE),
        ):
            rank = self._index[channel.rank]
            self._comm = self._nccl.NcclCommunicator(len(members), bytes.fromhex(name), rank)
        # Collecting it would destroy the communicator, which can wait for other ranks.
        keep_forever(self._comm)

    def start(
        self, streams: Streams, sends: Blocks[DeviceArray], receives: Blocks[DeviceArray]
    ) -> Wait:
        channel, runtime, ready = self._channel, self._runtime, streams.record()
        channel.held.append((sends, receives))
        if (captured := streams.capturing()) and not self._captured:
            self._captured = True
            _launch_order.in_graphs.add(self)
            self._watch_replays([])
        # NCCL blocks while two ranks first connect, and forbids aborting from another thread then.
        with abort_after(channel.timeout, "NCCL"), runtime.use_stream(self._stream):
            runtime.wait(ready)
            try:
                self._queue(sends, receives, runtime.stream())
            except self._errors as error:
                raise self._failure(error, channel.life.operation) from error
            end = runtime.record()
        if not captured:  # A captured event cannot be polled.
            peers = {peer for peer, _ in (*sends, *receives)}
            self._latest, self._started = (end, peers, channel.life.operation), self._started + 1
            stuck = functools.partial(self._stuck, self._started, *self._latest)
            period = WATCHDOG.now * _WATCHES_A_TIMEOUT // channel.timeout
            WATCHDOG.watch((self, period), channel.timeout, stuck)
        return lambda: streams.wait(end)

    def new_heartbeat(self) -> HostArray:
        word = self._runtime.pinned(INT64.itemsize).view(INT64)
        word[0] = 0
        keep_forever(word)  # Graphs write to it.
        self._heartbeats.append(word)
        return word

    def _watch_replays(self, earlier: list[set[tuple[int, int]]]) -> str | None:
        """Look at the heartbeats, now and from now on. That takes no call to CUDA."""
        beats = {(index, int(word[0])) for index, word in enumerate(self._heartbeats) if word[0]}
        if len(earlier) == _WATCHES_A_TIMEOUT and beats.intersection(*earlier):
            return "an NCCL transfer of a CUDA graph, which every rank must replay"
        if beats or not self._closed:
            again = functools.partial(self._watch_replays, [*earlier, beats][-_WATCHES_A_TIMEOUT:])
            timeout = self._channel.timeout
            WATCHDOG.watch(self, timeout, again, after=timeout / _WATCHES_A_TIMEOUT)
        return None

    def _queue(
        self, sends: Blocks[DeviceArray], receives: Blocks[DeviceArray], stream: int
    ) -> None:
        self._nccl.groupStart()
        try:
            for blocks, start in ((sends, self._comm.send), (receives, self._comm.recv)):
                for peer, buffer in blocks:
                    kind = self._nccl.NCCL_UINT8
                    start(buffer.address, buffer.nbytes, kind, self._index[peer], stream)
        finally:
            self._nccl.groupEnd()

    def _stuck(self, number: int, end: Event, peers: set[int], operation: str) -> str | None:
        # A fault of the GPU's is for the caller's own thread to find. So is a capture's refusal.
        with contextlib.suppress(RuntimeError):
            aborted = self._closed and not self._captured
            if not (aborted or number <= self._finished or end.done):
                return f"{operation}'s NCCL transfer with {name_ranks(peers)}"
        return None

    def check(self) -> None:
        try:
            self._comm.check_async_error()
        except self._errors as error:
            raise self._failure(error, self._latest[2]) from error

    def finish(self) -> None:
        end, peers, _ = self._latest

        def done() -> bool:
            finished = end.done
            self.check()  # A kernel that fails may finish all the same.
            return finished

        self._channel.wait(done, lambda: peers, Pace.IDLE)
        self._finished = self._started

    def _failure(self, error: Exception, operation: str) -> RuntimeError:
        reason = f"NCCL failed in {operation} on rank {self._channel.rank}: {error}"
        self._channel.abandon(reason)
        return RuntimeError(f"{reason}. NCCL_DEBUG=WARN shows the cause")

    def close(self, *, abort: bool) -> None:
        self._closed = True
        _launch_order.in_graphs.discard(self)
        if self._captured:
            # Destroying or aborting it would block until every graph that has used it is gone.
            return
        seconds = max(self._channel.timeout, EXIT_GRACE)
        with abort_after(seconds, "NCCL's shutdown"), exit_after(seconds + EXIT_GRACE):
            if abort:
                self._abort()
            else:
                self._comm.destroy()

    def _abort(self) -> None:
        # Aborting ends transfers that have not moved their rows. One whose call has returned gets
        # time to finish first, since its result is in the caller's hands.
        with contextlib.suppress(RuntimeError, *self._errors):
            end = self._latest[0]
            grace = min(self._channel.timeout, _ABORT_GRACE)
            poll(lambda: self._comm.check_async_error() or end.done, grace, Pace.IDLE)
        with contextlib.suppress(*self._errors):
            self._comm.abort()
