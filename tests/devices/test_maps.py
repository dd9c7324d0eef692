"""Segments, row maps and tickets."""

import numpy as np
import pytest

from moempi.devices._interface import Routes
from moempi.devices._limits import MAX_ROWS
from tests.devices import reference
from tests.devices.rig import INTEGERS, assert_same, garbage, routing, untouched

pytestmark = pytest.mark.usefixtures("grids")
each_weight = pytest.mark.parametrize("real", [np.float32, np.float64])
each_shape = pytest.mark.parametrize("shape", [(0, 3), (4, 0), (1, 1), (150, 5)])


def garbage_routes(rng, shape, limit):
    return Routes(*(garbage(rng, shape, limit) for _ in range(5)), np.zeros(2, np.int64))


@pytest.mark.parametrize(
    ("num_experts", "alignment", "num_rows", "highest"),
    [
        (0, 1, 5, 9),
        (5, 4, 0, 9),
        (700, 1, MAX_ROWS, 9),
        (700, 7, 3000, 9),
        (5, 2**40, 100, 9),
        (300, 128, MAX_ROWS, 2**24),
        (300, 128, MAX_ROWS, 2**63 - 1),
    ],
)
def test_lays_experts_out(rig, rng, num_experts, alignment, num_rows, highest):
    counts, claimed = rng.integers(0, highest, (2, num_experts))
    claimed[::4] = 0
    start, starts, lengths = 0, [], []
    for count, claim in zip(counts.tolist(), claimed.tolist(), strict=True):
        starts.append(min(start, num_rows))
        lengths.append(min(count, claim, num_rows - starts[-1]))
        start += -(-claim // alignment) * alignment
    segments = rig.device.lay_out(rig.put(counts), rig.put(claimed), alignment, num_rows)
    assert_same(rig.get(segments.starts), np.array(starts, np.int32))
    assert_same(rig.get(segments.lengths), np.array(lengths, np.int32))


@pytest.mark.parametrize("counting", [False, True])
@pytest.mark.parametrize(("num_runs", "size"), [(0, 5), (3, 0), (1, 9), (300, 700), (300, 1500)])
def test_numbers_rows(rig, rng, counting, num_runs, size):
    lengths, gaps = rng.integers(0, 5, num_runs), rng.integers(0, 3, num_runs)
    starts = reference.starts_of(lengths + gaps) + gaps
    first = rng.integers(0, 10**6, num_runs, np.int32) if counting else None
    wanted = np.full(size, -1, np.int32)
    for run, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        for row in range(start, min(start + length, size)):
            wanted[row] = first[run] + row - start if counting else run
    numbers = rig.device.number_rows(rig.segments(starts, lengths), size, rig.put(first))
    assert_same(rig.backend.get(rig.device.give(numbers)), wanted)


def test_numbers_garbage_runs_in_bounds(rig, rng):
    segments = rig.segments(garbage(rng, 30, 99), garbage(rng, 30, 9))
    numbers = rig.get(rig.device.number_rows(segments, 99))
    assert ((numbers >= -1) & (numbers < 30)).all()


@each_weight
@each_shape
@pytest.mark.parametrize("by_turn", [False, True])
def test_places_slots(rig, rng, real, shape, by_turn):
    routes, weights = reference.route(routing(rng, *shape, 11), 11), rng.random(shape, real)
    lengths = np.minimum(routes.tally[:11], 60)
    starts = rng.permutation(11) * 64
    rows, row_weights = np.full(shape, -1, np.int32), np.zeros(11 * 64, real)
    dense = np.full((shape[0], 11), -1, np.int32)
    for (t, k), expert in np.ndenumerate(routes.expert):
        if expert >= 0 and routes.position[t, k] < lengths[expert]:
            row = starts[expert] + routes.position[t, k]
            rows[t, routes.turn[t, k] if by_turn else k] = dense[t, expert] = row
            row_weights[row] = weights[t, k]

    given = rig.routes(routes), rig.segments(starts, lengths)
    assert_same(rig.get(rig.device.place_slots(*given, by_turn=by_turn)), rows)
    outs = [rig.put(untouched(like.shape, like.dtype)) for like in (row_weights, dense)]
    placed = rig.device.place_slots(
        *given, by_turn=by_turn, weights=rig.put(weights), row_weights=outs[0], dense=outs[1]
    )
    for buffer, wanted in zip((placed, *outs), (rows, row_weights, dense), strict=True):
        assert_same(rig.get(buffer), wanted)


@pytest.mark.parametrize("by_turn", [False, True])
def test_places_garbage_in_bounds(rig, rng, by_turn):
    routes = garbage_routes(rng, (200, 4), 6)
    starts = np.array([0, -9, 5, 18, MAX_ROWS, -MAX_ROWS], np.int32)
    row_weights, dense = rig.put(untouched(20, "f4")), rig.put(untouched((200, 6), "i4"))
    rows = rig.device.place_slots(
        rig.routes(routes),
        rig.segments(starts, [MAX_ROWS, 4, -3, 9, 9, 9]),
        by_turn=by_turn,
        weights=rig.put(np.ones((200, 4), "f4")),
        row_weights=row_weights,
        dense=dense,
    )
    possible = np.append(starts[routes.expert % 6] + routes.position, -1)
    possible = possible[(possible >= -1) & (possible <= MAX_ROWS)]
    assert np.isin(rig.get(row_weights), (0, 1)).all()
    assert np.isin(rig.get(rows), possible).all()
    assert np.isin(rig.get(dense), possible).all()


def check_rowmap(rig, dense, ids, row_weights):
    expert, faults = reference.check_ids(ids, dense.shape[1])
    rows, weights, outside = [], np.zeros(ids.shape, row_weights.dtype), []
    for t, keys in enumerate(expert.tolist()):
        found = {key: int(dense[t, key]) for key in keys if key >= 0}
        outside.append(any(not -1 <= row < len(row_weights) for row in found.values()))
        found = {key: row for key, row in found.items() if 0 <= row < len(row_weights)}
        rows.append([found[key] for key in sorted(found)])
        weights[t] = [row_weights[found[key]] if key in found else 0 for key in keys]
    got = rig.device.read_rowmap(*map(rig.put, (dense, ids, row_weights)))
    assert got[0].shape == ids.shape
    assert reference.in_order(rig.get(got[0])) == rows
    assert_same(rig.backend.get(rig.device.give(got[1])), weights)
    assert_same(rig.get(got[2]), np.array([*faults, reference.first_of(outside)]))


@each_weight
@each_shape
def test_reads_a_row_map(rig, rng, real, shape):
    dense = rng.integers(-1, 9, (shape[0], 11), np.int32)
    check_rowmap(rig, dense, routing(rng, *shape, 11), rng.random(9, real))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_reads_a_garbage_row_map(rig, rng, dtype):
    dense, ids = garbage(rng, (150, 7), 9, dtype), garbage(rng, (150, 4), 7, dtype)
    dense[:70], ids[:40] = 0, np.arange(4)
    check_rowmap(rig, dense, ids, rng.random(9, np.float32))


@each_weight
@each_shape
def test_writes_and_reads_tickets(rig, rng, real, shape):
    owner, key = rng.integers(0, 3, 11, np.int32), rng.permutation(11).astype(np.int32)
    routes, weights = (
        reference.route(routing(rng, *shape, 11), 11, owner, 3),
        rng.random(shape, real),
    )
    starts, size = reference.starts_of(routes.tally[11:14]), int(routes.tally[11:14].sum())
    row_starts = np.empty(11, np.int32)
    row_starts[key] = reference.starts_of(routes.tally[:11] + 1)
    words = weights.itemsize // 4

    ticket_map = np.where(routes.rank < 0, -1, starts[routes.rank] + routes.rank_position)
    tokens, turns = np.empty(size, np.int32), np.zeros((size, shape[1], 2 + words), np.int32)
    rows, row_weights = np.full((size, shape[1]), -1, np.int32), np.zeros(weights.size + 11, real)
    turns[:, :, 0] = -1
    for t, j in np.argwhere(ticket_map >= 0):
        ticket = ticket_map[t, j]
        tokens[ticket] = t
        for k, expert in enumerate(routes.expert[t]):
            if expert >= 0 and owner[expert] == routes.rank[t, j]:
                turn, position = routes.turn[t, k], routes.position[t, k]
                turns[ticket, turn] = key[expert], position, *weights[t, k : k + 1].view(np.int32)
                rows[ticket, turn] = row_starts[key[expert]] + position
                row_weights[rows[ticket, turn]] = weights[t, k]
    tickets = np.column_stack([tokens, turns.reshape(size, shape[1] * (2 + words))])

    given = map(rig.put, (weights, owner, key, starts.astype(np.int32)))
    written = rig.device.write_tickets(rig.routes(routes), *given, size)
    assert_same(rig.get(written[0]), tickets)
    assert_same(rig.get(written[1]), ticket_map.astype(np.int32))
    outs = [rig.put(untouched(like.shape, like.dtype)) for like in (tokens, rows, row_weights)]
    rig.device.read_tickets(rig.put(tickets), rig.put(row_starts), *outs)
    for buffer, wanted in zip(outs, (tokens, rows, row_weights), strict=True):
        assert_same(rig.get(buffer), wanted)


def test_keeps_garbage_tickets_in_bounds(rig, rng):
    routes, weights = rig.routes(garbage_routes(rng, (200, 3), 5)), rig.put(np.ones((200, 3), "f4"))
    tables = [rig.put(garbage(rng, 5, limit)) for limit in (5, 5, 30)]
    tickets, ticket_map = map(rig.get, rig.device.write_tickets(routes, weights, *tables, 30))
    assert ((ticket_map >= -1) & (ticket_map < 30)).all()
    assert ((tickets[:, 0] >= -1) & (tickets[:, 0] < 200)).all()

    tickets = garbage(rng, (200, 10), 5)
    outs = [rig.put(untouched(*like)) for like in ((200, "i4"), ((200, 3), "i4"), (30, "f4"))]
    rig.device.read_tickets(rig.put(tickets), tables[2], *outs)
    assert_same(rig.get(outs[0]), tickets[:, 0])
    rows = rig.get(outs[1])
    assert ((rows >= -1) & (rows < 30)).all()
