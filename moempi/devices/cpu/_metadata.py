"""Token metadata: what a rank needs to know about each token that it is sent.

A weight is one word or two, so copying its first and its last needs no loop. Unsigned indices spare
Numba its test for negative ones.
"""

import numpy as np
from numpy import uintp

from moempi.devices._dtypes import INT32, HostArray
from moempi.devices._kernels import Kernels, Routes, Segments
from moempi.devices.cpu._jit import kernel
from moempi.devices.cpu._maps import label_rows


@kernel(writes=("out", "index"))
def _pack(
    expert: HostArray,
    turn: HostArray,
    position: HostArray,
    rank: HostArray,
    rank_position: HostArray,
    weights: HostArray,
    source: int,
    starts: HostArray,
    out: HostArray,
    index: HostArray,
) -> None:
    topk = expert.shape[1]
    words = weights.shape[1] // max(topk, 1)
    record = np.full(out.shape[1], -1, np.int32)
    record[1] = source
    for token in range(len(expert)):
        record[0] = token
        for k in range(topk):
            if 0 <= turn[token, k] < topk:
                at = 2 + turn[token, k] * (2 + words)
                record[uintp(at)] = expert[token, k]
                record[uintp(at + 1)] = position[token, k]
                record[uintp(at + 2)] = weights[token, uintp(k * words)]
                record[uintp(at + 1 + words)] = weights[token, uintp(k * words + words - 1)]
        for j in range(topk):
            peer = rank[token, j]
            row = starts[peer] + rank_position[token, j] if 0 <= peer < len(starts) else -1
            index[token, j] = row if 0 <= row < len(out) else -1
            if 0 <= row < len(out):
                for word in range(len(record)):
                    out[uintp(row), word] = record[word]


def pack_metadata(
    kernels: Kernels[HostArray],
    routes: Routes[HostArray],
    weights: HostArray,
    source: int,
    starts: HostArray,
    out: HostArray,
    index: HostArray,
    ids: HostArray | None = None,
) -> None:
    _pack(*routes, weights.view(INT32), source, starts, out, index)
    if ids is not None:
        ids.reshape(index.shape)[...] = routes.expert


@kernel(writes=("out", "index"))
def _relay(
    metadata: HostArray, places: HostArray, table: HostArray, out: HostArray, index: HostArray
) -> None:
    peers = table.shape[1] // 2
    for token in range(len(places)):
        source = metadata[token, 1]
        for j in range(places.shape[1]):
            place, row = places[token, j], -1
            for peer in range(peers if 0 <= source < len(table) else 0):
                if table[source, peer] <= place < table[source, peer + 1]:
                    row = table[source, peers + 1 + peer] + place - table[source, peer]
            index[token, j] = row if 0 <= row < len(out) else -1
            if 0 <= row < len(out):
                out[row, 0] = token
                for word in range(1, out.shape[1]):
                    out[uintp(row), word] = metadata[token, word]


def relay_metadata(
    kernels: Kernels[HostArray],
    metadata: HostArray,
    places: HostArray,
    table: HostArray,
    out: HostArray,
    index: HostArray,
) -> None:
    _relay(metadata, places, table, out, index)


@kernel(writes=("tokens", "rows", "weights", "copy"))
def _read(
    metadata: HostArray,
    local: HostArray,
    first_rows: HostArray,
    words: int,
    tokens: HostArray,
    rows: HostArray,
    weights: HostArray,
    copy: HostArray,
) -> None:
    num_rows = len(weights) // words
    for i in range(len(metadata)):
        tokens[i], source = metadata[i, 0], metadata[i, 1]
        known = len(local) if 0 <= source < len(first_rows) else 0
        for k in range(rows.shape[1]):
            at = 2 + k * (2 + words)
            expert, row = metadata[i, uintp(at)], -1
            if 0 <= expert < known and 0 <= local[expert] < first_rows.shape[1]:
                row = first_rows[source, local[expert]] + metadata[i, uintp(at + 1)]
            rows[i, k] = row if 0 <= row < num_rows else -1
            if 0 <= row < num_rows:
                low, high = uintp(row * words), uintp(row * words + words - 1)
                weights[low] = copy[low] = metadata[i, uintp(at + 2)]
                weights[high] = copy[high] = metadata[i, uintp(at + 1 + words)]


def read_metadata(
    kernels: Kernels[HostArray],
    metadata: HostArray,
    local: HostArray,
    first_rows: HostArray,
    tokens: HostArray,
    rows: HostArray,
    weights: tuple[HostArray, HostArray],
    padding: tuple[Segments[HostArray], HostArray] | None,
) -> None:
    first, second = weights
    if padding is not None:
        label_rows(*padding)
        empty = padding[1] < 0
        first[empty] = second[empty] = 0
    words = first.itemsize // 4
    _read(metadata, local, first_rows, words, tokens, rows, first.view(INT32), second.view(INT32))
