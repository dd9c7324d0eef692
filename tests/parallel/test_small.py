"""The short cut for small batches: when it is taken, and that nothing else tells it apart."""

import time

import numpy as np
import pytest

import moempi
from moempi.comm import _link, _mailbox, _shm
from moempi.parallel._small import SmallPlan
from tests import samples
from tests.parallel.model import Model
from tests.ranks import RANK, SIZE, node_ranks, on, several_ranks
from tests.reference import assert_same

pytestmark = [pytest.mark.mpi, on("cpu/shm")]


def is_small(model):
    return isinstance(model.batch.handle._plan, SmallPlan)


@pytest.fixture
def one_node():
    return len(node_ranks()) == SIZE


def test_a_round_trip_on_one_node_sends_no_message(backend, group, one_node):
    model = Model([3] * SIZE).join(backend, group)
    model.dispatch()
    rounds, real = [], _link.Link.swap_headers
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_link.Link, "swap_headers", lambda *it: rounds.append(it) or real(*it))
        model.dispatch()
        model.combine()
    assert len(rounds) == (0 if one_node else 4)


@pytest.mark.parametrize("extra", [0, 1])
@pytest.mark.parametrize("limit", ["bytes", "slots"])
def test_one_rank_with_a_token_too_many_takes_all_off_it(backend, group, one_node, limit, extra):
    if limit == "bytes":
        most, shape = 4, {"topk": 1, "width": _mailbox.ROW_BYTES // 8}
    else:
        most, shape = (_mailbox.NOTE_WORDS - 1) // (3 * 64), {"topk": 64, "experts": 70, "width": 2}
    model = Model([most] * (SIZE - 1) + [most + extra], **shape).join(backend, group)
    model.everything()
    assert is_small(model) == (one_node and not extra)


def test_sums_too_wide_for_the_mailbox(backend, group, one_node):
    model = Model([9] * SIZE, alignment=2, placement=[e * 7 % SIZE for e in range(10)])
    model.join(backend, group).dispatch()
    assert is_small(model) == one_node
    model.combine(width=_mailbox.ROW_BYTES // 8, dtype=np.dtype("f4"))
    model.combine()


def test_scales_of_another_alignment_follow_their_tokens(backend, group, one_node):
    model = Model([5] * SIZE, width=131, dtype=np.dtype("u1"), alignment=4).join(backend, group)
    model.dispatch(scale=samples.values(model.rng, (5 * SIZE, 2), "f8"))
    assert is_small(model) == one_node


def test_records_arrive_with_their_padding(backend, group):
    ep, padded = moempi.ExpertParallel(SIZE, group), np.dtype("u1,i4", align=True)
    ids, weights = np.array([(RANK + 1) % SIZE]), np.ones(1)
    for first in range(4):
        x = np.arange(first, first + 16, dtype="u1")
        assert_same(ep.dispatch(x.view(padded), ids, weights).x.view("u1"), x[None])


def test_equal_dtypes_agree_however_they_were_made(backend, group):
    x = np.zeros(2, np.dtype("i4,i4", align=RANK == 0))
    batch = moempi.ExpertParallel(1, group).dispatch(x, np.zeros(1, int), np.ones(1), scale=x)
    assert len(batch.x) == SIZE * (RANK == 0)


def test_load_is_counted_once_on_either_path(backend, group):
    small = Model([2] * SIZE).join(backend, group)
    large = Model([2] * (SIZE - 1) + [500]).use(backend, small.ep, RANK)
    for model in small, large, small:
        model.dispatch()
    ids = np.concatenate([small.ids, large.ids, small.ids])
    assert_same(small.ep.load(), np.bincount(ids[ids >= 0], minlength=10))


@several_ranks
def test_a_fast_rank_overwrites_nothing_that_a_slow_one_has_yet_to_read(backend, group):
    ep = moempi.ExpertParallel(10, group)
    models = [Model([4] * SIZE, seed=seed).use(backend, ep, RANK) for seed in range(3)]
    real = _mailbox.Mailbox.meet

    def dawdle(mailbox, common):
        met = real(mailbox, common)
        time.sleep(0.02 * (RANK == 0))
        return met

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_mailbox.Mailbox, "meet", dawdle)
        for model in models:
            model.dispatch()
        for model in models:
            model.combine()


@several_ranks
@pytest.mark.parametrize("lack", ["free_bytes", "_populate"])
def test_without_shared_memory_it_is_not_taken(backend, transport, monkeypatch, lack):
    if RANK == 0:
        monkeypatch.setattr(_shm, lack, lambda *_: 0)
    with moempi.Group(transport=transport) as group:
        model = Model([3] * SIZE).join(backend, group)
        model.everything()
        assert not is_small(model)
