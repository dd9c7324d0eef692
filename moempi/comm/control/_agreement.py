"""How all ranks come to succeed or raise together in a collective.

The *opening round* is an all-to-all of headers, which have one width whatever the call:

    digest of the signature | serial number of the handle | flags | numbers for that peer ...

Any later round is an all-reduce of the flags. Everyone sees the same digests and flags, so all come
to the same conclusion. A rank that meets an error takes part in the next round with FAILED set, and
only then do the ranks exchange the text that explains it. Rows move after the last round, so all
that can fail, allocation included, comes before that.
"""

import functools
import operator

import numpy as np
from mpi4py import MPI

from moempi.comm.control._channel import Channel
from moempi.comm.control._diagnosis import diagnose, make_report, shared
from moempi.comm.control._mailbox import Mailbox
from moempi.comm.control._signature import Signature
from moempi.devices._dtypes import INT64, HostArray

FAILED, WINDOW_TOO_SMALL = 1, 2
MOST_NUMBERS = 256
"""Headers grow to carry this many, which MPI libraries still send eagerly."""

_FIXED = 3
_NO_NUMBERS = np.empty((0, 0), INT64)


class Rounds:
    """What a group's rounds have in common. It changes on all ranks together."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.mailbox: Mailbox | None = None
        """Set if the whole group shares one."""
        self.headers = np.zeros((channel.size, _FIXED + 5), INT64)

    def alltoall(self, rows: HostArray) -> HostArray:
        if self.mailbox is not None and rows.shape[1] <= self.mailbox.widest:
            return self.mailbox.alltoall(rows)
        return self.channel.alltoall(rows)

    def join_flags(self, flags: int) -> int:
        if self.mailbox is None:
            return int(self.channel.allreduce(np.array([flags], INT64), MPI.BOR)[0])
        theirs = self.mailbox.alltoall(np.array([[flags]], INT64))
        return int(functools.reduce(operator.or_, theirs.ravel().tolist()))


class Agreement:
    """One rank's part in the rounds of one collective."""

    FIRST_FREE_FLAG = 4

    flags = 0
    """This rank's, from FIRST_FREE_FLAG up; and after a round, those of all ranks together."""
    open = True
    """Whether another round follows, in which an error can be made known."""
    signature: tuple[Signature, ...] = ()
    """What the opening round compares."""
    _serial = 0
    _opened = False

    channel: Channel
    operation: str
    _rounds: Rounds

    def open_round(self, numbers: HostArray | None, serial: int, last: bool) -> HostArray:
        """Compare signatures, and swap ``[size, n]`` numbers, of which they must settle n."""
        channel, self._serial = self.channel, serial
        if channel.size == 1:
            self._opened, self.open = True, not last
            return _NO_NUMBERS if numbers is None else numbers
        rounds, digest = self._rounds, 0
        for part in self.signature:
            digest ^= part.digest
        width = _FIXED if numbers is None else _FIXED + numbers.shape[1]
        fits = width <= rounds.headers.shape[1]
        if numbers is not None and fits:
            rounds.headers[:, _FIXED:width] = numbers
        theirs = self._swap_headers(digest, serial)
        digests, serials, flags = theirs[:, :_FIXED].T.tolist()
        self.flags = functools.reduce(operator.or_, flags)
        if self.flags & FAILED or digests.count(digest) + serials.count(serial) < 2 * channel.size:
            raise self._diagnose(None)
        if numbers is None or fits:
            theirs = theirs[:, _FIXED:width]
        else:
            theirs = rounds.alltoall(np.ascontiguousarray(numbers))
            if numbers.shape[1] <= MOST_NUMBERS:
                rounds.headers = np.zeros((channel.size, width), INT64)
        self._end_round(last)
        return theirs

    def commit(self) -> None:
        """The last round."""
        self._later_round(last=True)

    def swap(self, numbers: HostArray) -> HostArray:
        """A later round that is not the last, with an all-to-all of ``[size, n]`` int64 numbers."""
        self._later_round(last=True)
        theirs = self._rounds.alltoall(np.ascontiguousarray(numbers))
        self.open = True
        return theirs

    def reopen(self) -> None:
        """After a commit, go back to work that may fail. Another round must follow."""
        self.open = True

    def add_up(self, numbers: HostArray, serial: int = 0) -> HostArray:
        """The only round of a call that sums ``[n]`` int64 numbers. The signature must settle n."""
        if len(numbers) <= self._rounds.headers.shape[1] - _FIXED:
            table = np.broadcast_to(numbers, (self.channel.size, len(numbers)))
            return np.asarray(self.open_round(table, serial, last=True).sum(axis=0))
        self.open_round(None, serial, last=True)
        return self.channel.allreduce(numbers)

    def fail(self, error: Exception) -> Exception:
        """Take part in the others' next round with an error, and return what all are to raise."""
        self.flags |= FAILED
        if self._opened:
            self.open = False
            self._rounds.join_flags(self.flags)
        else:
            self._swap_headers(0, 0)
        return self._diagnose(error)

    def _swap_headers(self, digest: int, serial: int) -> HostArray:
        self._opened, self.open = True, False
        self.channel.begun += 1
        headers = self._rounds.headers
        headers[:, :_FIXED] = digest, serial, self.flags
        return self._rounds.alltoall(headers)

    def _later_round(self, *, last: bool) -> None:
        self.open = False
        if self.channel.size > 1:
            self.flags = self._rounds.join_flags(self.flags)
            if self.flags & FAILED:
                raise self._diagnose(None)
            self._end_round(last)

    def _end_round(self, last: bool) -> None:
        if last:
            # A round can complete after one of its ranks has given it up. A probe may look before
            # it makes progress, so one is not enough.
            self.channel.comm.Iprobe()
            self.channel.check_peers()
        self.open = not last

    def _diagnose(self, error: Exception | None) -> Exception:
        values: dict[str, object] = {"operation": self.operation}
        for part in self.signature:
            values.update(part.values)
        values["handle"] = f"from dispatch {self._serial}"
        found = diagnose(dict(enumerate(self.channel.allgather(make_report(values, error)))))
        return found or shared(ValueError("the ranks disagree on the arguments of this call"))
