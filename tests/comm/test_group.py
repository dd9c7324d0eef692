import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI

import moempi
from moempi.comm._group import state_of
from moempi.comm.control._channel import Channel
from tests.backends import Cpu
from tests.parallel.model import Model
from tests.ranks import RANK, SIZE, WORLD, everywhere, pretend, several_ranks

pytestmark = pytest.mark.mpi

LAST = RANK == SIZE - 1


def ranks_in(group):
    return moempi.all_gather(np.array(RANK), group).tolist()


def test_a_group_a_communicator_or_none():
    with moempi.Group() as group:
        assert (group.rank, group.size) == (RANK, SIZE)
        assert ranks_in(group) == ranks_in(WORLD) == ranks_in(None) == list(range(SIZE))
    assert ranks_in(MPI.COMM_SELF) == [RANK]
    group.close()
    with pytest.raises(RuntimeError, match="it has been closed"):
        ranks_in(group)


def test_what_is_no_communicator():
    with pytest.raises(TypeError, match="group is of type int"):
        ranks_in(3)
    with pytest.raises(ValueError, match="comm is COMM_NULL"):
        moempi.Group(MPI.COMM_NULL)


def test_settings_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("MOEMPI_TRANSPORT", "mpi")
    monkeypatch.setenv("MOEMPI_TIMEOUT", "77.5")
    with moempi.Group() as group, moempi.Group(transport="shm", timeout=99) as other:
        assert (group._state.transports.requested, group._state.channel.timeout) == ("mpi", 77.5)
        assert (other._state.transports.requested, other._state.channel.timeout) == ("shm", 99)
    if LAST:
        monkeypatch.setenv("MOEMPI_TIMEOUT", "soon")
    with pytest.raises(ValueError, match=f"rank {SIZE - 1}: MOEMPI_TIMEOUT is 'soon'"):
        moempi.Group()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"transport": "tcp"}, ValueError, "transport is 'tcp'; pass one of"),
        ({"timeout": 0}, ValueError, "timeout is 0"),
        ({"timeout": float("nan")}, ValueError, "timeout is nan"),
        ({"timeout": "5"}, TypeError, "timeout is of type str"),
    ],
)
def test_a_bad_setting_on_one_rank_raises_on_all(options, error, message):
    with pytest.raises(error, match=f"rank {SIZE - 1}: {message}"):
        moempi.Group(**options if LAST else {})


@several_ranks
def test_ranks_must_ask_for_the_same_transport():
    with pytest.raises(ValueError, match="rank 1: the transport is shm, but mpi"):
        moempi.Group(transport="shm" if RANK == 1 else "mpi")


@everywhere
def test_two_expert_groups_side_by_side(backend, transport, monkeypatch):
    if backend.name == "emulated":
        pretend(monkeypatch)
    half = WORLD.Split(RANK % 2, -RANK)
    with moempi.Group(half, transport=transport) as group:
        model = Model([9] * half.size, width=8 + RANK % 2, experts=5 + RANK % 2, seed=RANK % 2)
        model.join(backend, group).everything()
    half.Free()


@several_ranks
@everywhere
def test_the_pipeline_pattern(backend, transport, monkeypatch):
    """Each rank of a stage sends its piece on, and the next stage puts the pieces together."""
    if backend.name == "emulated":
        pretend(monkeypatch)
    width = SIZE // 2
    stage, place = divmod(RANK, width)
    whole = np.arange(6.0 * width).reshape(6, width)
    comm = WORLD.Split(stage)
    with moempi.Group(transport=transport) as world, moempi.Group(comm, transport=transport) as own:
        if stage == 0:
            moempi.partial_send(backend.put(whole), RANK + width, width, place, world)
        elif stage == 1:
            out = moempi.partial_recv(backend.put(0 * whole), RANK - width, width, place, world)
            assert (backend.get(moempi.partial_allgather(out, own, out=out)) == whole).all()
    comm.Free()


def test_the_users_own_messages_are_not_disturbed():
    comm = WORLD.Dup()
    following, previous = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    wildcard, got = np.zeros(1, int), np.zeros(3, int)
    listening = comm.Irecv(wildcard, MPI.ANY_SOURCE, MPI.ANY_TAG)
    Model([5] * SIZE).join(Cpu(), moempi.Group(comm)).everything()
    assert not listening.Test()
    ranks_in(comm)
    sends = [comm.Isend(np.array([10 * RANK + i]), following, tag=i % 3) for i in range(4)]
    assert ranks_in(comm) == list(range(SIZE))
    listening.Wait()
    for i in range(3):
        comm.Recv(got[i : i + 1], previous, MPI.ANY_TAG)
    MPI.Request.Waitall(sends)
    assert [*wildcard, *got] == [10 * previous + i for i in range(4)]
    comm.Free()


@pytest.mark.parametrize("count", [30, pytest.param(5000, marks=pytest.mark.long)])
def test_groups_and_communicators_exhaust_nothing(count):
    def channels():
        gc.collect()
        return sum(type(thing) is Channel for thing in gc.get_objects())

    kept = WORLD.Dup()
    state, before = state_of(kept), channels()
    for step in range(count):
        with moempi.Group() as group:
            assert ranks_in(group) == ranks_in(kept)
            if step % 10 == 0:  # This makes a node communicator and a window as well.
                Model([3] * SIZE).join(Cpu(), group).dispatch()
        fleeting, made = WORLD.Idup()
        while not made.Test():
            ranks_in(MPI.COMM_SELF)
        ranks_in(fleeting)
        private = state_of(fleeting).channel.comm
        fleeting.Free()
        assert private == group._state.channel.comm == MPI.COMM_NULL
    assert state_of(kept) is state
    assert channels() <= before + 2
    kept.Free()


def test_garbage_collection_on_one_rank_makes_no_collective_call():
    model = Model([5] * SIZE).join(Cpu(), moempi.Group(timeout=30))
    model.dispatch()
    if RANK == 0:
        del model
        gc.collect()
    assert ranks_in(None) == list(range(SIZE))


def test_two_threads_on_two_groups():
    def work(group, seed):
        for step in range(5):
            Model([6] * SIZE, 9 + step, seed=seed).join(Cpu(), group).everything()
        return ranks_in(group)

    with moempi.Group() as first, moempi.Group() as second, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (first, second), (1, 2))) == [list(range(SIZE))] * 2


def test_overlapping_calls_on_one_group_get_an_error():
    inside, refused = threading.Event(), threading.Event()

    class SlowCount:
        def __index__(self):
            inside.set()
            refused.wait(60)
            return 4

    with moempi.Group() as group, ThreadPoolExecutor(1) as pool:
        first = pool.submit(moempi.ExpertParallel, SlowCount(), group)
        inside.wait(60)
        with pytest.raises(RuntimeError, match="overlaps a call that is still running"):
            ranks_in(group)
        refused.set()
        assert first.result().num_experts == 4
