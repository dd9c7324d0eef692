"""Turn the options of ``moempi run`` into the work of one rank."""

import argparse
import math
import zlib
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from moempi.cli._job import CommandError
from moempi.cli._resources import check_memory
from moempi.cli._routing import Routing, load_routing
from moempi.cli.run._model import Model
from moempi.devices._dtypes import HostArray, wide_float
from moempi.devices._limits import MAX_ROWS
from moempi.parallel._cut import best_cut
from moempi.parallel._placement import Placement, as_placement

_BYTES_A_SLOT = 48


@dataclass(frozen=True)
class Problem:
    """The whole job's routing and settings, which are the same on every rank."""

    routing: Routing
    model: Model
    ranks: int
    capacity: int | None
    drop: str
    alignment: int
    rank_invariant: bool
    fixed: bool = False

    @property
    def load(self) -> HostArray:
        """``[E]`` slots that name each expert."""
        ids = self.routing.topk_idx
        return np.bincount(ids[ids >= 0], minlength=self.routing.num_experts)

    @property
    def rows(self) -> HostArray:
        """``[E]`` slots that each expert keeps."""
        return self.load if self.capacity is None else self.load.clip(max=self.capacity)

    @property
    def blocks(self) -> Placement:
        """The default placement."""
        return as_placement(None, self.routing.num_experts, self.ranks)

    def cut(self, placement: Placement) -> HostArray:
        """``[P]`` rows of each physical expert."""
        if not placement.has_copies:
            return self.rows
        if not self.fixed:
            return best_cut(placement, self.rows).lengths
        ids = self.physical(placement, self.routing.topk_idx)
        return np.bincount(ids[ids >= 0], minlength=len(placement.owner))

    def physical(self, placement: Placement, kept: HostArray) -> HostArray:
        """All tokens' ``[T, K]`` ids after drops, as the physical experts that serve them."""
        if not placement.has_copies:
            return kept
        if self.fixed:
            turns = [rank + np.arange(len(self.span(rank))) for rank in range(self.ranks)]
            copy = np.concatenate(turns)[:, None] % placement.num_copies[kept]
            return np.where(kept >= 0, placement.first[kept] + copy, -1)
        ids, in_order = np.full(kept.size, -1), np.argsort(kept, axis=None, kind="stable")
        runs = np.arange(len(placement.owner)).repeat(self.cut(placement))
        ids[in_order[kept.size - len(runs) :]] = runs
        return ids.reshape(kept.shape)

    def by_rank(self, placement: Placement, alignment: int = 1) -> HostArray:
        """``[W]`` rows."""
        padded = -(-self.cut(placement) // alignment) * alignment
        return np.bincount(placement.owner, padded, self.ranks).astype(np.int64)

    @property
    def most_tokens(self) -> int:
        return max(1, len(self.span(self.ranks - 1)))

    def span(self, rank: int) -> range:
        """A rank's tokens."""
        tokens = len(self.routing.topk_idx)
        return range(tokens * rank // self.ranks, tokens * (rank + 1) // self.ranks)

    def fingerprint(self) -> str:
        ids, weights, experts, _ = self.routing
        shape = zlib.crc32(repr((experts, ids.shape)).encode())
        return f"{zlib.crc32(weights.tobytes(), zlib.crc32(ids.tobytes(), shape)):08x}"

    def check_size(self, placement: Placement, on_host: bool) -> None:
        """Refuse what the average rank has no memory for, before any of it is allocated."""
        model, owner, padded = self.model, placement.owner, self.by_rank(placement, self.alignment)
        wide_row = model.width * wide_float(model.dtype).itemsize
        weights = 3 * 4 * model.width * model.hidden
        tokens = len(self.span(self.ranks - 1))
        nbytes = 6 * tokens * wide_row + 12 * tokens * model.hidden + 2 * weights  # The check.
        if on_host:
            in_flight = tokens * min(self.routing.topk_idx.shape[1], self.ranks)
            rows = 3 * int(padded.sum()) // self.ranks + 2 * in_flight
            nbytes += rows * model.width * model.dtype.itemsize
            nbytes += int(np.bincount(owner).max()) * weights
        remedy = "lower --tokens, --width, --hidden, --experts or --alignment, or use more nodes"
        check_memory(nbytes, f"with {len(owner):,} experts, each rank", remedy)


def make_problem(args: argparse.Namespace, ranks: int) -> Problem:
    routing = _resize(load_routing(args.routing, args.keys), args.tokens, args.experts)
    capacity = None
    if args.capacity_factor is not None:
        if args.fixed:
            raise CommandError("--fixed has no capacity; pass it or --capacity-factor")
        slots = int(np.count_nonzero(routing.topk_idx >= 0))
        # As typed, so that 1.1 times 10 is 11.
        wanted = Fraction(str(args.capacity_factor)) * slots / routing.num_experts
        capacity = min(math.ceil(wanted), MAX_ROWS)
    model = Model(args.seed, args.width, args.hidden, np.dtype(args.dtype))
    options = args.drop, args.alignment, args.rank_invariant, args.fixed
    return Problem(routing, model, ranks, capacity, *options)


def _resize(routing: Routing, tokens: int | None, experts: int | None) -> Routing:
    ids, weights = routing.topk_idx, routing.topk_weights
    if tokens is not None:
        slots = tokens * ids.shape[1]
        if tokens and not len(ids):
            raise CommandError(f"--tokens is {tokens:,}, but the routing has no token to repeat")
        if slots > MAX_ROWS:
            raise CommandError(f"--tokens gives {slots:,} slots; the limit is {MAX_ROWS:,}")
        check_memory(slots * _BYTES_A_SLOT, "on each rank, the routing", "lower --tokens")
        ids, weights = (np.resize(it, (tokens, ids.shape[1])) for it in (ids, weights))
    highest = int(ids.max(initial=0))
    if experts is not None and experts <= highest:
        raise CommandError(
            f"--experts is {experts}, but the routing names expert {highest}; pass {highest + 1} "
            "or more"
        )
    return Routing(ids, weights, experts or routing.num_experts, routing.source)
