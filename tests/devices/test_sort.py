"""``rank_slots`` and ``route``."""

import numpy as np
import pytest

from moempi.devices._kernels import Routes
from moempi.devices._limits import MAX_EXPERTS, MAX_TOPK
from moempi.devices.cuda._launch import Tuning
from moempi.devices.cuda._sort import SHARED_KEYS, SORT_THREADS
from tests.devices import reference
from tests.devices.rig import INTEGERS, assert_same, garbage, routing

MAX_CHUNKS, ONE_BLOCK_SLOTS = Tuning().max_chunks, Tuning().one_block_slots


def check_ranking(rig, keys, num_keys):
    ranking = rig.device.kernels.rank_slots(rig.put(keys), num_keys)
    position, totals, fault = reference.rank_slots(keys, num_keys)
    assert_same(rig.get(ranking.position), position)
    assert_same(rig.backend.get(rig.device.arrays.give(ranking.tally)), np.append(totals, fault))


def check_routes(rig, ids, num_experts, owner=None, num_ranks=0):
    routes, tally = rig.device.kernels.route(rig.put(ids), num_experts, rig.put(owner), num_ranks)
    wanted, wanted_tally = reference.route(ids, num_experts, owner, num_ranks)
    assert_same(tally.wait(), wanted_tally)
    got = Routes._make(map(rig.get, routes))
    for field in ("expert", "position"):
        assert_same(getattr(got, field), getattr(wanted, field))
    assert_same(np.sort(got.turn, axis=1), np.sort(wanted.turn, axis=1))
    by_turn = np.take_along_axis(got.expert, got.turn.argsort(axis=1), axis=1)
    assert reference.in_order(by_turn) == reference.in_order(np.sort(got.expert, axis=1))
    if owner is None:
        assert got.rank is got.rank_position is None
    else:
        assert reference.in_order(got.rank) == reference.in_order(wanted.rank)
        assert_same(got.rank_position, reference.rank_slots(got.rank, num_ranks)[0])


@pytest.mark.usefixtures("grids")
@pytest.mark.parametrize(
    ("size", "num_keys"),
    [
        (0, 3),
        (5, 0),
        (1, 1),
        (33, 8),
        (SORT_THREADS + 1, 1),
        (ONE_BLOCK_SLOTS, 256),
        (ONE_BLOCK_SLOTS + 1, 256),
        (ONE_BLOCK_SLOTS + 1, 0),
        (7000, 3),
        (5000, SORT_THREADS + 1),
        (5000, SHARED_KEYS),
        (5000, SHARED_KEYS + 1),
    ],
)
def test_ranks_keys_stably(rig, rng, size, num_keys):
    check_ranking(rig, rng.integers(-1, num_keys, size), num_keys)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_checks_ids_before_narrowing(rig, rng, dtype):
    check_ranking(rig, garbage(rng, 200, 5, dtype), 5)
    check_routes(rig, garbage(rng, (50, 4), 5, dtype), 5)


def test_highest_uint64_is_no_empty_slot(rig):
    check_ranking(rig, np.array([1, 2**64 - 1, 0], np.uint64), 2)


@pytest.mark.parametrize("faulty", [[0], [2999], [2900, 700, 701]])
def test_finds_the_first_fault_in_any_chunk(rig, rng, faulty):
    ids = routing(rng, 3000, 2, 8, empty=0)
    repeats = ids.copy()
    ids[faulty, 1] = 8
    repeats[faulty, 1] = repeats[faulty, 0]
    check_ranking(rig, ids.ravel(), 8)
    check_routes(rig, ids, 8)
    check_routes(rig, repeats, 8)


def test_one_key_fills_every_chunk(rig):
    check_ranking(rig, np.full(SORT_THREADS * MAX_CHUNKS + 77, 2, np.int8), 4)


@pytest.mark.usefixtures("grids")
@pytest.mark.parametrize(
    ("num_tokens", "topk", "num_experts", "num_ranks"),
    [
        (0, 2, 4, 2),
        (3, 0, 4, 2),
        (1, 1, 1, 1),
        (128, 8, 256, 8),
        (ONE_BLOCK_SLOTS // 6 + 1, 6, 64, 5),
        (2500, 2, 8, 3),
        (700, 7, SHARED_KEYS + 1, 3),
        (700, 7, 100, SHARED_KEYS + 1),
        (9, 300, 400, 70),
    ],
)
def test_routes_by_expert_and_by_rank(rig, rng, num_tokens, topk, num_experts, num_ranks):
    ids = routing(rng, num_tokens, topk, num_experts)
    check_routes(rig, ids, num_experts)
    check_routes(
        rig, ids, num_experts, rng.integers(0, num_ranks, num_experts, np.int32), num_ranks
    )


@pytest.mark.parametrize("num_tokens", [100, 600])
def test_routes_garbage(rig, rng, num_tokens):
    check_routes(rig, garbage(rng, (num_tokens, 5), 12, np.int64), 12, garbage(rng, 12, 4), 4)


def test_takes_the_most_experts(rig, rng):
    ids = routing(rng, 300, 4, MAX_EXPERTS)
    ids[::7, 0] = MAX_EXPERTS - 1
    check_routes(rig, ids, MAX_EXPERTS, np.arange(MAX_EXPERTS, dtype=np.int32) % 7, 7)


def test_takes_the_most_slots_a_token(rig, rng):
    owner = rng.integers(0, 900, 1500, np.int32)
    check_routes(rig, garbage(rng, (3, MAX_TOPK), 1500), 1500, owner, 900)


@pytest.mark.long
def test_sorts_large_inputs(rig, rng):
    check_ranking(rig, rng.integers(-1, MAX_EXPERTS, 2 * MAX_EXPERTS + 5), MAX_EXPERTS)
    check_routes(rig, routing(rng, 65_536, 8, 256), 256, np.arange(256, dtype=np.int32) // 32, 8)
