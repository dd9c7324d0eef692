"""Turn the options of ``moempi run`` into its problem."""

import argparse
import math
from fractions import Fraction

import numpy as np

from moempi.cli._job import CommandError
from moempi.cli._problem import Problem
from moempi.cli._resources import check_memory
from moempi.cli._routing import Routing, load_routing
from moempi.cli.run._model import Model
from moempi.devices._dtypes import wide_float
from moempi.devices._limits import MAX_ROWS
from moempi.parallel._placement import Placement

_BYTES_A_SLOT = 48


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
    options = args.drop, args.alignment, args.rank_invariant, args.fixed
    return Problem(routing, ranks, capacity, *options)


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


def check_size(problem: Problem, model: Model, placement: Placement, on_host: bool) -> None:
    """Refuse what the average rank has no memory for, before any of it is allocated."""
    owner, padded = placement.owner, problem.by_rank(placement, problem.alignment)
    wide_row = model.width * wide_float(model.dtype).itemsize
    weights = 3 * 4 * model.width * model.hidden
    tokens = problem.most_tokens
    nbytes = 6 * tokens * wide_row + 12 * tokens * model.hidden + 2 * weights  # The check.
    if on_host:
        in_flight = tokens * min(problem.routing.topk_idx.shape[1], problem.ranks)
        rows = 3 * int(padded.sum()) // problem.ranks + 2 * in_flight
        nbytes += rows * model.width * model.dtype.itemsize
        nbytes += int(np.bincount(owner).max()) * weights
    remedy = "lower --tokens, --width, --hidden, --experts or --alignment, or use more nodes"
    check_memory(nbytes, f"with {len(owner):,} experts, each rank", remedy)
