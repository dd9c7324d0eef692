"""Device arrays over NCCL: one group of sends and receives on the current stream.

NCCL has no timeouts. So a call ends by polling until its transfers are done, by which time the
kernels that follow them are already queued, and a watchdog covers the NCCL calls that block.
Those that may hold the GIL, which stops the watchdog, also get a timer.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Sequence
from typing import Any

from moempi.comm._ending import EXIT_GRACE, abort_after
from moempi.comm._kill_timer import exit_after
from moempi.comm._link import Link, keep_forever, poll
from moempi.comm._transport import DeviceBlock, DeviceTransport
from moempi.devices._streams import Event
from moempi.devices.cuda._runtime import Runtime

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


class NcclTransport(DeviceTransport):
    def __init__(self, link: Link, runtime: Runtime, members: Sequence[int], name: str) -> None:
        super().__init__()
        self._link = link
        self._nccl = load_nccl()
        # CuPy raises KeyError for the statuses that NCCL has added since its table was written.
        self._errors = (self._nccl.NcclError, KeyError)
        self._index = {member: index for index, member in enumerate(members)}
        self._queued: list[tuple[Event, set[int]]] = []
        self._watch = contextlib.ExitStack()
        with (
            runtime.activate(),
            abort_after(link.timeout, "NCCL's set-up"),
            exit_after(link.timeout + EXIT_GRACE),
        ):
            rank = self._index[link.rank]
            self._comm = self._nccl.NcclCommunicator(len(members), bytes.fromhex(name), rank)
        # Collecting it would destroy the communicator, which can wait for other ranks.
        keep_forever(self._comm)

    def move(
        self, runtime: Runtime, sends: Sequence[DeviceBlock], receives: Sequence[DeviceBlock]
    ) -> None:
        self._link.held.append((sends, receives))
        # Until ``finish`` polls, this thread can block: in NCCL while two ranks first connect, or
        # in CUDA behind a stuck transfer. NCCL forbids aborting from another thread meanwhile.
        self._watch.enter_context(abort_after(self._link.timeout, "NCCL"))
        try:
            with runtime.activate():
                self._queue(sends, receives, runtime.stream())
        except self._errors as error:
            raise self._failure(error) from error
        self._queued.append((runtime.record(), {peer for peer, _ in (*sends, *receives)}))

    def _queue(
        self, sends: Sequence[DeviceBlock], receives: Sequence[DeviceBlock], stream: int
    ) -> None:
        self._nccl.groupStart()
        try:
            for blocks, start in ((sends, self._comm.send), (receives, self._comm.recv)):
                for peer, buffer in blocks:
                    kind = self._nccl.NCCL_UINT8
                    start(buffer.address, buffer.nbytes, kind, self._index[peer], stream)
        finally:
            self._nccl.groupEnd()

    def finish(self) -> None:
        self._watch.close()
        queued, self._queued = self._queued, []
        for event, peers in queued:
            try:
                finished = self._await(event)
            except self._errors as error:
                raise self._failure(error) from error
            if not finished:
                raise self._link.time_out(peers)

    def _await(self, event: Event) -> bool:
        def done() -> bool:
            finished = event.done
            self._comm.check_async_error()  # A kernel that fails may finish all the same.
            return finished

        return poll(done, self._link.timeout, idle=False)

    def _failure(self, error: Exception) -> RuntimeError:
        reason = f"NCCL failed in {self._link.operation} on rank {self._link.rank}: {error}"
        self._link.abandon(reason)
        return RuntimeError(f"{reason}. NCCL_DEBUG=WARN shows the cause")

    def close(self, *, abort: bool) -> None:
        self._watch.close()
        seconds = max(self._link.timeout, EXIT_GRACE)
        with abort_after(seconds, "NCCL's shutdown"), exit_after(seconds + EXIT_GRACE):
            if abort:
                with contextlib.suppress(*self._errors):
                    self._comm.abort()
            else:
                self._comm.destroy()
