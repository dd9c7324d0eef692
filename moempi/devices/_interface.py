"""What a device must do. Everything above this package is written once against it.

Two kinds of array appear. An ``Array`` is the caller's: NumPy, CuPy or torch. A ``Buffer`` is the
C-contiguous form that kernels work on: ``numpy.ndarray`` on the host and ``DeviceArray`` on a GPU.
Code outside a device may use only what the two share: ``shape``, ``dtype``, ``ndim``, ``size``,
``nbytes``, ``len()``, ``reshape()``, ``view(dtype)`` and slices of axis 0.

Kernels trust shapes and dtypes, which their callers check, and never trust contents: whatever an
id, a count or a map holds, they stay in bounds and write all of every buffer that they return. Any
extent may be zero. Maps are int32 with -1 for "none", and -1 may stand in any column. Only
``download`` waits for the device.

T tokens, K slots a token, E experts, W ranks, R expert rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from moempi.devices._dtypes import DType, HostArray

Array: TypeAlias = Any
Buffer: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

NO_FAULT = -1
"""A fault word holds the lowest index at which a kernel saw that fault, or this."""


class Ranking(NamedTuple):
    """A stable counting sort of N keys."""

    position: Buffer
    """``[N]`` int32: how many earlier entries have the same key; -1 for a key out of range."""
    tally: Buffer
    """``[num_keys + 1]`` int64: each key's total, then the fault word for keys other than -1 that
    are out of range."""


class Routes(NamedTuple):
    """Checked and ranked routing. All maps are ``[T, K]`` int32."""

    expert: Buffer
    """The id, or -1 where it is empty, out of range or a repeat of an earlier column."""
    turn: Buffer
    """The slot's place in its token's sum: a permutation of ``range(K)`` in each row, under which
    the ids in ``expert`` other than -1 ascend."""
    position: Buffer
    """How many earlier tokens name the same expert; -1 where ``expert`` is."""
    rank: Buffer | None
    """Each rank that owns one of the token's experts, once, ascending, with -1 in any columns left.
    None without an owner table."""
    rank_position: Buffer | None
    """How many earlier tokens go to that rank; -1 where ``rank`` is."""
    tally: Buffer
    """``[E + W + 2]`` int64: slots by expert, tokens by rank (W is 0 without an owner table), then
    the fault words for tokens with an id out of range and for tokens with a repeated id."""


class Segments(NamedTuple):
    """Runs of rows: run j is the ``lengths[j]`` rows from ``starts[j]``. Both are ``[n]`` int32.

    Any run may be empty, and none ends after the next one starts.
    """

    starts: Buffer
    lengths: Buffer


class GateOptions(NamedTuple):
    """The checked scalar arguments of ``topk_gate``."""

    k: int
    sigmoid: bool
    normalize: bool
    num_groups: int
    topk_groups: int
    scaling: float


class Device(ABC):
    """One array library on one piece of hardware."""

    on_host: bool
    place: str
    """Where its memory is, in words: ``"the host"`` or ``"GPU 0"``. Devices with the same place
    can use each other's buffers."""
    float8: DType
    """The dtype in which its arrays hold float8_e4m3fn values: that one, or uint8."""

    # Arrays

    @abstractmethod
    def inspect(self, array: Array) -> tuple[Shape, DType]:
        """The shape and NumPy dtype of a caller's array, at no cost that grows with its size."""

    @abstractmethod
    def take(self, array: Array) -> Buffer:
        """A caller's array as a buffer: the same memory if it is contiguous, else a copy."""

    @abstractmethod
    def put_back(self, buffer: Buffer, array: Array) -> None:
        """Make ``array`` show what was written to ``buffer``, which ``take(array)`` returned."""

    @abstractmethod
    def writable(self, array: Array) -> bool:
        """Whether each element of a caller's array can be written, and separately."""

    @abstractmethod
    def overlap(self, first: Buffer, second: Buffer) -> bool:
        """Whether two buffers share any byte."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Buffer:
        """Uninitialised memory for the library's own use. Raises ``MemoryError``."""

    @abstractmethod
    def result(self, shape: Shape, dtype: DType) -> Buffer:
        """Uninitialised memory that ``give`` can hand to the caller. Raises ``MemoryError``."""

    @abstractmethod
    def give(self, buffer: Buffer) -> Array:
        """The caller's kind of array over a ``result`` buffer, a reshape or a leading slice."""

    @abstractmethod
    def upload(self, values: HostArray) -> Buffer:
        """Contiguous host values as a buffer. The caller must not change them afterwards."""

    @abstractmethod
    def download(self, buffer: Buffer) -> HostArray:
        """A buffer's values on the host, once the device has them. It may be the same memory."""

    @abstractmethod
    def copy(self, source: Buffer, out: Buffer) -> None:
        """Copy the bytes of ``source`` to ``out``, which has as many and does not overlap it."""

    def duplicate(self, source: Buffer) -> Buffer:
        """A ``result`` copy of a buffer."""
        out = self.result(source.shape, source.dtype)
        self.copy(source, out)
        return out

    @abstractmethod
    def convert(self, source: Buffer, out: Buffer) -> None:
        """Copy summable ``source`` to float32 or float64 ``out``, rounding to nearest-even."""

    # Slots

    @abstractmethod
    def rank_slots(self, keys: Buffer, num_keys: int) -> Ranking:
        """Sort ``[N]`` keys of any integer dtype. ``tally`` is a ``result`` buffer."""

    @abstractmethod
    def keep_slots(self, ids: Buffer, position: Buffer, quota: Buffer) -> Buffer:
        """A ``result`` copy of ``[N]`` ids with -1 unless ``0 <= position < quota[id]``.

        ``quota`` is int64, and an id outside it becomes -1. The dtype is ``signed(ids.dtype)``.
        """

    @abstractmethod
    def list_slots(self, ids: Buffer, position: Buffer, starts: Buffer, size: int) -> Buffer:
        """An int64 ``result`` of ``size`` with ``i`` at ``starts[ids[i]] + position[i]``.

        ``starts`` is the int64 exclusive scan of the ranking's totals, and ``size`` their sum.
        """

    @abstractmethod
    def grant_capacity(self, counts: Buffer, capacity: Buffer) -> Buffer:
        """A ``result``: ``[workers, E]`` counts cut to ``[E]`` capacities, first worker first.

        All are int64 and none is negative.
        """

    @abstractmethod
    def drop_second(self, ids: Buffer, values: Buffer, prob: Buffer) -> Buffer:
        """A ``result`` copy of ``[T, 2]`` ids with column 1 -1 where ``2 * values[:, 1] < prob``.

        ``values`` and ``prob`` are both float32 or both float64. The dtype is
        ``signed(ids.dtype)``.
        """

    @abstractmethod
    def mark_lightest(self, weights: Buffer, segments: Segments, capacity: int) -> Buffer:
        """``[R]`` int32: 0 for the ``capacity`` heaviest rows of each segment, 1 for the others.

        ``weights`` is float32 or float64, and the segments cover it. Ties go to the earlier row,
        -0.0 ties with 0.0, and a NaN counts as minus infinity.
        """

    # Maps

    @abstractmethod
    def route(
        self, ids: Buffer, num_experts: int, owner: Buffer | None = None, num_ranks: int = 0
    ) -> Routes:
        """Check and rank ``[T, K]`` ids of any integer dtype. ``owner`` is ``[E]`` int32."""

    @abstractmethod
    def lay_out(self, counts: Buffer, claimed: Buffer, alignment: int, num_rows: int) -> Segments:
        """Give each expert its rows, from ``[E]`` int64 real and claimed counts, none negative.

        An expert owns its claimed count rounded up to ``alignment``, straight after the one before.
        Its run is as long as the lower of its two counts. Starts and runs are cut at ``num_rows``.
        """

    @abstractmethod
    def number_rows(self, segments: Segments, size: int, first: Buffer | None = None) -> Buffer:
        """``[size]`` int32 ``result``: -1 outside the runs, and in run j that j.

        With ``[n]`` int32 ``first``, run j counts up from ``first[j]`` instead.
        """

    @abstractmethod
    def place_slots(
        self,
        routes: Routes,
        segments: Segments,
        *,
        by_turn: bool,
        weights: Buffer | None = None,
        row_weights: Buffer | None = None,
        dense: Buffer | None = None,
    ) -> Buffer:
        """``[T, K]`` rows: ``starts[expert] + position``, or -1 past the expert's length.

        The ``[E]`` starts need not ascend here. A slot's row stands in column ``turn`` if
        ``by_turn``, else in its own. ``[R]`` ``row_weights`` gets each slot's entry of ``[T, K]``
        ``weights`` (both float32 or both float64) at its row, and 0 elsewhere. ``[T, E]`` int32
        ``dense`` gets each slot's row under its expert, and -1 elsewhere.
        """

    @abstractmethod
    def read_rowmap(
        self, dense: Buffer, ids: Buffer, row_weights: Buffer
    ) -> tuple[Buffer, Buffer, Buffer]:
        """Look ``[T, K]`` ids up in a ``[T, E]`` row map. Both have any integer dtype.

        Returns:
            The ``[T, K]`` rows with the experts ascending; a ``[T, K]`` ``result`` of each slot's
            entry of ``[R]`` float32 or float64 ``row_weights``, in its own column, 0 without a row;
            and ``[3]`` int64 fault words for tokens with an id out of range, a repeated id, and a
            row outside ``[-1, R)``. A slot with a fault has no row.
        """

    @abstractmethod
    def write_tickets(
        self, routes: Routes, weights: Buffer, owner: Buffer, key: Buffer, starts: Buffer, size: int
    ) -> tuple[Buffer, Buffer]:
        """Write a ticket for each token and each rank that it goes to.

        A ticket is ``1 + K * (2 + n)`` int32 words, where a weight has n words: the token's index,
        then for each turn ``key[expert]``, ``position`` and the weight's bits. A turn that is empty
        or belongs to another rank has key -1 and zeros.

        Args:
            routes: Made with ``owner``.
            weights: ``[T, K]`` float32 or float64.
            owner: ``[E]`` int32 rank of each expert.
            key: ``[E]`` int32 name of each expert for its owner.
            starts: ``[W]`` int32 index of each rank's first ticket.
            size: The number of tickets.

        Returns:
            The ``[size, words]`` tickets, and the ``[T, K]`` map of ticket indices,
            ``starts[rank] + rank_position`` or -1.
        """

    @abstractmethod
    def read_tickets(
        self, tickets: Buffer, starts: Buffer, tokens: Buffer, rows: Buffer, row_weights: Buffer
    ) -> None:
        """Turn ``[N, words]`` tickets into a row map.

        ``[N]`` ``tokens`` gets the token indices and ``[N, K]`` ``rows`` gets int32
        ``starts[key] + position`` or -1. ``[R]`` ``row_weights`` gets the weights, and 0 elsewhere.
        """

    # Rows

    @abstractmethod
    def scatter_rows(
        self,
        pairs: Sequence[tuple[Buffer, Buffer]],
        rows: Buffer,
        index: Buffer | None = None,
        labels: Buffer | None = None,
    ) -> None:
        """Read each token once and write it to each of its rows: ``out[rows[i, k]] = source[i]``.

        Args:
            pairs: One or two ``(source, out)`` of 2-D buffers of any dtype and alignment: tokens,
                and their scales. The sources have equal lengths, and so have the outs.
            rows: ``[n, K]``. Entries outside ``out`` are skipped; a token with none is not read.
            index: ``[n]`` int32, to read ``source[index[i]]`` instead.
            labels: ``[len(out)]`` int32. Rows with a negative label are zeroed.
        """

    @abstractmethod
    def gather_rows(self, source: Buffer, index: Buffer, out: Buffer) -> None:
        """``out[i] = source[index[i]]``, or zeros for an index outside it. 2-D, any dtype."""

    @abstractmethod
    def reduce_rows(
        self, source: Buffer, rows: Buffer, weights: Buffer | None, out: Buffer
    ) -> None:
        """``out[i]`` is the sum of ``weights[r] * source[r]`` over ``r`` in ``rows[i]``.

        The sum starts from zero in ``wide_float(source.dtype)``, which is the dtype of ``weights``,
        goes from left to right with no fused multiply-add, skips entries outside ``source``, and is
        rounded once. ``source`` and ``out`` share a summable dtype and may have any alignment that
        the dtype allows.
        """

    def reduce_twice(
        self,
        source: Buffer,
        rows: Buffer,
        weights: Buffer | None,
        partials: Buffer,
        span: slice,
        index: Buffer,
        out: Buffer,
    ) -> None:
        """Make the partial sums in ``span``, and add all of them up. A device may fuse the two.

        ``index`` names each row of the span at most once, and at most one of them for a token. What
        the span holds afterwards is open.
        """
        self.reduce_rows(source, rows, weights, partials[span])
        self.reduce_rows(partials, index, None, out)

    def unpermute(
        self,
        source: Buffer,
        dense: Buffer,
        ids: Buffer,
        row_weights: Buffer,
        weights: Buffer | None,
        out: Buffer,
        check: Callable[[Buffer], None],
    ) -> Buffer:
        """Sum the rows that a row map names, and return their weights. A device may fuse the two.

        ``check`` gets the fault words, before or after ``out`` is written.
        """
        rows, slot_weights, faults = self.read_rowmap(dense, ids, row_weights)
        check(faults)
        self.reduce_rows(source, rows, weights, out)
        return slot_weights

    @abstractmethod
    def scatter_gradient(
        self,
        source: Buffer,
        rows: Buffer,
        index: Buffer | None,
        labels: Buffer | None,
        weights: Buffer,
        y: Buffer,
        out: Buffer,
        dots: Buffer,
    ) -> None:
        """The derivative of a weighted ``reduce_rows``, with the maps of ``scatter_rows``.

        For each row r of token g, ``out[r]`` is ``weights[r] * g`` rounded once, and ``dots[r]`` is
        the sum of ``g * y[r]``: column c is added to accumulator ``c % 32``, in ascending order,
        and then ``a[j] += a[j + n]`` for n = 16, 8, 4, 2, 1. ``weights`` and ``dots`` are ``[R]``
        in the wide dtype. Both outputs are zeroed at negative labels.
        """

    # Gating and FP8

    @abstractmethod
    def topk_gate(
        self,
        logits: Buffer,
        bias: Buffer | None,
        options: GateOptions,
        scores: Buffer | None = None,
    ) -> tuple[Buffer, Buffer]:
        """``[T, k]`` ``result`` ids and weights for ``[T, E]`` summable logits.

        ``[E]`` ``bias``, the weights and ``[T, E]`` ``scores``, which gets every expert's score,
        have the wide dtype.
        """

    @abstractmethod
    def quantize_fp8(self, x: Buffer, ue8m0: bool) -> tuple[Buffer, Buffer]:
        """``result`` values, of dtype ``float8``, and scales for ``[T, H]`` summable ``x``."""

    @abstractmethod
    def dequantize_fp8(self, values: Buffer, scale: Buffer, dtype: DType) -> Buffer:
        """The ``[T, H]`` ``result`` that values and float32 or packed int32 scales stand for."""
