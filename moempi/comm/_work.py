"""Started calls. Each is the blocking call, made by a thread of the group's own.

On a GPU that thread has a side stream, which waits for what the caller had queued at the start.
"""

from __future__ import annotations

import contextlib
import copy
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from moempi.comm._trace import traced
from moempi.comm.control._lifecycle import Lifecycle, Phase
from moempi.devices._buffer import Array
from moempi.devices._device import Device
from moempi.devices._streams import Event, Loan

T = TypeVar("T")
U = TypeVar("U")


class Task(Protocol[T]):
    """A call whose arguments have been taken, on the caller's thread and stream."""

    device: Device

    def run(self, call: Any) -> T:
        """The rest of it, as a ``Collective``."""

    def lend(self, result: T, lend: Callable[[Array], Array]) -> T:
        """The result, with each of its device arrays replaced by ``lend(array)``."""


class Work(Generic[T]):
    """A call that has been started, and that completes whether or not anything waits for it."""

    def __init__(self, job: Job, finish: Callable[[Any], T] = lambda result: result) -> None:
        self._job, self._finish = job, finish
        self._outcome: list[T] = []
        job.work = weakref.ref(self)

    def done(self) -> bool:
        """Whether ``wait`` would return or raise at once, with the rows in place. Never blocks."""
        return self._job.done()

    def wait(self) -> T:
        """The blocking call's result, or its error. It may be called again.

        On a GPU it orders the current stream behind the transfer. Over NCCL, the host waits only
        until that has been queued.
        """
        with traced(f"wait for {self._job.operation}"):
            result = self._job.collect()
            if not self._outcome:
                self._outcome.append(self._finish(result))
        self._job.result = None
        return self._outcome[0]

    def __repr__(self) -> str:
        return f"<Work: {self._job.operation}>"


class SideStream:
    """A stream for started calls, with the results that it has lent to the caller's streams."""

    def __init__(self, device: Device) -> None:
        self.streams = device.streams
        self.stream = device.streams.new_stream()
        self._loans: list[Loan] = []

    def lend(self, array: Array) -> Array:
        array, loan = self.streams.lend(array)
        if loan is not None:
            self._loans.append(loan)
        return array

    def reclaim(self) -> list[tuple[Event, Loan]]:
        """The loans that have ended, each with the event to wait for before it is dropped."""
        ended = [(event, loan) for loan in self._loans if (event := loan()) is not None]
        for _, loan in ended:
            self._loans.remove(loan)
        return ended

    def release(self) -> None:
        """Free the results that the caller has dropped. No call may be running on the stream."""
        if self._loans and (ended := self.reclaim()):
            with self.streams.use(self.stream):
                for event, _ in ended:
                    self.streams.wait(event)


class Job:
    """What a ``Work`` and the progress thread share."""

    def __init__(self, operation: str, life: Lifecycle) -> None:
        self.operation, self._life = operation, life
        self.task: Task[Any] | None = None
        self.result: Any = None
        self.error: BaseException | None = None
        self.work: Callable[[], object] = lambda: self
        """The ``Work``, or None once that has been dropped."""
        self.after: Job | None = None
        """An earlier job. If that fails, this one fails with it and takes no round."""
        self.collected = False
        self._running = threading.Lock()
        self._running.acquire()
        self.finished = False
        self._side: SideStream | None = None
        self._end: Event | None = None

    def branch(self, side: SideStream) -> None:
        """On the caller's thread: mark the point in its stream that the call must follow."""
        self._side, self._origin = side, side.streams.current()
        self._gates: list[tuple[Event, object]] = [*side.reclaim(), (side.streams.record(), None)]

    def run(self, execute: Callable[[Job], Any]) -> None:
        """``execute`` is called even after an error, since the other ranks must learn of it."""
        try:
            with contextlib.ExitStack() as stack:
                try:
                    self._enter_stream(stack)
                except Exception as error:
                    self.error = error
                self.result = execute(self)
        except BaseException as error:
            self.error = error
        finally:
            self.finished = True
            self._running.release()

    def _enter_stream(self, stack: contextlib.ExitStack) -> None:
        if (side := self._side) is not None:
            stack.enter_context(side.streams.use(side.stream))
            stack.callback(lambda: setattr(self, "_end", side.streams.record()))
            while self._gates:
                side.streams.wait(self._gates[-1][0])
                self._gates.pop()

    def done(self) -> bool:
        return self.finished and (self._end is None or self._end.done)

    def join(self) -> None:
        if not self.finished:
            if self._life.phase is Phase.INHERITED:
                self._life.check(self.operation)
            with self._running:
                pass

    def collect(self) -> Any:
        self.join()
        side, task = self._side, self.task
        if side is not None and self._end is not None:
            side.streams.wait(self._end)
            if task is not None and side.streams.current() != self._origin:
                side.streams.hold(task)  # The inputs' own stream has not waited.
            if task is not None and self.error is None:
                self.result = task.lend(self.result, side.lend)
        self.task, self.collected = None, True
        if self.error is not None:
            # A copy: its traceback holds the caller's frames, and would keep their works alive.
            raise copy.copy(self.error).with_traceback(
                self.error.__traceback__
            ) from self.error.__cause__
        return self.result


class ProgressThread:
    """Runs a group's started calls, in order."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._jobs: dict[Job, None] = {}
        """Those that are still running, or whose inputs or errors may be needed. Oldest first."""
        self._sides: dict[Device, SideStream] = {}
        # A daemon, or the interpreter would wait for it before anything could tell it to stop.
        name = "moempi-progress"
        threading.Thread(target=_serve, args=(self._queue,), name=name, daemon=True).start()
        weakref.finalize(self, self._queue.put, None).atexit = False

    def submit(self, job: Job, execute: Callable[[Job], Any]) -> None:
        if job.task is not None and not (device := job.task.device).on_host:
            if device not in self._sides:
                self._sides[device] = SideStream(device)
            job.branch(self._sides[device])
        self._jobs[job] = None
        self._queue.put(lambda: job.run(execute))

    def drain(self) -> None:
        """Wait until it has made every call. On a GPU their work may still be queued."""
        for job in list(self._jobs)[-1:]:
            job.join()
        for side in self._sides.values():
            side.release()

    def lost_error(self, *, final: bool = False) -> Job | None:
        """Forget the jobs that are over, up to one that failed and that nothing can wait for."""
        for job in list(self._jobs):
            if job.collected or (job.finished and (final or job.work() is None)):
                if not job.collected and job.error is not None:
                    job.collected = True
                    return job
                if job.collected or job.done():
                    self._jobs.pop(job, None)
        return None


def _serve(queue: SimpleQueue[Callable[[], None] | None]) -> None:
    while (step := queue.get()) is not None:
        step()
        del step
