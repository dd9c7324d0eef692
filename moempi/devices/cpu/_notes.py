"""Notes: a small batch's routing as every rank reads it, in place of counts and tickets.

A note is int32 words: the rank's T, or ``DECLINED``; then for each token its slots by ascending
expert, each as the id and the first and last word of the weight.
"""

import numpy as np

from moempi.devices._dtypes import INT32, HostArray
from moempi.devices._kernels import NO_FAULT, Kernels
from moempi.devices.cpu._arrivals import COUNTS, CROSSING, DECLINED, SLOT_WORDS, TOKENS
from moempi.devices.cpu._jit import inline, kernel
from moempi.devices.cpu._maps import check_token, count_turns, key_space
from moempi.devices.cpu._slots import as_int64


@kernel(writes=("notes",))
def _write(
    ids: HostArray, weights: HostArray, num_experts: int, notes: HostArray, rank: int
) -> None:
    topk = ids.shape[1]
    words = weights.shape[1] // max(topk, 1)
    faults, seen = np.full(2, NO_FAULT), np.full(num_experts, -1, np.int32)
    keys, turns = key_space(topk), np.empty(topk, np.int32)
    for token in range(len(ids)):
        check_token(ids, token, seen, faults, keys)
        count_turns(keys, topk, turns)
        for k in range(topk):
            at = 1 + (token * topk + turns[k]) * SLOT_WORDS
            notes[rank, at] = ids[token, k]
            notes[rank, at + 1] = weights[token, k * words]
            notes[rank, at + 2] = weights[token, k * words + words - 1]
    notes[rank, 0] = len(ids) if faults.max() == NO_FAULT else DECLINED


def write_note(
    kernels: Kernels[HostArray],
    ids: HostArray,
    weights: HostArray,
    experts: int,
    notes: HostArray,
    rank: int,
) -> None:
    """Note ``[T, K]`` ids and their weights, or decline if an id is bad."""
    _write(as_int64(ids), weights.view(INT32), experts, notes, rank)


@inline
def _expert(notes: HostArray, source: int, slot: int, owner: HostArray) -> int:
    expert = notes[source, 1 + slot * SLOT_WORDS]
    return expert if 0 <= expert < len(owner) else -1


@kernel(writes=("theirs", "starts"))
def count_notes(
    notes: HostArray,
    most: int,
    owner: HostArray,
    local_index: HostArray,
    rank: int,
    topk: int,
    theirs: HostArray,
    starts: HostArray,
) -> int:
    """The number of tokens that visit this rank, or ``DECLINED`` if any rank has.

    ``theirs`` gets what ``tell_peers`` would have told this rank. ``[W + 1]`` ``starts`` gets where
    each rank's visiting tokens start among those of all ranks. No rank has more than ``most``.
    """
    theirs[:] = 0
    starts[:] = 0
    for source in range(len(notes)):
        if not 0 <= notes[source, 0] <= most:
            return DECLINED
        theirs[source, TOKENS] = notes[source, 0]
        visited = np.full(len(notes), -1)
        for token in range(notes[source, 0]):
            for k in range(topk):
                expert = _expert(notes, source, token * topk + k, owner)
                if expert < 0:
                    continue
                host = owner[expert]
                is_new, visited[host] = visited[host] != token, token
                starts[host + 1] += is_new
                if host == rank:
                    theirs[source, CROSSING] += is_new
                    theirs[source, COUNTS + local_index[expert]] += 1
    for host in range(len(notes)):
        starts[host + 1] += starts[host]
    return int(starts[rank + 1] - starts[rank])


@kernel(writes=("tokens", "rows", "row_weights", "partials", "sent"))
def read_notes(
    notes: HostArray,
    most: int,
    owner: HostArray,
    local_index: HostArray,
    rank: int,
    starts: HostArray,
    first_rows: HostArray,
    words: int,
    tokens: HostArray,
    rows: HostArray,
    row_weights: HostArray,
    partials: HostArray,
    sent: HostArray,
) -> None:
    """Make this rank's maps from the notes that ``count_notes`` has counted.

    For each of N visiting tokens, in rank and token order, ``tokens`` gets ``source * most + t``
    and ``[N, K]`` ``rows`` its rows by ascending expert. ``row_weights`` gets ``words`` words for
    each row. ``[T, W]`` ``partials`` gets each own token's place among all ranks' visiting tokens,
    or -1, and ``[E]`` ``sent`` this rank's slots for each expert.
    """
    topk, experts = rows.shape[1], len(first_rows) // len(notes)
    next_row, next_place = first_rows.copy(), starts.copy()
    rows[:] = -1
    row_weights[:] = 0
    partials[:] = -1
    sent[:] = 0
    for source in range(len(notes)):
        visited = np.full(len(notes), -1)
        for token in range(notes[source, 0]):
            for k in range(topk):
                expert = _expert(notes, source, token * topk + k, owner)
                if expert < 0:
                    continue
                host = owner[expert]
                next_place[host] += visited[host] != token
                visited[host], place = token, next_place[host] - 1
                if source == rank:
                    partials[token, host] = place
                    sent[expert] += 1
                if host == rank:
                    run = source * experts + local_index[expert]
                    row, at = next_row[run], 1 + (token * topk + k) * SLOT_WORDS
                    next_row[run] += 1
                    tokens[place - starts[rank]] = source * most + token
                    rows[place - starts[rank], k] = row
                    row_weights[row * words] = notes[source, at + 1]
                    row_weights[row * words + words - 1] = notes[source, at + 2]
