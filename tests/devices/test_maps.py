"""Segments, row maps and token metadata."""

import numpy as np
import pytest

from moempi.devices._kernels import Routes, RowLayout, metadata_width
from moempi.devices._limits import MAX_ROWS
from tests.devices import reference
from tests.devices.rig import INTEGERS, assert_same, garbage, routing, untouched

pytestmark = pytest.mark.usefixtures("grids")
each_weight = pytest.mark.parametrize("real", [np.float32, np.float64])
each_shape = pytest.mark.parametrize("shape", [(0, 3), (4, 0), (1, 1), (150, 5)])


def garbage_routes(rng, shape, limit):
    return Routes(*(garbage(rng, shape, limit) for _ in range(5)))


def check_row_maps(rig, ids, weights, num_experts, layout):
    routes, tally = reference.route(ids, num_experts)
    counts = tally[:-2].tolist()
    claims = counts if layout.claimed is None else layout.claimed.tolist()
    owned = [-(-min(claim, MAX_ROWS) // layout.alignment) * layout.alignment for claim in claims]
    starts = reference.starts_of(owned)
    rows, dense = np.full(ids.shape, -1, np.int32), np.full((len(ids), num_experts), -1, np.int32)
    row_weights, labels = (
        np.zeros(layout.num_rows, weights.dtype),
        np.full(layout.num_rows, -1, "i4"),
    )
    for (t, k), expert in np.ndenumerate(routes.expert):
        row = starts[expert] + routes.position[t, k]
        if expert >= 0 and routes.position[t, k] < claims[expert] and row < layout.num_rows:
            rows[t, k] = dense[t, expert] = row
            row_weights[row], labels[row] = weights[t, k], expert

    given = rig.put(ids), rig.put(weights), num_experts, layout
    maps = rig.device.kernels.map_rows(*given, labels=True, tally=True)
    assert_same(maps.tally.wait(), np.append(tally, sum(owned)))
    for buffer, wanted in zip(maps, (rows, dense, row_weights, labels), strict=False):
        assert_same(rig.get(buffer), wanted)
    bare = rig.device.kernels.map_rows(*given, labels=False, tally=False)
    assert bare.labels is bare.tally is None
    assert_same(rig.get(bare.weights)[labels >= 0], row_weights[labels >= 0])


@pytest.mark.parametrize(
    ("shape", "num_experts", "alignment", "num_rows", "highest_claim"),
    [
        ((0, 3), 5, 1, 5, None),
        ((4, 0), 5, 4, 0, None),
        ((150, 5), 700, 1, 750, None),
        ((500, 5), 700, 7, 3000, None),
        ((500, 5), 11, 128, 4000, 300),
        ((9, 300), 5000, 2, 5000, 3),
        ((30, 2), 5, MAX_ROWS, 100, None),
        ((30, 2), 300, 128, 100, 2**63 - 1),
    ],
)
@each_weight
def test_maps_slots_to_rows(rig, rng, real, shape, num_experts, alignment, num_rows, highest_claim):
    claimed = highest_claim and rng.integers(0, highest_claim, num_experts)
    layout = RowLayout(alignment, num_rows, claimed)
    check_row_maps(
        rig, routing(rng, *shape, num_experts), rng.random(shape, real), num_experts, layout
    )


def test_maps_garbage_ids(rig, rng):
    ids = garbage(rng, (600, 5), 12, np.int64)
    check_row_maps(rig, ids, rng.random(ids.shape), 12, RowLayout(4, 3000, None))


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
    numbers = rig.device.kernels.number_rows(rig.segments(starts, lengths), size, rig.put(first))
    assert_same(rig.backend.get(rig.device.arrays.give(numbers)), wanted)


def test_numbers_garbage_runs_in_bounds(rig, rng):
    segments = rig.segments(garbage(rng, 30, 99), garbage(rng, 30, 9))
    numbers = rig.get(rig.device.kernels.number_rows(segments, 99))
    assert ((numbers >= -1) & (numbers < 30)).all()


@each_weight
@each_shape
@pytest.mark.parametrize("by_turn", [False, True])
def test_places_slots(rig, rng, real, shape, by_turn):
    (routes, tally), weights = (
        reference.route(routing(rng, *shape, 11), 11),
        rng.random(shape, real),
    )
    lengths = np.minimum(tally[:11], 60)
    starts = rng.permutation(11) * 64
    rows, row_weights = np.full(shape, -1, np.int32), np.zeros(11 * 64, real)
    for (t, k), expert in np.ndenumerate(routes.expert):
        if expert >= 0 and routes.position[t, k] < lengths[expert]:
            row = starts[expert] + routes.position[t, k]
            rows[t, routes.turn[t, k] if by_turn else k] = row
            row_weights[row] = weights[t, k]

    given = rig.routes(routes), rig.segments(starts, lengths)
    assert_same(rig.get(rig.device.kernels.place_slots(*given, by_turn=by_turn)), rows)
    out = rig.put(untouched(row_weights.shape, real))
    placed = rig.device.kernels.place_slots(
        *given, by_turn=by_turn, weights=rig.put(weights), row_weights=out
    )
    assert_same(rig.get(placed), rows)
    assert_same(rig.get(out), row_weights)


@pytest.mark.parametrize("by_turn", [False, True])
def test_places_garbage_in_bounds(rig, rng, by_turn):
    routes = garbage_routes(rng, (200, 4), 6)
    starts = np.array([0, -9, 5, 18, MAX_ROWS, -MAX_ROWS], np.int32)
    row_weights = rig.put(untouched(20, "f4"))
    rows = rig.device.kernels.place_slots(
        rig.routes(routes),
        rig.segments(starts, [MAX_ROWS, 4, -3, 9, 9, 9]),
        by_turn=by_turn,
        weights=rig.put(np.ones((200, 4), "f4")),
        row_weights=row_weights,
    )
    possible = np.append(starts[routes.expert % 6] + routes.position, -1)
    possible = possible[(possible >= -1) & (possible <= MAX_ROWS)]
    assert np.isin(rig.get(row_weights), (0, 1)).all()
    assert np.isin(rig.get(rows), possible).all()


def check_rowmap(rig, dense, ids, row_weights):
    expert, faults = reference.check_ids(ids, dense.shape[1])
    rows, weights, outside = [], np.zeros(ids.shape, row_weights.dtype), []
    for t, keys in enumerate(expert.tolist()):
        found = {key: int(dense[t, key]) for key in keys if key >= 0}
        outside.append(any(not -1 <= row < len(row_weights) for row in found.values()))
        found = {key: row for key, row in found.items() if 0 <= row < len(row_weights)}
        rows.append([found[key] for key in sorted(found)])
        weights[t] = [row_weights[found[key]] if key in found else 0 for key in keys]
    # Of such different sizes that the order of a sum shows in its bits.
    source = np.random.default_rng(1).normal(size=(len(row_weights), 8)).astype(np.float32) ** 7
    sums = [sum((source[row] for row in found), np.zeros(8, np.float32)) for found in rows]
    out = rig.put(untouched((len(ids), 8), np.float32))
    given = map(rig.put, (source, dense, ids, row_weights))
    got, words = rig.device.kernels.unpermute(*given, None, out, True)
    parts = words.wait().reshape(-1, 3).T.tolist()
    lowest = [min(set(kind) - {-1}, default=-1) for kind in parts]
    assert lowest == [*faults, reference.first_of(outside)]
    assert_same(rig.backend.get(rig.device.arrays.give(got)), weights)
    assert_same(rig.get(out), np.array(sums, np.float32).reshape(-1, 8))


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
def test_packs_and_reads_metadata(rig, rng, real, shape):
    """As rank 2 of 3 sends it, and rank 1 reads all of it."""
    owner, weights = rng.integers(0, 3, 11, np.int32), rng.random(shape, real)
    routes, tally = reference.route(routing(rng, *shape, 11), 11, owner, 3)
    starts, size = reference.starts_of(tally[11:14]).astype(np.int32), int(tally[11:14].sum())
    index = np.where(routes.rank < 0, -1, starts[routes.rank] + routes.rank_position)
    mine = np.flatnonzero(owner == 1)
    local = np.where(owner == 1, np.cumsum(owner == 1) - 1, -1).astype(np.int32)
    first_rows = np.tile(reference.starts_of(tally[mine] + 1).astype(np.int32), (3, 1))
    num_rows, words = int(tally[mine].sum()) + len(mine), weights.itemsize // 4

    tokens, turns = np.empty(size, np.int32), np.zeros((size, shape[1], 2 + words), np.int32)
    rows, row_weights = np.full((size, shape[1]), -1, np.int32), np.zeros(num_rows, real)
    labels = np.full(num_rows, -1, np.int32)
    for t, j in np.argwhere(index >= 0):
        tokens[index[t, j]] = t
        for k, expert in enumerate(routes.expert[t]):
            at, position = (index[t, j], routes.turn[t, k]), routes.position[t, k]
            turns[at] = expert, position, *weights[t, k : k + 1].view(np.int32)
            if expert in mine:
                rows[at] = row = first_rows[2, local[expert]] + position
                row_weights[row], labels[row] = weights[t, k], local[expert]
    wanted = np.column_stack([tokens, 0 * tokens + 2, turns.reshape(size, shape[1] * (2 + words))])
    assert wanted.shape[1] == metadata_width(shape[1], weights.dtype)

    kernels, ids = rig.device.kernels, routes.expert.astype(np.int16)
    outs = [
        rig.put(untouched(like.shape, like.dtype)) for like in (wanted, index.astype("i4"), ids)
    ]
    kernels.pack_metadata(rig.routes(routes), rig.put(weights), 2, rig.put(starts), *outs)
    for buffer, values in zip(outs, (wanted, index.astype("i4"), ids), strict=True):
        assert_same(rig.get(buffer), values)
    results = tokens, rows, row_weights, row_weights, labels
    outs = [rig.put(untouched(like.shape, like.dtype)) for like in results]
    padding = rig.segments(first_rows[2], tally[mine]), outs[4]
    given = map(rig.put, (wanted, local, first_rows))
    kernels.read_metadata(*given, *outs[:2], tuple(outs[2:4]), padding)
    for buffer, values in zip(outs, results, strict=True):
        assert_same(rig.get(buffer), values)


def test_relays_metadata(rig):
    """Source 1 has places 4 to 6 for the node's first rank and 6 to 7 for its second."""
    metadata = np.array([[8, 1, 70], [9, 1, 71], [3, 0, 72]], np.int32)
    places = np.array([[-1, 4, 6], [2, 5, 7], [0, -1, -1]], np.int32)
    table = np.array([[0, 0, 1, 9, 0], [4, 6, 7, 2, 1]], np.int32)
    outs = rig.put(untouched((4, 3), "i4")), rig.put(untouched((3, 3), "i4"))
    rig.device.kernels.relay_metadata(*map(rig.put, (metadata, places, table)), *outs)
    assert rig.get(outs[0]).tolist() == [[2, 0, 72], [0, 1, 70], [0, 1, 70], [1, 1, 71]]
    assert rig.get(outs[1]).tolist() == [[-1, 2, 1], [-1, 3, -1], [0, -1, -1]]


def test_keeps_garbage_metadata_in_bounds(rig, rng):
    def blank(*forms):
        return [rig.put(untouched(*form)) for form in forms]

    def in_range(buffer, limit):
        return ((rig.get(buffer) >= -1) & (rig.get(buffer) < limit)).all()

    kernels, weights = rig.device.kernels, rig.put(np.ones((200, 3), "f4"))
    routes, metadata = rig.routes(garbage_routes(rng, (200, 3), 5)), garbage(rng, (200, 11), 5)
    out, index = blank(((30, 11), "i4"), ((200, 3), "i4"))
    kernels.pack_metadata(routes, weights, 0, rig.put(garbage(rng, 5, 30)), out, index)
    assert in_range(index, 30)
    given = metadata, garbage(rng, (200, 3), 9), garbage(rng, (4, 7), 9)
    kernels.relay_metadata(*map(rig.put, given), out, index)
    assert in_range(index, 30)
    tokens, rows, *both = blank((200, "i4"), ((200, 3), "i4"), (30, "f4"), (30, "f4"))
    given = metadata, garbage(rng, 5, 3), garbage(rng, (4, 3), 30)
    kernels.read_metadata(*map(rig.put, given), tokens, rows, tuple(both), None)
    assert_same(rig.get(tokens), metadata[:, 0])
    assert in_range(rows, 30)
