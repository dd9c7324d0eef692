"""What a dispatch works out once, and every later call on its handle reuses."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moempi.devices._arguments import check_rows
from moempi.devices._buffer import Buffer, Shape
from moempi.devices._device import Device
from moempi.devices._dtypes import INT64, DType, HostArray
from moempi.devices._fixed import FixedMaps
from moempi.devices._kernels import Routes
from moempi.devices._streams import Event
from moempi.parallel._expert_map import ExpertMap, Paths
from moempi.parallel._posts import Posts


class Splits:
    """How a buffer's rows are divided among some ranks, or nodes, which stand in a given order."""

    __slots__ = ("spans", "starts", "total")

    def __init__(self, counts: list[int], order: Iterable[int]) -> None:
        self.spans = spans = [slice(0, 0)] * len(counts)
        self.starts = starts = [0] * len(counts)
        total = 0
        for rank in order:
            starts[rank] = total
            spans[rank] = slice(total, total := total + counts[rank])
        self.total = total

    def span_of(self, ranks: list[int]) -> slice:
        """The rows of some ranks that stand next to each other."""
        return slice(self.starts[ranks[0]], self.spans[ranks[-1]].stop) if ranks else slice(0, 0)

    def blocks(self, buffer: Buffer, ranks: list[int], first: int = 0) -> list[tuple[int, Buffer]]:
        """Each rank's rows, if it has any, in a buffer that starts at row ``first``."""
        spans = ((rank, self.spans[rank]) for rank in ranks)
        return [
            (r, buffer[it.start - first : it.stop - first]) for r, it in spans if it.stop > it.start
        ]


class Hop(NamedTuple):
    """One all-to-all of items, which are tokens or slots. It is used in both directions."""

    send: Splits
    recv: Splits
    map: Buffer
    """``[n, K]`` each input's rows among those sent, by ascending rank, with -1 in between."""
    their_inputs: list[int]
    """By rank: its n. This and the next two let a node's ranks find their way in shared memory."""
    their_totals: list[int]
    """Its ``send.total``."""
    their_starts: list[int]
    """Where this rank's share starts among those."""
    first: int = 0
    """Where the items that it brings start among all that this rank's experts get."""


class Relay(NamedTuple):
    """How a token crosses to a node once: to one rank there, which passes it on."""

    send: Splits
    """This rank's tokens by node. Its own node comes last, and is sent nothing."""
    recv: Splits
    """The tokens that this rank passes on, by source."""
    map: Buffer
    """``[T, K]`` each token's rows among those sent, in the order of the nodes."""
    places: Buffer
    """``[send.total, K]`` for each of those rows, its token's row of the direct hop's map."""
    onward: Hop
    """From this rank to the others on its node."""


class Layout:
    """Where the rows of this rank's L experts are. All is int64 on the host."""

    __slots__ = ("by_source", "counts", "first_rows", "num_rows", "offsets", "padded")

    def __init__(self, by_source: HostArray, alignment: int) -> None:
        self.by_source = by_source
        """``[W, L]`` rows that each rank sends to each expert."""
        ends = np.add.accumulate(by_source)
        self.counts = owned = ends[-1]
        if alignment > 1:
            owned = -(-owned // alignment) * alignment
        self.offsets = np.zeros(len(owned) + 1, INT64)
        np.add.accumulate(owned, out=self.offsets[1:])
        self.num_rows = int(self.offsets[-1])
        check_rows("expert rows", self.num_rows)
        self.padded = alignment > 1 and self.num_rows != int(self.counts.sum())
        self.first_rows = ends - by_source + self.offsets[:-1]
        """``[W, L]`` row at which each rank's run for each expert starts."""


class Slots(NamedTuple):
    """The maps for moving a row, or a value, for each slot."""

    hop: Hop
    """Between two ranks, slots go by expert and then by token."""
    rows: Buffer
    """The expert row of each slot that it brings."""


class Handle:
    """The routes of one dispatch. It is opaque, and can be used any number of times."""

    __slots__ = ("__weakref__",)
    serial: int
    experts: ExpertMap
    runs: Callable[..., tuple[list[int], HostArray, HostArray]]
    """Gives the local experts' ids, offsets and counts."""

    def __repr__(self) -> str:
        return f"<handle of dispatch {self.serial}>"


@dataclass(eq=False, repr=False, slots=True)
class Plan(Handle):
    """T tokens with K slots, of which this rank's experts get N, which expand to R rows."""

    experts: ExpertMap
    paths: Paths
    device: Device
    serial: int
    leading: Shape
    """The tokens' axes."""
    id_dtype: DType
    routes: Routes[Buffer]
    """After drops."""
    sent: HostArray
    """``[E]`` this rank's slots for each expert."""
    layout: Layout
    direct: Hop
    """Between a token's rank and its experts' ranks. With a relay, only sums take all of it."""
    relay: Relay | None
    tokens: Buffer
    """``[N]`` index of each token among the inputs of the hop that brought it."""
    rows: Buffer
    """``[N, K]`` its rows, by ascending expert."""
    weights: Buffer
    """``[R]`` weight of each row."""
    labels: Buffer | None
    """``[R]`` negative at padding; None if there is none."""
    named: Buffer | None = None
    """With copies, ``batch.topk_idx``: what the physical experts in ``routes`` stand for."""
    slot_sum: tuple[Slots, Buffer] | None = None
    """With ``rank_invariant``: maps that list a token's slots by expert, and the slots' weights."""
    slots: tuple[Hashable, Slots] | None = None
    """The maps for the weights' gradients, and the one stream that may use them."""
    made: tuple[Hashable, Event] | None = None
    """On a GPU, the stream that made the plan, and the point at which it had."""

    def runs(self) -> tuple[list[int], HostArray, HostArray]:
        return self.experts.local_experts, self.layout.offsets, self.layout.counts


@dataclass(eq=False, repr=False, slots=True)
class PostedPlan(Handle):
    """The plan of the exchange with fixed shapes."""

    posts: Posts
    maps: FixedMaps[Buffer]
    serial: int
    leading: Shape
    routing: HostArray | None = None
    """All ranks' routing, from which a small batch can get a full plan. None for ``ep.fixed``."""
    id_dtype: DType = INT64
    full: Plan | None = None
    stream: Hashable = None
    """On a GPU, the one that made it."""

    @property
    def experts(self) -> ExpertMap:  # type: ignore[override]
        return self.posts.experts

    def runs(self) -> tuple[list[int], HostArray, HostArray]:
        posts, experts = self.posts, self.posts.experts.local_experts
        runs = posts.device.arrays.download(posts.kernels.runs(self.maps)).astype(INT64)
        return experts, runs[: len(experts) + 1], runs[len(experts) + 1 :]
