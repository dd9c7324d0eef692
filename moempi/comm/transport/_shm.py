"""A node's shared memory: a window for rows, which follows the calls' sizes, and a mailbox.

A call writes to the window only after its last round, which shows that every rank has finished the
call before, and reads what others wrote only after a barrier in the mailbox. Rows that go with a
round have *slabs* instead, whose halves are used in turn like the mailbox's tables.
"""

import functools
import itertools
import sys
from typing import NamedTuple

from mpi4py import MPI

from moempi.comm.control._channel import Channel, log
from moempi.comm.control._mailbox import Mailbox, mailbox_bytes
from moempi.comm.transport._window import Window
from moempi.devices._dtypes import HostArray

_SMALLEST = 1 << 18
_KEPT = 4 << 20
"""A part of up to this size never shrinks."""
_REVIEW_EVERY = 100
"""Calls after which a mostly unused part shrinks, or a refused size is tried again."""


class Slab(NamedTuple):
    """Host memory that all of a group's ranks can reach."""

    halves: list[HostArray]
    """What is written to half ``mailbox.count % 2`` can be read from the next round until the rank
    enters the one after. A rank that is alone has one half, and no mailbox."""
    mailbox: Mailbox | None


class SharedMemory:
    """All of the node's ranks make it, and call each method, together."""

    mailbox: Mailbox

    def __init__(self, channel: Channel, comm: MPI.Intracomm, ranks: list[int]) -> None:
        self._channel, self._ranks = channel, ranks
        self.rows, self._control = Window(channel, comm, ranks), Window(channel, comm, ranks)
        self._new_window = functools.partial(Window, channel, comm, ranks)
        self._slabs: list[Window] = []
        self._peak = self._uses = self._target = 0
        self._refused = sys.maxsize
        """The smallest total that the node has been unable to give."""
        self._attempts = itertools.count(1)

    def open(self) -> bool:
        """Make the mailbox, if the node has room."""
        memory = self._open_whole(self._control, mailbox_bytes(len(self._ranks)))
        if memory is None:
            return False
        if self._channel.rank == self._ranks[0]:
            memory[:] = 0  # MPI may hand out the memory of an earlier window.
        self._control.publish()
        self.mailbox = Mailbox(self._channel, self._ranks, memory)
        return True

    def slab(self, nbytes: int) -> HostArray | None:
        """Memory of at least this size that stays until the group closes, if the node has room."""
        for window in self._slabs:
            if len(memory := window.parts[self._ranks[0]]) >= nbytes:
                return memory
        window = self._new_window()
        made = self._open_whole(window, nbytes)
        if made is not None:
            self._slabs.append(window)
        return made

    def _open_whole(self, window: Window, nbytes: int) -> HostArray | None:
        made = window.open([nbytes, *[0] * (len(self._ranks) - 1)])
        return window.parts[self._ranks[0]] if made else None

    def fits(self, nbytes: int) -> bool:
        """Whether this rank's part suits a call of this size. If not, ``resize`` must follow."""
        part = self.rows.parts.get(self._channel.rank)
        size = self._target = 0 if part is None else len(part)
        self._peak, self._uses = max(self._peak, nbytes), self._uses + 1
        review = self._uses >= _REVIEW_EVERY
        if nbytes > size or not size or (review and size > max(4 * self._peak, _KEPT)):
            # Resizing is slow, so leave room for the next, slightly larger batch.
            wanted = (nbytes if nbytes > size else self._peak) * 5 // 4
            self._target = max(1, -(-wanted // _SMALLEST)) * _SMALLEST
        if review:
            self._peak = self._uses = 0
        return self._target == size

    def may_stay(self) -> bool:
        """``fits``, for a call that does not use the window."""
        self._target = len(self.rows.parts.get(self._channel.rank, ()))
        return self._target <= _KEPT or self.fits(0)

    def resize(self) -> bool:
        """Give each rank the part that it last wanted; or say that this call must use messages."""
        sizes = self.rows.gather(self._target)
        if sizes == [len(part) for part in self.rows.parts.values()]:
            return True  # It was another node's that did not fit.
        total = sum(sizes)
        if total >= self._refused and next(self._attempts) % _REVIEW_EVERY:
            return False
        made = self.rows.open(sizes)
        self._refused = sys.maxsize if made else min(self._refused, total)
        if self._channel.rank == self._ranks[0]:
            outcome = "now has" if made else "uses messages, since /dev/shm has no room for"
            log.info(
                "rank %d's node %s %.1f MiB of windows", self._ranks[0], outcome, total / 2**20
            )
        return made

    def close(self) -> None:
        self._channel.on_abandon = lambda: None
        for window in self.rows, self._control, *self._slabs:
            window.close()
