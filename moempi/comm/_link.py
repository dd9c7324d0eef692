"""A group's private communicator: every message goes through here, and every wait is bounded.

Messages are point-to-point and non-blocking even where MPI has a collective, because only then can
a timeout say who is missing. Waits poll and yield, which also keeps Ctrl-C working and is far
faster than MPI's own spinning when there are more ranks than cores.
"""

import contextlib
import ctypes
import json
import os
import time
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from moempi.comm._ending import bound_exit
from moempi.comm._verdict import name_ranks
from moempi.devices._dtypes import HostArray

HEADER_TAG, TEXT_TAG, DATA_TAG, TIMEOUT_TAG = range(4)
HEADER_WORDS = 384
"""The most int64 words in a header, which MPI libraries then send eagerly."""
HEADER_BYTES = 8 * HEADER_WORDS
COMMON_BYTES = 24
"""The start of a header, which is the same from all ranks if all is well."""
OK, FAILED, OFFER, LEFT, TIMED_OUT = range(5)
"""A header's first word."""

_TEXT_BYTES = 1 << 14
_NAP_AFTER = 0.05
_EAGER_TESTS = range(40)
"""Some microseconds' worth, before the first yield."""
_test_all = MPI.Request.Testall


class Pending:
    """Requests that are waited for together."""

    __slots__ = ("peers", "receives", "requests")

    def __init__(self) -> None:
        self.requests: list[MPI.Request] = []
        self.peers: list[int] = []
        self.receives: list[MPI.Request] = []

    def missing(self) -> list[int]:
        return [
            p for p, request in zip(self.peers, self.requests, strict=True) if not request.Test()
        ]


