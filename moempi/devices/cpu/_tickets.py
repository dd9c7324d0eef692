"""Tickets: what a rank needs to know about each token that it is sent.

A weight is one word or two, so copying its first and its last needs no loop.
"""

import numpy as np

from moempi.devices._dtypes import INT32, HostArray
from moempi.devices._interface import Device, Routes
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
    tickets[:] = 0
    owners, common = np.empty(topk, np.int32), np.zeros((topk, 2 + words), np.int32)
    for token in range(len(expert)):
        owners[:] = -1
        for k in range(topk):
            name, at = expert[token, k], turn[token, k]
            if 0 <= name < len(owner) and 0 <= at < topk:
                owners[at] = owner[name]
                common[at, 0], common[at, 1] = key[name], position[token, k]
                common[at, 2] = weights[token, k * words]
                common[at, 1 + words] = weights[token, k * words + words - 1]
        for j in range(topk):
            peer = rank[token, j]
            ticket = starts[peer] + rank_position[token, j] if 0 <= peer < len(starts) else -1
            if not 0 <= ticket < len(tickets):
                index[token, j] = -1
                continue
            index[token, j] = ticket
            tickets[ticket, 0] = token
            for k in range(topk):
                # Masks, since a branch on whose slot it is could not be predicted.
                keep, at = -np.int32(owners[k] == peer), 1 + k * (2 + words)
                tickets[ticket, at] = common[k, 0] | ~keep
                tickets[ticket, at + 1] = common[k, 1] & keep
                tickets[ticket, at + 2] = common[k, 2] & keep
                tickets[ticket, at + 1 + words] = common[k, 1 + words] & keep


def write_tickets(
    device: Device,
    routes: Routes,
    weights: HostArray,
    owner: HostArray,
    key: HostArray,
    starts: HostArray,
    size: int,
) -> tuple[HostArray, HostArray]:
    tickets = device.empty((size, 1 + weights.shape[1] * (2 + weights.itemsize // 4)), INT32)
    index = device.empty(weights.shape, INT32)
    _write(*routes[:5], weights.view(INT32), owner, key, starts, tickets, index)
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
            key = tickets[ticket, at]
            row = starts[key] + tickets[ticket, at + 1] if 0 <= key < len(starts) else -1
            if 0 <= row < num_rows:
                rows[ticket, k] = row
                row_weights[row * words] = tickets[ticket, at + 2]
                row_weights[row * words + words - 1] = tickets[ticket, at + 1 + words]
            else:
                rows[ticket, k] = -1


def read_tickets(
    device: Device,
    tickets: HostArray,
    starts: HostArray,
    tokens: HostArray,
    rows: HostArray,
    row_weights: HostArray,
) -> None:
    _read(tickets, starts, row_weights.itemsize // 4, tokens, rows, row_weights.view(INT32))
