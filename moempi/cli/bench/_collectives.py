"""The rows for the collectives."""

import numpy as np

import moempi
from moempi.cli.bench._case import Case
from moempi.cli.bench._inputs import Inputs
from moempi.devices._dtypes import HostArray


def _count_table(p: Inputs) -> HostArray:
    """``[source, destination, local expert]`` rows, with idle experts to fill the last ranks."""
    size = p.rig.size
    experts = -(-p.workload.experts // size) * size
    counts = [np.bincount(ids, minlength=experts) for ids in p.all_ids.reshape(size, -1)]
    return np.stack(counts).reshape(size, size, -1)


def exchange_counts(p: Inputs, group: moempi.Group) -> Case:
    table = _count_table(p)
    sent, received = table[group.rank].ravel(), table[:, group.rank].ravel()
    return Case(
        lambda: moempi.exchange_counts(sent, group),
        lambda result: p.expect("the counts", result, received),
        2 * sent.nbytes,
        sent.nbytes,
    )


def expert_wise(p: Inputs, group: moempi.Group, *, outward: bool) -> Case:
    """``global_scatter``, or else ``global_gather``, of a permute of every rank's tokens."""
    table = _count_table(p)
    sent, received = table[group.rank].ravel(), table[:, group.rank].ravel()
    at_home = p.own_slots + group.rank * p.host_ids.size
    at_experts = p.slots_for(np.arange(p.workload.experts) // table.shape[2] == group.rank)
    given, wanted = (at_home, at_experts) if outward else (at_experts, at_home)
    x = p.rig.arrays.put(p.all_x[given // p.workload.topk])
    move = moempi.global_scatter if outward else moempi.global_gather
    return Case(
        lambda: move(x, sent, received, group),
        lambda result: p.expect_rows("the rows", result, p.all_x, wanted),
        (len(given) + len(wanted)) * p.workload.row_bytes,
        len(at_home) * p.workload.row_bytes,
    )


def _pieces(p: Inputs) -> HostArray:
    """A share of each rank's tokens, ``[W, ceil(T / W), H]``, so that together they are about T."""
    size, tokens = p.rig.size, p.workload.tokens
    pieces: HostArray = p.all_x[np.arange(size)[:, None] * tokens + np.arange(-(-tokens // size))]
    return pieces


def all_gather(p: Inputs, group: moempi.Group) -> Case:
    pieces = _pieces(p)
    x = p.rig.arrays.put(pieces[group.rank].copy())
    return Case(
        lambda: moempi.all_gather(x, group),
        lambda result: p.expect("the rows", result, pieces.reshape(-1, p.workload.width)),
        x.nbytes + pieces.nbytes,
        pieces.nbytes,
    )


def partial_allgather(p: Inputs, group: moempi.Group) -> Case:
    pieces = _pieces(p)
    mine = np.zeros_like(pieces)
    mine[group.rank] = pieces[group.rank]
    x = p.rig.arrays.put(mine)
    return Case(
        lambda: moempi.partial_allgather(x, group),
        lambda result: p.expect("the pieces", result, pieces),
        pieces[0].nbytes + pieces.nbytes,
        pieces.nbytes,
    )


def partial_sendrecv(p: Inputs, group: moempi.Group) -> Case:
    """Every rank's tokens go to the next rank of a ring."""
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    out = p.rig.arrays.put(np.zeros(p.host_x.shape, p.host_x.dtype))
    wanted = p.all_x[before * len(out) :][: len(out)]
    return Case(
        lambda: moempi.partial_sendrecv(p.x, after, out, before, 1, 0, group),
        lambda result: p.expect("the rows", result, wanted),
        2 * out.nbytes,
        out.nbytes,
        one_part_stays=False,
    )
