"""The kernels of an exchange with fixed shapes, which need no counts from the host.

Each of W ranks *posts* up to M tokens with their routing, and all get to see every post. So each
can work out its own experts' rows, and where every rank will put the sums that go back.

As in ``_kernels``, shapes are trusted and contents are not.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeAlias

from moempi.devices._buffer import B
from moempi.devices._dtypes import DType, HostArray

HEADER_WORDS = 2
"""A rank's routing starts with its *tag*, which names the call, and its T. Then come ``[M, K]``
weights and ``[M, K]`` ids, in int32 words."""

OUT_OF_RANGE, REPEATED, OTHER_CALL, OVERFLOW, TRANSFERS, STATUS_WORDS = range(6)
"""The int32 status, -1 at first: the lowest token of this rank's with a bad id, and with a repeated
one; the lowest rank with another tag; the most rows needed, if too many; a count of transfers."""


class FixedLayout(NamedTuple):
    owner: HostArray
    """``[E]`` int32 rank of each expert."""
    rank: int
    size: int
    topk: int
    max_tokens: int
    weights: DType
    """float32 or float64."""
    num_local: int
    columns: int
    """The most rows that a token can have on any rank."""
    alignment: int
    num_rows: int
    """The rows that this rank has room for."""
    row_limit: int
    """Every rank drops the slots whose rows would lie past this."""
    by_slot: bool
    """Whether ``columns`` rows go back for a token as they are, instead of their sum."""
    shared: bool
    """Whether all ranks use the same host buffers. The rows that go back then stand by sender, and
    only for the tokens that it served. Otherwise there is a block for each rank, with room for all
    M of its tokens and zeros for those not served, and then a block from each rank but this."""

    @property
    def routing_words(self) -> int:
        words = HEADER_WORDS + self.max_tokens * self.topk * (1 + self.weights.itemsize // 4)
        return -(-words // 16) * 16

    @property
    def block_rows(self) -> int:
        return self.max_tokens * (self.columns if self.by_slot else 1)

    @property
    def returning_rows(self) -> int:
        """What the buffer for the rows that go back must hold."""
        return self.size * self.block_rows * (min(self.topk, self.size) if self.shared else 2)


FixedMaps: TypeAlias = tuple[B, int, int, int, int]
"""What one dispatch has worked out: words that only its kernels can read; R; the tokens that have
rows on this rank; where their rows start among those that go back; and how many go back in all. The
numbers are bounds, unless the layout is ``shared``."""


class Inbox(NamedTuple, Generic[B]):
    """Where a dispatch finds all ranks' posts."""

    routing: B
    """``[W, routing_words]`` int32."""
    sources: list[B]
    """``[W * M, bytes]`` uint8 tokens, and their scales if there are any."""


class FixedKernels(ABC, Generic[B]):
    """They are bound to a layout, a status, ``[E]`` int64 load, and any pinned heartbeat word."""

    @abstractmethod
    def post(self, inbox: Inbox[B], tag: int, sources: Sequence[B], ids: B, weights: B) -> bool:
        """Write this rank's ``[T, width]`` sources and its routing. A bad id is noted, and dropped.

        ``[T, K]`` ids have any integer dtype. The heartbeat gets a new number.

        Returns:
            Whether the host already knows of a bad id.
        """

    @abstractmethod
    def check_tags(self, routing: B, tag: int) -> None:
        """Note any rank that has posted another tag. The heartbeat becomes 0."""

    @abstractmethod
    def map(self, routing: B, weights: B, offsets: B, ids: B) -> FixedMaps[B]:
        """Lay the rows out, add this rank's experts' slots to the load, and note an overflow.

        Args:
            routing: Every rank's.
            weights: ``[num_rows]``, of which the first R get their slot's weight, or 0.
            offsets: Gets the ``[L + 1]`` int32 start of each local expert's rows, and R.
            ids: Gets this rank's ``[T, K]`` ids, with -1 in dropped slots, in its integer dtype.
        """

    @abstractmethod
    def runs(self, maps: FixedMaps[B]) -> B:
        """``[2L + 1]`` int32: the offsets, and then each local expert's real rows."""

    @abstractmethod
    def expand(self, maps: FixedMaps[B], sources: Sequence[B], outs: Sequence[B]) -> None:
        """Fill the first R rows of each out from its source in an inbox."""

    @abstractmethod
    def reduce(self, maps: FixedMaps[B], y: B, weighted: bool, returning: B) -> None:
        """Write this rank's part of the rows that go back. Rows that ``y`` lacks count as zeros."""

    @abstractmethod
    def add_up(self, maps: FixedMaps[B], returning: B, weighted: bool, out: B) -> None:
        """Sum what has come back into ``[T, H]``: by rank, or with ``by_slot`` by expert."""
