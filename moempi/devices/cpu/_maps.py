"""From routing to row maps."""

import numpy as np
from numpy import uintp

from moempi.devices._dtypes import FLOAT32, INT32, INT64, HostArray
from moempi.devices._kernels import NO_FAULT, Kernels, Routes, RowLayout, RowMaps, Segments
from moempi.devices._limits import MAX_ROWS, MAX_TOPK
from moempi.devices._streams import Readback
from moempi.devices.cpu._jit import inline, kernel
from moempi.devices.cpu._slots import as_usual

_NO_TABLE = np.empty(0, INT32)
_NO_MAP = np.empty((0, 0), INT32)
_GROUP = 8


@inline
def check_token(
    ids: HostArray, token: int, seen: HostArray, faults: HostArray, keys: HostArray
) -> None:
    """Copy a token's valid ids to ``keys``. ``seen`` holds the last token to name each one."""
    for k in range(ids.shape[1]):
        key = ids[token, k]
        keys[k] = -1
        if 0 <= key < len(seen) and seen[uintp(key)] != token:
            seen[uintp(key)] = token
            keys[k] = key
        elif key != -1:
            kind = 1 if 0 <= key < len(seen) else 0
            if faults[kind] == NO_FAULT:
                faults[kind] = token


@inline
def count_turns(keys: HostArray, topk: int, turns: HostArray) -> None:
    """Where a stable sort would put each key. Counting has no branch to mispredict.

    ``keys``, from ``key_space``, is overwritten. Its padding makes the inner loop one vector step.
    """
    for k in range(topk):
        keys[k] = keys[k] * MAX_TOPK + k
    for k in range(topk):
        key, turn = keys[k], 0
        for first in range(0, len(keys), _GROUP):
            for j in range(_GROUP):
                turn += keys[uintp(first + j)] < key
        turns[k] = turn


