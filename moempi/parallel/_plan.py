"""What a dispatch works out once, and every later call on its handle reuses."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from moempi.comm._terms import Terms
from moempi.devices._arguments import as_float, check_rows
from moempi.devices._buffer import B, Buffer, Shape
from moempi.devices._device import Device
from moempi.devices._dtypes import INT32, INT64, DType, HostArray, wide_float
from moempi.devices._kernels import Routes, Segments
from moempi.devices._streams import Event
from moempi.devices.cpu._arrivals import COUNTS, lay_out_arrivals
from moempi.parallel._placement import Placement

if TYPE_CHECKING:
    from moempi.parallel._small import SmallPlan


class Request(NamedTuple):
    """The checked arguments of a dispatch, with 2-D buffers."""

    device: Device
    terms: Terms
    leading: Shape
    """The tokens' axes."""
    sources: list[Buffer]
    """The tokens, and their scales if there are any."""
    ids: Buffer
    weights: Buffer
    capacity: int | None
    drop: str


class Shares:
    """How a buffer's rows are divided among the ranks, which stand in the placement's order."""

    __slots__ = ("spans", "starts", "total")

    def __init__(self, counts: list[int], order: list[int]) -> None:
        self.spans = spans = [slice(0)] * len(counts)
        self.starts = starts = [0] * len(counts)
        total = 0
        for rank in order:
            starts[rank] = total
            spans[rank] = slice(total, total := total + counts[rank])
        self.total = total


class Traffic(NamedTuple):
    """Items, which are tokens or slots, between their own ranks and their experts' ranks."""

    home: Shares
    """This rank's own, by the rank of their experts."""
    visiting: Shares
    """Those for this rank's experts, by the rank that they belong to."""


class Layout:
    """Where the rows of this rank's L experts are, from the peers' numbers. All is on the host."""

    __slots__ = ("_experts", "num_rows", "padded", "table", "theirs")

    def __init__(self, theirs: HostArray, experts: int, alignment: int, extra: int = 0) -> None:
        self.theirs, self._experts = theirs, experts
        self.table = np.empty((len(theirs) + 2) * experts + 1 + extra, INT32)
        """Offsets, counts and first rows, then ``extra`` free entries: one upload takes all."""
        self.num_rows, real = lay_out_arrivals(theirs, experts, alignment, self.table)
        check_rows("expert rows", self.num_rows)
        self.padded = real != self.num_rows

    @property
    def by_source(self) -> HostArray:
        """``[W, L]`` rows that each rank sends to each local expert."""
        return self.theirs[:, COUNTS : COUNTS + self._experts]

    def offsets(self, table: Buffer) -> Buffer:
        return table[: self._experts + 1]

    def segments(self, table: B) -> Segments[B]:
        """Each expert's real rows."""
        return Segments(table[: self._experts], table[self._experts + 1 : 2 * self._experts + 1])

    def first_rows(self, table: B) -> B:
        """Flat ``[W, L]`` row at which each rank's run for each expert starts."""
        return table[2 * self._experts + 1 : (len(self.theirs) + 2) * self._experts + 1]


class SlotMaps:
    """Maps for moving one value a slot. Between two ranks, slots go by expert and then by token."""

    def __init__(
        self,
        device: Device,
        placement: Placement,
        routes: Routes[Buffer],
        sent: HostArray,
        layout: Layout,
    ) -> None:
        order = placement.order
        by_rank = np.bincount(placement.owner, sent, placement.size).astype(INT64)
        self.traffic = Traffic(
            Shares(by_rank.tolist(), order), Shares(layout.by_source.sum(axis=1).tolist(), order)
        )
        experts = np.argsort(np.argsort(order)[placement.owner], kind="stable")
        starts = np.empty_like(sent)
        starts[experts] = sent[experts].cumsum() - sent[experts]
        self.home_runs = Segments(*_upload_tables(device, starts, sent))
        """Each expert's run among the home slots."""
        self.home = device.kernels.place_slots(routes, self.home_runs, by_turn=False)
        """``[T, K]`` index of each of this rank's slots."""

        lengths = layout.by_source[order].ravel()
        first_rows = layout.first_rows(layout.table).reshape(layout.by_source.shape)
        *runs, first = _upload_tables(
            device, lengths.cumsum() - lengths, lengths, first_rows[order]
        )
        self.rows = device.kernels.number_rows(Segments(*runs), self.traffic.visiting.total, first)
        """The expert row of each visiting slot."""


def _upload_tables(device: Device, *tables: HostArray) -> list[Buffer]:
    """Several small tables as flat int32 buffers, for the price of one."""
    joined = device.arrays.upload(np.concatenate(tables, axis=None, dtype=INT32, casting="unsafe"))
    stop = 0
    return [joined[stop : (stop := stop + table.size)] for table in tables]


@dataclass(eq=False, repr=False)
class Handle:
    """The routes of one dispatch. It is opaque, and can be used any number of times."""

    _plan: Plan | SmallPlan
    _made: tuple[Hashable, Event] | None = None
    """On a GPU, the stream that made the plan, and the point at which it had."""

    def __repr__(self) -> str:
        return f"<handle of dispatch {self._plan.serial}>"


@dataclass(eq=False)
class Plan:
    """T tokens with K slots, of which this rank's experts get N, which expand to R rows."""

    placement: Placement
    device: Device
    serial: int
    leading: Shape
    """The tokens' axes."""
    ids: Buffer
    """``[T, K]`` routing after drops."""
    routes: Routes[Buffer]
    sent: HostArray
    """``[E]`` this rank's slots for each expert."""
    traffic: Traffic
    """Tokens, each once for each rank that it goes to."""
    peer_tokens: list[int]
    """Each rank's T."""
    layout: Layout
    offsets: Buffer
    tickets: Buffer
    """``[T, K]`` index of a token among the home tokens, for each of its ranks in rank order."""
    tokens: Buffer
    """``[N]`` index of each visiting token on its own rank."""
    rows: Buffer
    """``[N, K]`` rows of each visiting token, by ascending expert."""
    weights: Buffer
    """``[R]`` weight of each row."""
    labels: Buffer | None
    """``[R]`` negative at padding; None if there is none."""
    slot_sum: tuple[Buffer, Buffer] | None = None
    """With ``rank_invariant``: a token's home slots by ascending expert, and their weights."""
    _slots: tuple[Hashable, SlotMaps] | None = None

    @property
    def full(self) -> Plan:
        """Itself; a ``SmallPlan`` has to work this out."""
        return self

    def slots(self, device: Device) -> SlotMaps:
        """Made when first needed, and for the current stream alone."""
        stream = device.streams.current()
        if self._slots is None or self._slots[0] != stream:
            maps = SlotMaps(device, self.placement, self.routes, self.sent, self.layout)
            self._slots = stream, maps
        return self._slots[1]


def weights_for(device: Device, weights: Buffer, rows: DType) -> Buffer:
    """Weights in the dtype in which such rows are summed."""
    return as_float(device, weights, wide_float(rows))
