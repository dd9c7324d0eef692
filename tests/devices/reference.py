"""Plain loops for the device's sorts and maps."""

from collections import Counter

import numpy as np

from moempi.devices._kernels import Routes


def first_of(flags):
    """A fault word."""
    return next((i for i, flag in enumerate(flags) if flag), -1)


def rank_slots(keys, num_keys):
    """Positions, totals and the fault word."""
    seen, position = Counter(), np.full(keys.size, -1, np.int32)
    values = keys.ravel().tolist()
    for i, key in enumerate(values):
        if 0 <= key < num_keys:
            position[i] = seen[key]
            seen[key] += 1
    totals = np.zeros(num_keys, np.int64)
    totals[list(seen)] = list(seen.values())
    return position.reshape(keys.shape), totals, first_of(not -1 <= k < num_keys for k in values)


def check_ids(ids, num_experts):
    """The ids that count, and the fault words for ids out of range and for repeats."""
    expert = np.full(ids.shape, -1, np.int32)
    tokens = ids.tolist()
    for t, row in enumerate(tokens):
        for k, key in enumerate(row):
            if 0 <= key < num_experts and key not in row[:k]:
                expert[t, k] = key
    valid = [[key for key in row if 0 <= key < num_experts] for row in tokens]
    return expert, [
        first_of(any(not -1 <= key < num_experts for key in row) for row in tokens),
        first_of(len(set(row)) < len(row) for row in valid),
    ]


def route(ids, num_experts, owner=None, num_ranks=0):
    """Routes and their tally. Where the interface leaves a choice, this is one of the answers."""
    expert, faults = check_ids(ids, num_experts)
    turn = expert.argsort(axis=1, kind="stable").argsort(axis=1).astype(np.int32)
    position, totals, _ = rank_slots(expert, num_experts)
    if owner is None:
        return Routes(expert, turn, position, None, None), np.append(totals, faults)
    rank = np.full(ids.shape, -1, np.int32)
    for t, row in enumerate(expert):
        ranks = sorted({r for r in owner[row[row >= 0]].tolist() if 0 <= r < num_ranks})
        rank[t, len(row) - len(ranks) :] = ranks
    rank_position, rank_totals, _ = rank_slots(rank, num_ranks)
    tally = np.concatenate([totals, rank_totals, faults])
    return Routes(expert, turn, position, rank, rank_position), tally


def in_order(rows):
    """Each token's entries other than -1, for maps in which -1 may stand in any column."""
    return [[entry for entry in row if entry != -1] for row in rows.tolist()]


def starts_of(lengths):
    return np.cumsum(lengths) - lengths