@inline
def key_space(topk: int) -> HostArray:
    return np.full((topk + _GROUP - 1) // _GROUP * _GROUP, MAX_ROWS, np.int32)


@kernel(writes=("maps", "tally"))
def _route(
    ids: HostArray, num_experts: int, owner: HostArray, maps: HostArray, tally: HostArray
) -> None:
    topk, num_ranks = ids.shape[1], len(tally) - num_experts - 2
    tally[:] = 0
    faults = tally[-2:]
    faults[:] = NO_FAULT
    seen = np.full(num_experts, -1, np.int32)
    keys, turns, ranks = key_space(topk), np.empty(topk, np.int32), np.empty(topk, np.int32)
    for token in range(len(ids)):
        check_token(ids, token, seen, faults, keys)
        for k in range(topk):
            key = maps[0, token, k] = keys[k]
            maps[2, token, k] = -1
            if key >= 0:
                maps[2, token, k] = tally[uintp(key)]
                tally[uintp(key)] += 1
        count_turns(keys, topk, turns)
        for k in range(topk):
            maps[1, token, k] = turns[k]
        if len(maps) == 3:
            continue
        for k in range(topk):
            key = maps[0, token, k]
            rank = owner[uintp(key)] if key >= 0 else -1
            ranks[uintp(turns[k])] = rank if 0 <= rank < num_ranks else -1
        # An insertion sort, which has nothing to do if ranks own consecutive experts.
        for k in range(1, topk):
            while k and ranks[k - 1] > ranks[k]:
                ranks[k - 1], ranks[k] = ranks[k], ranks[k - 1]
                k -= 1
        previous = -1
        for k in range(topk):
            rank = ranks[k]
            is_new, position = rank != previous, tally[num_experts + rank]
            maps[3, token, k] = rank | (is_new - 1)
            maps[4, token, k] = position | (is_new - 1)
            tally[num_experts + rank] = position + is_new
            previous = rank


def route(
    kernels: Kernels[HostArray],
    ids: HostArray,
    num_experts: int,
    owner: HostArray | None = None,
    num_ranks: int = 0,
) -> tuple[Routes[HostArray], Readback]:
    maps = kernels.arrays.empty((3 if owner is None else 5, *ids.shape), INT32)
    tally = np.empty(num_experts + num_ranks + 2, INT64)
    ids = as_usual(ids)
    _route[ids.itemsize](ids, num_experts, _NO_TABLE if owner is None else owner, maps, tally)
    if owner is None:
        return Routes(maps[0], maps[1], maps[2], None, None), Readback(tally)
    return Routes(maps[0], maps[1], maps[2], maps[3], maps[4]), Readback(tally)


@kernel(writes=("starts", "lengths"))
def _lay_out(
    counts: HostArray,
    claimed: HostArray,
    alignment: int,
    num_rows: int,
    starts: HostArray,
    lengths: HostArray,
) -> int:
    owned = 0
    for expert in range(len(starts)):
        claim = max(0, min(claimed[expert], MAX_ROWS))
        starts[expert] = min(owned, num_rows)
        lengths[expert] = min(counts[expert], claim, num_rows - starts[expert])
        owned += (claim + alignment - 1) // alignment * alignment
    return owned


@kernel(writes=("out",))
def _number(starts: HostArray, lengths: HostArray, first: HostArray, out: HostArray) -> None:
    out[:] = -1
    for run, start in enumerate(starts):
        for row in range(max(start, 0), min(start + lengths[run], len(out))):
            out[row] = first[run] + row - start if len(first) else run


def label_rows(segments: Segments[HostArray], out: HostArray) -> None:
    _number(*segments, _NO_TABLE, out)


def number_rows(
    kernels: Kernels[HostArray],
    segments: Segments[HostArray],
    size: int,
    first: HostArray | None = None,
) -> HostArray:
    out = kernels.arrays.result((size,), INT32)
    _number(*segments, _NO_TABLE if first is None else first, out)
    return out


@kernel(writes=("row_weights", "dense", "rows"))
def _place(
    expert: HostArray,
    turn: HostArray,
    position: HostArray,
    starts: HostArray,
    lengths: HostArray,
    weights: HostArray,
    row_weights: HostArray,
    dense: HostArray,
    rows: HostArray,
) -> None:
    row_weights[:] = 0
    rows[:] = -1
    for token in range(len(rows)):
        if len(dense):
            dense[token] = -1
        for k in range(rows.shape[1]):
            key = expert[token, k]
            column = turn[token, k] if len(turn) else k
            if not (0 <= key < len(starts) and 0 <= position[token, k] < lengths[key]):
                continue
            row = starts[key] + position[token, k]
            if not 0 <= row <= MAX_ROWS:
                continue
            if 0 <= column < rows.shape[1]:
                rows[token, column] = row
            if row < len(row_weights):
                row_weights[row] = weights[token, k]
            if len(dense):
                dense[token, key] = row


def place_slots(
    kernels: Kernels[HostArray],
    routes: Routes[HostArray],
    segments: Segments[HostArray],
    *,
    by_turn: bool,
    weights: HostArray | None = None,
    row_weights: HostArray | None = None,
) -> HostArray:
    if weights is None or row_weights is None:
        weights, row_weights = np.empty((0, 0), FLOAT32), np.empty(0, FLOAT32)
    rows = kernels.arrays.empty(routes.expert.shape, INT32)
    _place[weights.dtype](
        routes.expert,
        routes.turn if by_turn else _NO_MAP,
        routes.position,
        *segments,
        weights,
        row_weights,
        _NO_MAP,
        rows,
    )
    return rows


def map_rows(
    kernels: Kernels[HostArray],
    ids: HostArray,
    weights: HostArray,
    num_experts: int,
    layout: RowLayout,
    *,
    labels: bool,
    tally: bool,
) -> RowMaps[HostArray]:
    arrays, (alignment, num_rows, claimed) = kernels.arrays, layout
    maps, counts = arrays.empty((3, *ids.shape), INT32), np.empty(num_experts + 3, INT64)
    ids = as_usual(ids)
    _route[ids.itemsize](ids, num_experts, _NO_TABLE, maps, counts[:-1])
    runs = Segments(np.empty(num_experts, INT32), np.empty(num_experts, INT32))
    counts[-1] = _lay_out(
        counts, counts if claimed is None else claimed, alignment, num_rows, *runs
    )
    row_weights = arrays.result((num_rows,), weights.dtype)
    dense = arrays.result((len(ids), num_experts), INT32)
    expert, rows, position = maps[0], maps[1], maps[2]  # The turns are not needed.
    _place[weights.dtype](expert, _NO_MAP, position, *runs, weights, row_weights, dense, rows)
    experts = number_rows(kernels, runs, num_rows) if labels else None
    return RowMaps(rows, dense, row_weights, experts, Readback(counts) if tally else None)


@kernel(writes=("rows", "weights", "faults"))
def _read_rowmap(
    dense: HostArray,
    ids: HostArray,
    row_weights: HostArray,
    rows: HostArray,
    weights: HostArray,
    faults: HostArray,
) -> None:
    faults[:] = NO_FAULT
    seen = np.full(dense.shape[1], -1, np.int32)
    topk = ids.shape[1]
    keys, turns, found = key_space(topk), np.empty(topk, np.int32), np.empty(topk, np.int32)
    for token in range(len(ids)):
        check_token(ids, token, seen, faults, keys)
        for k in range(topk):
            row = dense[token, uintp(keys[k])] if keys[k] >= 0 else -1
            if not -1 <= row < len(row_weights):
                row = -1
                if faults[2] == NO_FAULT:
                    faults[2] = token
            found[k] = row
            weights[token, k] = row_weights[uintp(row)] if row >= 0 else 0
        count_turns(keys, topk, turns)
        for k in range(topk):
            rows[token, uintp(turns[k])] = found[k]


def look_up_rows(
    dense: HostArray, ids: HostArray, row_weights: HostArray, rows: HostArray, weights: HostArray
) -> HostArray:
    """Fill in each token's rows by ascending expert and its weights; return the fault words."""
    dense = as_usual(dense)
    faults = np.empty(3, INT64)
    ids = as_usual(ids)
    _read_rowmap[dense.itemsize, ids.itemsize, weights.itemsize](
        dense, ids, row_weights, rows, weights, faults
    )
    return faults
