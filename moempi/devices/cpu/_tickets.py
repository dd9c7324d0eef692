"""Tickets: what a rank needs to know about each token that it is sent.

A weight is one word or two, so copying its first and its last needs no loop. Unsigned indices spare
Numba its test for negative ones.
"""

import numpy as np
from numpy import uintp

from moempi.devices._dtypes import INT32, HostArray
from moempi.devices._kernels import Kernels, Routes
from moempi.devices.cpu._jit import kernel


@kernel(writes=("tickets", "index"))
def _write(
    expert: HostArray,
    turn: HostArray,
    position: HostArray,
    rank: HostArray,
    rank_position: HostArray,
    weights: HostArray,
    owner: HostArray,
    key: HostArray,
    starts: HostArray,
    tickets: HostArray,
    index: HostArray,
) -> None:
    topk = expert.shape[1]
    words = weights.shape[1] // max(topk, 1)
    blank = np.zeros(tickets.shape[1], np.int32)
    blank[1 :: 2 + words] = -1
    for ticket in range(len(tickets)):
        for word in range(len(blank)):
            tickets[ticket, word] = blank[word]
    ticket_for = np.full(len(starts), -1, np.int32)
    for token in range(len(expert)):
        for j in range(topk):
            peer, index[token, j] = rank[token, j], -1
            if 0 <= peer < len(starts):
                ticket = starts[peer] + rank_position[token, j]
                ticket_for[peer] = index[token, j] = ticket if 0 <= ticket < len(tickets) else -1
        for k in range(topk):
            name, at = expert[token, k], turn[token, k]
            peer = owner[name] if 0 <= name < len(owner) and 0 <= at < topk else -1
            ticket = ticket_for[peer] if 0 <= peer < len(starts) else -1
            if ticket >= 0:
                at = 1 + at * (2 + words)
                tickets[ticket, 0] = token
                tickets[ticket, uintp(at)] = key[name]
                tickets[ticket, uintp(at + 1)] = position[token, k]
                tickets[ticket, uintp(at + 2)] = weights[token, uintp(k * words)]
                tickets[ticket, uintp(at + 1 + words)] = weights[
                    token, uintp(k * words + words - 1)
                ]


def write_tickets(
    kernels: Kernels[HostArray],
    routes: Routes[HostArray],
    weights: HostArray,
    owner: HostArray,
    key: HostArray,
    starts: HostArray,
    size: int,
) -> tuple[HostArray, HostArray]:
    tickets = kernels.arrays.empty(
        (size, 1 + weights.shape[1] * (2 + weights.itemsize // 4)), INT32
    )
    index = kernels.arrays.empty(weights.shape, INT32)
    _write(*routes, weights.view(INT32), owner, key, starts, tickets, index)
    return tickets, index


@kernel(writes=("tokens", "rows", "row_weights"))
def _read(
    tickets: HostArray,
    starts: HostArray,
    words: int,
    tokens: HostArray,
    rows: HostArray,
    row_weights: HostArray,
) -> None:
    row_weights[:] = 0
    num_rows = len(row_weights) // words
    for ticket in range(len(tickets)):
        tokens[ticket] = tickets[ticket, 0]
        for k in range(rows.shape[1]):
            at = 1 + k * (2 + words)
            key, position = tickets[ticket, uintp(at)], tickets[ticket, uintp(at + 1)]
            row = starts[key] + position if 0 <= key < len(starts) else -1
            if 0 <= row < num_rows:
                rows[ticket, k] = row
                row_weights[uintp(row * words)] = tickets[ticket, uintp(at + 2)]
                row_weights[uintp(row * words + words - 1)] = tickets[ticket, uintp(at + 1 + words)]
            else:
                rows[ticket, k] = -1


def read_tickets(
    kernels: Kernels[HostArray],
    tickets: HostArray,
    starts: HostArray,
    tokens: HostArray,
    rows: HostArray,
    row_weights: HostArray,
) -> None:
    _read(tickets, starts, row_weights.itemsize // 4, tokens, rows, row_weights.view(INT32))
