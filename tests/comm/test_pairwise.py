import time

import numpy as np
import pytest

import moempi
from tests import samples
from tests.ranks import RANK, SIZE, everywhere, on, pretend, several_ranks
from tests.reference import assert_same

pytestmark = pytest.mark.mpi

NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def array(rank):
    return samples.values(np.random.default_rng(rank), (4, 6))


def with_piece(base, source, part):
    wanted = base.copy()
    wanted.reshape(3, -1)[part] = source.reshape(3, -1)[part]
    return wanted


def still_works(backend, group):
    assert backend.get(moempi.all_gather(backend.put(np.array(RANK)), group)).sum() == sum(
        range(SIZE)
    )


@several_ranks
@everywhere
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_a_chain_moves_one_piece_and_leaves_the_rest(backend, group, layout):
    x, out = (backend.put(samples.laid_out(array(r), layout)) for r in (RANK, 99))
    if RANK > 0:
        assert moempi.partial_recv(out, RANK - 1, 3, 1, group) is out
        assert_same(backend.get(out), with_piece(array(99), array(RANK - 1), 1))
    if RANK < SIZE - 1:
        moempi.partial_send(x, RANK + 1, 3, 1, group)
    assert_same(backend.get(x), array(RANK))


@everywhere
@pytest.mark.parametrize("first_call", [True, False], ids=["unsettled", "settled"])
def test_a_ring_in_place(backend, transport, first_call, monkeypatch):
    if backend.name == "emulated":
        pretend(monkeypatch)
    with moempi.Group(transport=transport) as group:
        if not first_call:
            still_works(backend, group)
        x = backend.put(array(RANK))
        for step in (1, 2):
            assert moempi.partial_sendrecv(x, NEXT, x, PREVIOUS, 3, 2, group) is x
            assert_same(backend.get(x), with_piece(array(RANK), array((RANK - step) % SIZE), 2))
        still_works(backend, group)


@several_ranks
@on("cpu/shm")
def test_a_sender_may_be_a_whole_call_ahead(backend, group, monkeypatch):
    """A small message leaves at once, so its sender's next offer can come with the first."""
    channel = group._state.channel
    tell = channel.tell
    if RANK == 0:
        for value in 1, 2:
            moempi.partial_send(np.full(2, value), 1, 1, 0, group)
    elif RANK == 1:
        monkeypatch.setattr(channel, "tell", lambda *it: tell(*it) or time.sleep(0.3))
        for value in 1, 2:
            assert (moempi.partial_recv(np.zeros(2, int), 0, 1, 0, group) == value).all()
    still_works(backend, group)


@several_ranks
@everywhere
@pytest.mark.parametrize("send_first", [True, False])
@pytest.mark.parametrize("lag", [0, 6])
def test_sendrecv_pairs_with_separate_calls_in_either_order(
    backend, group, send_first, lag, monkeypatch
):
    """NCCL holds no host, so a rank that lags finds the offers of both of its peer's calls."""
    x, out, channel = backend.put(array(RANK)), backend.put(array(99)), group._state.channel

    def tell_and_lag(*message, tell=channel.tell):
        tell(*message)
        for _ in range(lag):
            time.sleep(0.05)
            channel.check_round()

    still_works(backend, group)
    if RANK == 0:
        monkeypatch.setattr(channel, "tell", tell_and_lag)
        moempi.partial_sendrecv(x, 1, out, 1, 3, 0, group)
    elif RANK == 1:
        calls = [(moempi.partial_send, x), (moempi.partial_recv, out)]
        for call, argument in calls if send_first else calls[::-1]:
            call(argument, 0, 3, 0, group)
    if RANK < 2:
        assert_same(backend.get(out), with_piece(array(99), array(1 - RANK), 0))


