"""Everything that a group owns on one rank, and how a call on it begins and ends."""

import contextlib
import itertools
import mmap
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from moempi.comm import _launch_order
from moempi.comm._collective import Collective
from moempi.comm._topology import Topology
from moempi.comm._trace import traced
from moempi.comm._work import Job, ProgressThread, Task
from moempi.comm.control._abort import abort_job
from moempi.comm.control._agreement import Rounds
from moempi.comm.control._channel import Channel, log
from moempi.comm.control._diagnosis import diagnose, is_shared, make_report
from moempi.comm.control._finalize import before_finalize, fail_at_exit
from moempi.comm.control._late_faults import LateFaults
from moempi.comm.control._lifecycle import Phase
from moempi.comm.transport._shm import Slab
from moempi.comm.transport._transports import Transports
from moempi.devices import _compiling
from moempi.devices._dtypes import INT64, UINT8
from moempi.devices._streams import not_capturable

T = TypeVar("T")

_only_caller = threading.Lock()
"""Shared by all groups where MPI allows no two threads inside it at once."""
_numbers = itertools.count()
IDLE, CALLING = Phase.IDLE, Phase.CALLING


class GroupState:
    topology: Topology

    def __init__(self, comm: MPI.Intracomm, requested: str, timeout: float) -> None:
        self.channel = channel = Channel(comm, timeout)
        self.life, self.rank, self.size = channel.life, channel.rank, channel.size
        self.transports = Transports(channel, requested)
        self.layers = self.dispatches = self.fixed_layers = self.fixed_dispatches = 0
        """How many have succeeded, which is the same on all ranks."""
        self.failures = 0
        """How many calls have raised on this rank."""
        self.late_faults = LateFaults()
        self._rounds = Rounds(channel)
        self._number = next(_numbers)
        self._thread_level = MPI.Query_thread()
        self._lock = threading.Lock() if self._thread_level == MPI.THREAD_MULTIPLE else _only_caller
        self._progress: ProgressThread | None = None
        self._own_slab: Slab | None = None
        _states[self._number] = self

    def discover_nodes(self) -> None:
        """Call on all ranks, straight after a round."""
        self.topology = topology = Topology(self.channel)
        self.transports.choose_for_host(topology.nodes)

    def open_shared_memory(self) -> None:
        """Likewise. Only a layer needs it."""
        shm = self.transports.open_shm(self.topology.comm, self.topology.local)
        if shm is not None and len(self.topology.nodes) == 1:
            self._rounds.mailbox = shm.mailbox

    def slab(self, nbytes: int) -> Slab | None:
        """Likewise: room for so many bytes to go with a round, if all ranks can share it."""
        half, shm, mailbox = -(-nbytes // 128) * 128, self.transports.shm, self._rounds.mailbox
        if self.size == 1 and self.transports.requested != "mpi":
            if self._own_slab is None or len(self._own_slab.halves[0]) < half:
                try:
                    pages = mmap.mmap(-1, half, mmap.MAP_PRIVATE)
                except (OSError, OverflowError):
                    return None
                self._own_slab = Slab([np.frombuffer(pages, UINT8)], None)
            return self._own_slab
        memory = None if shm is None or mailbox is None else shm.slab(2 * half)
        return None if memory is None else Slab(np.split(memory, 2), mailbox)

    def members_in(self, other: "GroupState") -> list[int] | None:
        """This group's ranks as another's, or None if that lacks any. No other rank takes part."""
        if other is self:
            return list(range(self.size))
        for state in (self, other):
            if not state.life.usable:
                state.life.check("a use of its ranks")
        mine, theirs = self.channel.comm.Get_group(), other.channel.comm.Get_group()
        members: list[int] = mine.Translate_ranks(None, theirs)
        mine.Free()
        theirs.Free()
        return None if MPI.UNDEFINED in members else members

    # Calls

    def run(
        self, operation: str, body: Callable[..., T], *arguments: object, agrees: bool = True
    ) -> T:
        """Make the blocking call ``body(call, *arguments)``, after those that have been started.

        An error from ``body`` before its last round raises on all ranks. Unless it ``agrees``,
        it has no round in which to tell them.
        """
        lock = self._lock
        in_doubt = lock.locked() or lock is _only_caller or not self.life.usable
        with self._claim(operation) if in_doubt else lock:
            if self._progress is not None:
                self._progress.drain()
            return self._execute(operation, body, arguments, agrees)

    @property
    def can_start(self) -> bool:
        return self._thread_level >= MPI.THREAD_MULTIPLE

    def start(
        self, operation: str, prepare: Callable[[], Task[Any]], after: Job | None = None
    ) -> Job:
        """Take a call's arguments now, and leave the rest, errors included, to another thread."""
        if not self.can_start:
            raise RuntimeError(
                f"start_{operation} needs a thread of its own in MPI, which was started without "
                "MPI_THREAD_MULTIPLE; ask for that, as mpi4py does by default, or "
                "use the blocking call"
            )
        with self._claim(operation), traced(f"start_{operation}"):
            _unfinished.add(self)
            job = Job(operation, self.life)
            job.after, over_nccl = after, False
            try:
                task = prepare()
                if task.device.streams.capturing():
                    raise not_capturable(f"start_{operation}")
                job.task, over_nccl = task, self.transports.may_use_nccl(task.device)
                if over_nccl:
                    _launch_order.queue(job, task.device)
            except Exception as error:
                # Its frames would keep the caller's variables alive, and so the work.
                job.error, error.__context__ = error.with_traceback(None), None
            self._progress = self._progress or ProgressThread()
            self._progress.submit(job, self._execute_job)
            if over_nccl and _launch_order.caller_may_launch():
                job.join()
        return job

    def _claim(self, operation: str) -> threading.Lock:
        """The lock to hold for a call. Only ``with`` on the lock itself is proof against Ctrl-C."""
        if self.life.phase is Phase.INHERITED:
            self.life.check(operation)
        if self._thread_level < MPI.THREAD_SERIALIZED and not MPI.Is_thread_main():
            raise RuntimeError(f"{operation}: this MPI may be called from its main thread only")
        if self._lock.locked():
            remedy = (
                "MPI was started without MPI_THREAD_MULTIPLE, so make one call at a time"
                if self._lock is _only_caller
                else "give each thread a Group of its own"
            )
            raise RuntimeError(f"{operation} overlaps a call that is still running; {remedy}")
        return self._lock

    def _execute_job(self, job: Job) -> Any:
        def body(call: Collective) -> Any:
            if job.error is not None or job.task is None:
                raise job.error or RuntimeError("the call has no task")
            return job.task.run(call)

        if job.after is not None and job.after.error is not None:
            raise job.after.error
        self.channel.in_background = True
        try:
            return self._execute(job.operation, body, (), True)
        finally:
            self.channel.in_background = False

    def _execute(
        self, operation: str, body: Callable[..., T], arguments: tuple[object, ...], agrees: bool
    ) -> T:
        channel, life = self.channel, self.life
        if life.phase is not IDLE:
            if life.phase is CALLING:
                self._cut_short("an interrupt")
            life.check(operation)
        life.phase, life.operation = CALLING, operation
        call = Collective(self._rounds, self.transports, operation)
        try:
            try:
                call.open = agrees
                if self.transports.unfinished:
                    self.transports.check()
                if self._progress is not None and agrees and operation != "close":
                    _raise_lost_error(self._progress)
                result = body(call, *arguments)
            except Exception as error:
                if not (call.open and life.usable):
                    raise
                raise call.fail(error) from error
        except BaseException as error:
            self.failures += 1
            if not is_shared(error):
                self._cut_short(type(error).__name__)
            error.__dict__["_raised_by_group"] = self._number if life.usable else None
            raise
        finally:
            if life.usable:
                channel.completed, life.phase = channel.begun, IDLE
                channel.held.clear()
            if self.transports.unfinished:
                _unfinished.add(self)
            if call.closing is not None:
                call.closing.close()
        return result

    def _cut_short(self, cause: str) -> None:
        """After an error that the peers do not share, the group is out of step."""
        if self.size > 1:
            self._abandon(f"{self.life.operation} was cut short by {cause}")

    def raised_everywhere(self, error: BaseException) -> bool:
        """Whether a call on this group has raised ``error`` on all of its ranks."""
        return getattr(error, "_raised_by_group", None) == self._number

    def answer_for(self, take_fault: Callable[[], Exception | None]) -> None:
        """On all ranks: have ``close``, or else the exit, raise a fault that no call has."""
        self.late_faults.sources.append(take_fault)
        _unfinished.add(self)

    # Ending

    def close(self) -> None:
        def body(call: Collective) -> Exception | None:
            sent = np.full((self.size, 1), self.channel.excuses_sent, INT64)
            theirs = call.agree(None, sent, last=True)
            self.channel.hear_excuses(int(theirs.sum() - theirs[self.rank, 0]))
            fault = None
            if self.late_faults.sources:
                self.transports.finish()
                reports = self.channel.allgather(make_report({}, self.late_faults.take()))
                fault = diagnose(dict(enumerate(reports)))
            self.free()
            return fault

        if self.life.phase is Phase.INHERITED:
            return
        if self._progress is not None:
            self._progress.drain()
        fault = None
        try:
            if self.life.usable:
                fault = self.run("close", body)
        except RuntimeError:
            # A peer that left has its own error to show, and there is nothing more to do here.
            if self.life.usable or self.transports.failed:
                raise
        _unfinished.discard(self)
        if fault is not None:
            raise fault
        if self._progress is not None:
            _raise_lost_error(self._progress)

    def free(self) -> None:
        """Free everything, on all ranks together and straight after a round."""
        self.transports.close(abort=False)
        self._rounds.mailbox = None
        if hasattr(self, "topology"):
            self.topology.comm.Free()
        self.channel.comm.Free()
        self.life.stop(Phase.CLOSED, "it has been closed")

    def leave(self) -> None:
        """Stop without the others' help. MPI reclaims the rest when it is finalised."""
        if self.life.phase is not Phase.INHERITED:
            self.channel.cancelled = True
            if self._progress is not None:
                self._progress.drain()
            self._abandon("it has been closed")
            _unfinished.discard(self)

    def _abandon(self, reason: str) -> None:
        self.channel.abandon(reason)
        self.transports.close(abort=True)

    def _finalize(self) -> None:
        if self._progress is not None:
            self._progress.drain()
            self._progress.drop_all()
            while (job := self._progress.lost_error()) is not None:
                log.error(
                    "start_%s failed, and nothing waited for it: %s", job.operation, job.error
                )
                fail_at_exit()
        try:
            if self.life.usable:
                self.transports.finish()
                if (fault := self.late_faults.take()) is not None:
                    log.error(
                        "rank %d exits with a fault that nothing raised: %s", self.rank, fault
                    )
                    fail_at_exit()
        except (RuntimeError, TimeoutError) as error:
            # The job has used rows that never came, so it must not end as a success.
            abort_job(f"{error}; ending all ranks")
        self.life.stop(Phase.CLOSED, "MPI has been finalised")


def _raise_lost_error(progress: ProgressThread) -> None:
    job = progress.lost_error()
    if job is not None and job.error is not None:
        kind = type(job.error) if is_shared(job.error) else RuntimeError
        dropped = "failed, and its work was dropped: "
        first = str(job.error).rpartition(dropped)[2]  # It may have failed for a still earlier one.
        message = f"an earlier start_{job.operation} {dropped}{first}"
        raise kind(message) from job.error


_states: weakref.WeakValueDictionary[int, GroupState] = weakref.WeakValueDictionary()
_unfinished: set[GroupState] = set()
"""Open groups whose calls can outlast the caller's use of them, with their inputs and errors."""


@contextlib.contextmanager
def _excuse_everywhere() -> Iterator[None]:
    alone = threading.active_count() == 1
    with contextlib.ExitStack() as stack:
        for state in list(_states.values()):
            if state.can_start or alone:  # Otherwise MPI may not allow this thread a call.
                stack.enter_context(state.channel.excuse())
        yield


_compiling.watchers.append(_excuse_everywhere)


@before_finalize
def _finalize_all() -> None:
    for state in list(_states.values()):
        state._finalize()
