"""A little memory that a node's ranks share, in which they hold barriers without calling MPI.

Each rank counts its arrivals in a word of its own. Where the node is the whole group, the mailbox
also carries the headers of its rounds, in two tables that are used in turn: a rank writes to one
only after a round on the other, which shows that every rank has finished with it.
"""

from collections.abc import Callable

import numpy as np

from moempi.comm.control._channel import Channel
from moempi.comm.control._timeouts import Pace
from moempi.devices._dtypes import INT64, HostArray

TABLE_WORDS = 1 << 12
"""What a rank can post for all its peers together."""
_LINE_WORDS = 16


def mailbox_bytes(ranks: int) -> int:
    return INT64.itemsize * ranks * (_LINE_WORDS + 2 * TABLE_WORDS)


class Mailbox:
    def __init__(
        self, channel: Channel, ranks: list[int], memory: HostArray, fence: Callable[[], None]
    ) -> None:
        """``memory`` starts as zeros. ``fence`` orders this rank's loads and stores."""
        self._channel, self._ranks, self._fence = channel, ranks, fence
        self._place, size = ranks.index(channel.rank), len(ranks)
        lines, tables = np.split(memory.view(INT64), [size * _LINE_WORDS])
        self._arrivals = lines.data[::_LINE_WORDS]
        self._count = 0
        self.widest = TABLE_WORDS // size
        """The most words in a header."""
        shaped = tables.reshape(2, size, TABLE_WORDS)[:, :, : size * self.widest]
        self._tables = [
            (table[self._place], table[:, self._place])
            for table in shaped.reshape(2, size, size, self.widest)
        ]

    def arrive(self) -> None:
        """What this rank has written to shared memory, the others can read once they ``wait``."""
        self._count += 1
        self._fence()
        self._arrivals[self._place] = self._count

    def wait(self) -> None:
        """Wait until all have arrived as often as this rank."""
        self._channel.wait(self._complete, self._missing, Pace.IDLE)
        self._fence()

    def alltoall(self, rows: HostArray) -> HostArray:
        mine, theirs = self._tables[0]
        self._tables.reverse()
        width = rows.shape[1]
        mine[:, :width] = rows
        self.arrive()
        self._channel.wait_for_all(self._complete)
        self._fence()
        return np.array(theirs[:, :width])

    def _complete(self) -> bool:
        return min(self._arrivals) >= self._count

    def _missing(self) -> list[int]:
        counts = zip(self._ranks, self._arrivals, strict=True)
        return [rank for rank, count in counts if count < self._count]
