"""End the whole job when one rank cannot go on, so that the others do not wait for it."""

import atexit
import contextlib
import functools
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import NoReturn

from mpi4py import MPI

from moempi.comm.control._timeouts import LONGEST_STEP

EXIT_GRACE = 20
"""Seconds that a process with a failed group gets to shut MPI down."""
_TICK = 0.1
_timed_out = threading.Event()


def abort_job(message: str) -> NoReturn:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        print(f"moempi: {message}\n", end="", file=sys.stderr, flush=True)  # One write: ranks mix.
    time.sleep(0.2)  # Launchers drop the output that they have not forwarded yet.
    if not MPI.Is_finalized():
        signal.alarm(EXIT_GRACE)  # In case aborting blocks too.
        MPI.COMM_WORLD.Abort(1)
    os._exit(1)


@functools.cache
def abort_on_uncaught_error() -> None:
    """From now on, an uncaught exception ends every rank, after the hook already set has run."""
    previous = sys.excepthook
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(sys.stderr, io.StringIO):
            # torch.distributed's hook collects this one's text, to print it if this one returns.
            sys.stderr = sys.__stderr__
        try:
            previous(kind, error, trace)
        except BaseException:
            sys.__excepthook__(kind, error, trace)
        if not hasattr(sys, "ps1") and not MPI.Is_finalized():
            abort_job(f"rank {rank} stopped on an uncaught {kind.__name__}; ending all ranks")

    if size > 1:
        sys.excepthook = hook


def bound_exit() -> None:
    """Limit the time spent exiting: ``MPI_Finalize`` would wait for the ranks that went missing."""
    _timed_out.set()
    atexit.register(_arm_exit_alarm)


def _arm_exit_alarm() -> None:
    if not _timed_out.is_set() or MPI.Is_finalized():
        return
    _timed_out.clear()
    note = f"a call timed out, so an alarm ends this rank if MPI takes {EXIT_GRACE} s to stop"
    with contextlib.suppress(OSError, ValueError):
        print(f"moempi: {note}", file=sys.stderr, flush=True)
    # mpi4py finalises after the interpreter has stopped, when only a signal can interrupt.
    with contextlib.suppress(ValueError):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(EXIT_GRACE)


class Watchdog:
    """Ends the job when a deadline passes. Its thread lives only while there are deadlines."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._deadlines: dict[object, tuple[float, float, Callable[[], str | None]]] = {}
        self._running = False
        self.now = 0.0
        """The seconds for which it has watched, less any for which the process was stopped."""

    def watch(
        self, key: object, seconds: float, stuck_in: Callable[[], str | None], after: float = 0
    ) -> None:
        """Ask from another thread what has been stuck for so long: then, or else ``after``."""
        with self._lock:
            self._deadlines[key] = (self.now + (after or seconds), seconds, stuck_in)
            if not self._running:
                threading.Thread(target=self._run, name="moempi-watchdog", daemon=True).start()
                self._running = True

    def forget(self, key: object) -> None:
        self._deadlines.pop(key, None)

    def _run(self) -> None:
        while True:
            before = time.monotonic()
            time.sleep(_TICK)
            self.now += min(time.monotonic() - before, LONGEST_STEP)
            with self._lock:
                if not self._deadlines:
                    self._running = False
                    return
            for key, (deadline, seconds, stuck_in) in self._deadlines.copy().items():
                due = self.now > deadline and self._deadlines.pop(key, None) is not None
                if due and (what := stuck_in()):
                    rank = MPI.COMM_WORLD.rank
                    abort_job(
                        f"rank {rank} was stuck for {seconds:g} s in {what}; ending all ranks"
                    )


WATCHDOG = Watchdog()


@contextlib.contextmanager
def abort_after(seconds: float, what: str) -> Iterator[None]:
    """Guard a block that can be neither polled nor interrupted."""
    key = object()
    WATCHDOG.watch(key, seconds, lambda: what)
    try:
        yield
    finally:
        WATCHDOG.forget(key)