@several_ranks
@on("cpu/shm", "emulated/nccl")
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"out": np.zeros(6, "i4")},
            ValueError,
            "rank 1: the dtype is int32, but float32 on rank 0",
        ),
        ({"out": np.zeros(9, "f4")}, ValueError, "rank 1: the piece size is 3, but 2"),
        ({"out": np.zeros(7, "f4")}, ValueError, "rank 1: out has 7 elements"),
        ({"out": np.broadcast_to(np.float32(0), 6)}, ValueError, "rank 1: out is read-only"),
        ({"out": "é" * 5000}, TypeError, "rank 1: out is of type str"),
        ({"part": 2}, ValueError, "rank 1: the part is 2, but 1"),
        ({"part": 3}, ValueError, "rank 1: part is 3"),
    ],
)
def test_an_error_raises_on_both_and_changes_nothing(backend, group, change, error, message):
    if RANK == 0:
        with pytest.raises(error, match=message):
            moempi.partial_send(backend.put(np.ones(6, "f4")), 1, 3, 1, group)
    elif RANK == 1:
        out = change.get("out", np.zeros(6, "f4"))
        out = out if isinstance(out, str) else backend.put(out)
        with pytest.raises(error, match=message):
            moempi.partial_recv(out, 0, 3, change.get("part", 1), group)
        assert isinstance(out, str) or not backend.get(out).any()
    still_works(backend, group)


@several_ranks
@on("cpu/shm")
def test_an_error_ends_sendrecv_although_the_peers_second_call_never_comes(backend, group):
    x = np.ones(2, "f4")
    for _ in range(2):
        if RANK == 0:
            with pytest.raises(ValueError, match="the dtype is"):
                moempi.partial_sendrecv(x, 1, x.copy(), 1, 1, 0, group)
        elif RANK == 1:
            with pytest.raises(ValueError, match="the dtype is"):
                moempi.partial_recv(np.ones(2), 0, 1, 0, group)
        still_works(backend, group)
    assert not group._state.channel.offers


@several_ranks
@on("cpu/shm")
def test_one_half_of_sendrecv_does_not_wait_for_the_other(backend, group):
    x, out = np.full(100_000, RANK), np.full(100_000, -1)
    if RANK == 0 and SIZE > 2:
        assert (moempi.partial_sendrecv(x, 1, out, 2, 1, 0, group) == 2).all()
    elif RANK == 1 and SIZE > 2:
        assert (moempi.partial_sendrecv(x, 2, out, 0, 1, 0, group) == 0).all()
        moempi.partial_send(x, 2, 1, 0, group)
    elif RANK == 2:
        for _ in range(2):
            assert (moempi.partial_recv(out, 1, 1, 0, group) == 1).all()
        moempi.partial_send(x, 0, 1, 0, group)
    still_works(backend, group)


@several_ranks
@on("cpu/shm")
@pytest.mark.parametrize("call", [moempi.partial_send, moempi.partial_recv])
def test_two_ranks_in_the_same_role_raise(backend, group, call):
    if RANK < 2:
        with pytest.raises(ValueError, match="rank 0 and rank 1 both wait to"):
            call(np.ones(2), 1 - RANK, 1, 0, group)
    still_works(backend, group)


@several_ranks
@on("cpu/shm")
@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("small_batch", [False, True])
def test_a_pair_call_against_a_collective_raises_on_all(backend, group, both_ways, small_batch):
    ep, tokens = moempi.ExpertParallel(2, group), (np.ones(1), np.ones(1, int), np.ones(1))
    ep.dispatch(*tokens)

    def call():
        if RANK != 1 and small_batch:
            ep.dispatch(*tokens)
        elif RANK != 1:
            moempi.all_gather(np.ones(2), group)
        elif both_ways:
            moempi.partial_sendrecv(np.ones(2), NEXT, np.ones(2), PREVIOUS, 1, 0, group)
        else:
            moempi.partial_send(np.ones(2), 0, 1, 0, group)

    with pytest.raises(ValueError, match=r"rank 1: the operation is partial_send.* a collective"):
        call()
    still_works(backend, group)


@on("cpu/shm")
def test_errors_that_have_no_peer_to_tell(backend, group):
    x = np.ones(2)
    with pytest.raises(TypeError, match=r"pass a moempi\.Group"):
        moempi.partial_send(x, 0, 1, 0, None)
    with pytest.raises(ValueError, match=f"peer is {SIZE}"):
        moempi.partial_send(x, SIZE, 1, 0, group)
    with pytest.raises(ValueError, match="this rank itself"):
        moempi.partial_recv(x, RANK, 1, 0, group)
    with pytest.raises(ValueError, match="x and out differ"):
        moempi.partial_sendrecv(x, RANK, np.ones(4), RANK, 1, 0, group)
    still_works(backend, group)
