"""What the layer should give, in plain NumPy, with no communication and none of its kernels."""

from collections.abc import Callable

import numpy as np

from moempi.cli._routing import Routing
from moempi.devices._dtypes import HostArray, wide_float


def kept_routes(routing: Routing, capacity: int | None, drop: str) -> HostArray:
    """The ``[T, K]`` ids, with -1 in the slots that overfull experts drop."""
    if capacity is None:
        return routing.topk_idx
    ids = routing.topk_idx.flatten()
    ties = [-routing.topk_weights.ravel()] if drop == "weight" else []
    order = np.lexsort([*ties, ids])
    place = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    ids[order[place >= capacity]] = -1
    return ids.reshape(routing.topk_idx.shape)


def expected_output(
    experts: Callable[[int, HostArray], HostArray],
    x: HostArray,
    ids: HostArray,
    weights: HostArray,
    ranks: HostArray,
    *,
    early: bool = False,
) -> HostArray:
    """The ``[T, H]`` output. Each of the ``ranks`` sums its slots and rounds; then sums add up.

    With ``early``, each term is rounded too, as some other libraries do.
    """
    wide = wide_float(x.dtype)
    total = np.zeros(x.shape, wide)
    with np.errstate(over="ignore", invalid="ignore"):
        for rank in np.unique(ranks[ids >= 0]):
            partial = np.zeros(x.shape, wide)
            served = np.where(ranks == rank, ids, -1)
            for expert in np.unique(served[served >= 0]).tolist():
                tokens, slots = np.nonzero(served == expert)
                rows = experts(expert, x[tokens]).astype(wide)
                rows *= weights[tokens, slots, None]
                partial[tokens] += rows.astype(x.dtype).astype(wide) if early else rows
            total += partial.astype(x.dtype).astype(wide)
        return total.astype(x.dtype)


def wrong_tokens(out: HostArray, expected: HostArray) -> HostArray:
    """The tokens whose rows differ in any bit. A NaN matches any NaN."""
    bits = np.dtype(f"u{out.itemsize}")
    differs = out.view(bits) != expected.view(bits)
    if differs.any():
        differs &= ~(np.isnan(out) & np.isnan(expected))
    return np.flatnonzero(differs.any(axis=1))
