"""Place experts so that the ranks' loads are even."""

import heapq

import numpy as np

from moempi.devices._arguments import Counts, as_int, as_num_experts, check_ndim
from moempi.devices._dtypes import INT64, SUMMABLE, HostArray
from moempi.devices._lookup import find_device

_MOST_COMPARISONS = 1 << 27


def balance_experts(load: Counts, num_ranks: int) -> HostArray:
    """A ``placement`` that evens out the load, with equal numbers of experts to within one.

    The result depends on the arguments alone, so every rank can compute it for itself.

    Args:
        load: ``[E]`` work of each expert, such as ``ExpertParallel.load()`` or an average of it.
        num_ranks: W.

    Returns:
        ``[E]`` int64 rank of each expert, on the host.
    """
    num_ranks = as_int("num_ranks", num_ranks, 1)
    work = _as_load(load)
    owner = _heaviest_first(work, min(num_ranks, len(work)))
    _swap_down(work, owner)
    return owner


def _as_load(load: Counts) -> HostArray:
    device = find_device("load", load)
    if device is None and not isinstance(load, list | tuple | range):
        raise TypeError(f"load is of type {type(load).__name__}; pass a list or an array")
    shape = np.shape(load) if device is None else device.arrays.inspect(load)[0]
    check_ndim("load", shape, 1, "with one entry for each expert")
    as_num_experts("the length of load", shape[0])
    values = (
        np.asarray(load) if device is None else device.arrays.download(device.arrays.take(load))
    )
    if values.dtype.kind not in "iuf" and values.dtype not in SUMMABLE:
        raise TypeError(f"load has dtype {values.dtype}; pass integers or floats")
    work = values.astype(np.float64)
    for expert in np.flatnonzero(~np.isfinite(work) | (work < 0)):
        raise ValueError(f"load[{expert}] is {values[expert]}; pass finite numbers, 0 or more")
    return work


def _heaviest_first(work: HostArray, num_ranks: int) -> HostArray:
    """Give each expert in turn to the least loaded rank that has room."""
    each, extra = divmod(len(work), num_ranks)
    owner = np.empty(len(work), INT64)
    ranks = [(0.0, 0, rank) for rank in range(num_ranks)]
    for expert in np.argsort(-work, kind="stable").tolist():
        total, count, rank = heapq.heappop(ranks)
        while count == each and not extra:
            total, count, rank = heapq.heappop(ranks)
        owner[expert] = rank
        if count == each:
            extra -= 1
        else:
            heapq.heappush(ranks, (total + work[expert], count + 1, rank))
    return owner


def _swap_down(work: HostArray, owner: HostArray) -> None:
    """Swap experts away from the busiest rank for as long as that lightens it."""
    cost = len(work) * (int(np.bincount(owner).max()) + 8)
    for _ in range(min(4 * len(work), _MOST_COMPARISONS // cost) if cost < 1 << 23 else 0):
        totals = np.bincount(owner, work)
        busiest = int(totals.argmax())
        its = np.flatnonzero(owner == busiest)
        shift = work[its, None] - work
        peak = np.maximum(totals[busiest] - shift, totals[owner] + shift)
        mine, theirs = np.unravel_index(peak.argmin(), peak.shape)
        if peak[mine, theirs] >= totals[busiest] * (1 - 1e-12):
            return
        owner[its[mine]], owner[theirs] = owner[theirs], busiest