def poll(done: Callable[[], object], timeout: float, *, idle: bool) -> bool:
    """Whether ``done()`` came true in time. An ``idle`` wait has no transfer to keep moving."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > timeout:
            # This rank may itself have been paused, and MPI needs a few calls to catch up.
            return any(done() for _ in range(100))
        if idle and waited > _NAP_AFTER:
            time.sleep(min(waited / 200, 0.002))
        else:
            os.sched_yield()
    return True


def keep_forever(thing: object) -> None:
    """Keep memory that MPI may yet write to, even while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Link:
    def __init__(self, parent: MPI.Intracomm, timeout: float) -> None:
        self.rank, self.size = parent.rank, parent.size
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self.timeout = timeout
        self.operation = "Group"
        """What is being waited for, for error messages."""
        self.failure: str | None = None
        """Why the link is out of use, if it is."""
        self.rounds = 0
        """How many the whole group has held."""
        self.held: list[object] = []
        """Requests and buffers of the call in progress."""
        self._received = bytearray(self.size * HEADER_BYTES)
        self.inbox = np.frombuffer(self._received, np.int64).reshape(self.size, HEADER_WORDS)
        """The latest header from each rank."""
        self.headers = [row.data.cast("B") for row in self.inbox]
        """The same, as bytes."""
        self.comm = self._duplicate(parent)

    def _duplicate(self, parent: MPI.Intracomm) -> MPI.Intracomm:
        comm, request = parent.Idup()
        made = False
        try:
            made = poll(request.Test, self.timeout, idle=True)
        finally:
            if not made:
                keep_forever((comm, request))
                bound_exit()
        if not made:
            # Asking who is there would mean messages on the caller's communicator.
            who = name_ranks(self.peers) if self.size == 2 else f"one of {name_ranks(self.peers)}"
            raise self.timeout_error(who)
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        return comm

    def begin(self) -> Pending:
        pending = Pending()
        self.held.append(pending)
        return pending

    def send(self, pending: Pending, data: Any, peer: int, tag: int) -> None:
        pending.requests.append(self.comm.Isend(data, peer, tag))
        pending.peers.append(peer)

    def receive(self, pending: Pending, data: Any, peer: int, tag: int) -> None:
        request = self.comm.Irecv(data, peer, tag)
        pending.requests.append(request)
        pending.receives.append(request)
        pending.peers.append(peer)

    def wait(self, pending: Pending, *, idle: bool = False) -> None:
        requests = pending.requests
        for _ in _EAGER_TESTS:
            if _test_all(requests):
                return
        if poll(lambda: _test_all(requests), self.timeout, idle=idle):
            return
        missing = pending.missing()
        if missing:
            raise self.time_out(missing)

    def swap_headers(
        self, headers: Sequence[bytes], common: bytes, skip: Container[int] = ()
    ) -> bool:
        """Send each rank its header, and say whether all that come start with ``common``."""
        # Every call makes a few rounds, so this does without the helpers above.
        comm, inbox, pending = self.comm, self.headers, Pending()
        self.held.append(pending)
        self.rounds += 1
        requests = pending.requests
        for peer in self.peers:
            if peer not in skip:
                requests.append(comm.Isend(headers[peer], peer, HEADER_TAG))
                requests.append(comm.Irecv(inbox[peer], peer, HEADER_TAG))
                pending.receives.append(requests[-1])
                pending.peers += (peer, peer)
        own = headers[self.rank]
        inbox[self.rank][: len(own)] = own
        self.wait(pending, idle=True)
        starts_with = self._received.startswith
        return all(starts_with(common, peer * HEADER_BYTES) for peer in self.peers)

    def swap_rows(self, rows: HostArray) -> HostArray:
        """An all-to-all of ``[size, n]`` host values, with n agreed beforehand."""
        theirs, pending = rows.copy(), self.begin()
        for peer in self.peers:
            self.receive(pending, theirs[peer], peer, DATA_TAG)
            self.send(pending, rows[peer], peer, DATA_TAG)
        self.wait(pending)
        return theirs

    def share(self, value: Any, members: Sequence[int] | None = None) -> dict[int, Any]:
        """Every member's small JSON value, by rank. For set-up and errors, not for speed."""
        members = range(self.size) if members is None else members
        text, pending = json.dumps(value).encode(), self.begin()
        texts = {member: bytearray(_TEXT_BYTES) for member in members}
        texts[self.rank][: len(text)] = text
        for member in members:
            if member != self.rank:
                self.receive(pending, texts[member], member, TEXT_TAG)
                self.send(pending, text, member, TEXT_TAG)
        self.wait(pending, idle=True)
        return {member: json.loads(data.rstrip(b"\0")) for member, data in texts.items()}

    def timeout_error(self, who: str) -> TimeoutError:
        return TimeoutError(
            f"{self.operation} timed out after {self.timeout:g} s waiting for {who}. Every rank "
            "must make the same calls in the same order; if one is only slow, raise "
            "MOEMPI_TIMEOUT or the group's timeout"
        )

    def time_out(self, missing: Iterable[int]) -> TimeoutError:
        """Give the link up, and return the error to raise."""
        who = name_ranks(missing)
        self.abandon(f"{self.operation} timed out waiting for {who}", TIMED_OUT)
        return self.timeout_error(who)

    def abandon(self, reason: str, notice: int | None = LEFT) -> None:
        """Take the link out of use without waiting, and leave the peers a notice saying so."""
        if self.failure is not None:
            return
        self.failure = reason
        keep_forever((self.held, self.inbox))
        if MPI.Is_finalized():
            return
        with contextlib.suppress(MPI.Exception):
            for item in self.held:
                for request in item.receives if isinstance(item, Pending) else ():
                    if request:
                        request.Cancel()
                        request.Test()
            if notice is not None:
                header, pending = np.array([notice], np.int64), self.begin()
                for peer in self.peers:
                    self.send(pending, header, peer, HEADER_TAG)
                    if notice == TIMED_OUT:
                        self.send(pending, header, peer, TIMEOUT_TAG)
                _test_all(pending.requests)
        if notice == TIMED_OUT:
            bound_exit()

    def timed_out(self, peer: int = MPI.ANY_SOURCE) -> list[int]:
        """One rank that has said that it timed out, or none."""
        probe, status = self.comm.Iprobe, MPI.Status()
        # A probe may look before it makes progress, so one is not enough.
        found = probe(peer, TIMEOUT_TAG, status) or probe(peer, TIMEOUT_TAG, status)
        return [status.source] if found else []

    def check_still_waiting(self, peer: int = MPI.ANY_SOURCE) -> None:
        """Raise if a header just received is stale, because its sender has since timed out.

        The notice in the stream of headers is behind that one, and shows only in a further round.
        """
        for rank in self.timed_out(peer):
            self.check_notices({rank: TIMED_OUT})

    def check_notices(self, status: dict[int, int]) -> None:
        """Raise if any of these first header words, by rank, says that its sender has gone."""
        for notice, kind, why in (
            (TIMED_OUT, TimeoutError, "timed out waiting for others"),
            (LEFT, RuntimeError, "left the group after an error"),
        ):
            gone = [rank for rank, word in status.items() if word == notice]
            if gone:
                reason = f"{name_ranks(gone)} {why}"
                self.abandon(reason, notice)
                raise kind(f"{self.operation} cannot go on, since {reason}")
