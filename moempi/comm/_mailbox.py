"""A little memory that all of a group's ranks share, for calls that are too small for messages.

A call fills one half before its first round and reads it afterwards. The halves are used in turn:
a rank writes to one only after a round of the call that used the other, which shows that every rank
has finished with it.

Rounds can be held here too. Each rank signs with its header and the round's number, and waits for
the others' signatures. A rank that has failed, or is in another call, sends its header as a message
instead and waits for theirs. So it never signs, and all ranks repeat the round by message.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from moempi.comm._link import COMMON_BYTES, HEADER_TAG, Link, poll
from moempi.comm._node import Node
from moempi.comm._shm import SharedWindow
from moempi.devices._dtypes import INT32, INT64, UINT8, HostArray

NOTE_WORDS = 1 << 12
ROW_BYTES = 1 << 19
"""What a half holds for each rank."""
_BOOK_BYTES = 64
_WITHDRAWN = -1
_EAGER_LOOKS = range(150)
"""Some microseconds' worth, before the first yield."""


class Half(NamedTuple):
    notes: HostArray
    """``[W, NOTE_WORDS]`` int32."""
    rows: HostArray
    """``W * ROW_BYTES`` bytes."""


class Mailbox:
    def __init__(self, link: Link, memory: HostArray, window: SharedWindow | None) -> None:
        self._link, self._window = link, window
        self._sync: Callable[[], None] = (lambda: None) if window is None else window.sync
        size, halves = link.size, []
        self._books: list[tuple[memoryview, memoryview]] = []
        """Each rank's latest round and header. One may be a round ahead, so there are two."""
        for half in np.split(memory, 2):
            book, notes, rows = np.split(half, size * np.cumsum([_BOOK_BYTES, 4 * NOTE_WORDS]))
            self._books.append((book[: 8 * size].view(INT64).data, book[8 * size :].data))
            halves.append(Half(notes.view(INT32).reshape(size, NOTE_WORDS), rows))
        self.current, self._other = halves

    def turn_over(self) -> None:
        """Call on all ranks, after the round that lets them read the current half."""
        self.current, self._other = self._other, self.current

    def meet(self, common: bytes) -> bool:
        """Hold a round. If it returns False, it does on all who called, who must send headers."""
        link = self._link
        number = link.rounds + 1
        numbers, headers = self._books[number & 1]
        headers[link.rank * COMMON_BYTES : (link.rank + 1) * COMMON_BYTES] = common
        self._sync()
        everyone = [number] * link.size
        try:
            numbers[link.rank] = number
            for _ in _EAGER_LOOKS:
                if numbers.tolist() == everyone:
                    break
            else:
                if not self._wait(numbers, everyone):
                    return False
        except BaseException:
            numbers[link.rank] = _WITHDRAWN  # Or a rank that comes later would think all is well.
            raise
        self._sync()
        if headers[: link.size * COMMON_BYTES].tobytes() != common * link.size:
            return False
        link.rounds = number
        return True

    def _wait(self, numbers: memoryview, everyone: list[int]) -> bool:
        link = self._link

        def signed() -> bool:
            self._sync()
            return numbers.tolist() == everyone

        def missing() -> list[int]:
            present = everyone[0], _WITHDRAWN
            return [rank for rank, number in enumerate(numbers) if number not in present]

        def called_away() -> bool:
            # After another rank's timeout, a round by message would only start the wait anew.
            return link.comm.Iprobe(tag=HEADER_TAG) and not (link.timed_out() and missing())

        if not poll(lambda: signed() or called_away(), link.timeout, idle=True) and (
            who := missing()
        ):
            raise link.time_out(who)
        return signed()  # If so, any message is from a later round.

    def freed_at_exit(self) -> bool:
        return self._window is not None and self._window.freed_at_exit()

    def close(self) -> None:
        if self._window is not None:
            self._window.close()


def open_mailbox(link: Link, node: Node) -> Mailbox | None:
    """Call on all ranks, straight after a round. They get one if they share a node with room."""
    nbytes = 2 * link.size * (_BOOK_BYTES + 4 * NOTE_WORDS + ROW_BYTES)
    if link.size == 1:
        return Mailbox(link, np.zeros(nbytes, UINT8), None)
    if len(node.ranks) < link.size:
        return None
    window = SharedWindow(link, node)
    # One rank allocates it all, so that a kernel can take it as one array.
    parts = window.allocate(dict.fromkeys(node.ranks, 0) | {0: nbytes})
    if not parts:
        return None
    if link.rank == 0:
        parts[0][:] = 0  # MPI may hand out memory that an earlier window has signed.
    window.sync()
    link.share(None)
    window.sync()
    return Mailbox(link, parts[0], window)
