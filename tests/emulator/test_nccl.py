"""The stand-in for NCCL: that it looks like CuPy's module, moves bytes, and is strict."""

import contextlib
import inspect
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI

from tests.backends import missing
from tests.emulator import nccl
from tests.emulator.backend import Emulated
from tests.emulator.core import POISON, DeviceFault


@pytest.fixture(autouse=True)
def _only_when_waited_for(monkeypatch):
    monkeypatch.setattr(nccl, "BACKGROUND", False)


@pytest.fixture
def real():
    try:
        from cupy.cuda import nccl as module
    except ImportError:
        missing("CuPy is not installed")
    if not module.available:
        missing("NCCL is not installed")
    return module


def test_names_and_signatures_are_cupys(real):
    def theirs(function):  # Cython gives a signature only in the docstring
        listed = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1]
        return re.findall(r"(\w+)(?:=\w+)?(?:,|$)", listed)

    functions = ["get_unique_id", "get_version", "groupStart", "groupEnd", "NcclCommunicator"]
    methods = [name for name in vars(nccl.NcclCommunicator) if not name.startswith("_")]
    for ours, cupys, names in [
        (nccl, real, functions),
        (nccl.NcclCommunicator, real.NcclCommunicator, methods),
    ]:
        for name in names:
            parameters = inspect.signature(getattr(ours, name)).parameters
            assert list(parameters) == theirs(getattr(cupys, name))
    constants = {name: value for name, value in vars(nccl).items() if name.startswith("NCCL_")}
    assert constants == {name: getattr(real, name) for name in constants}
    for status in range(len(nccl.STATUSES)):
        ours, cupys = nccl.NcclError(status), real.NcclError(status)
        assert (ours.status, str(ours).split(":")[0]) == (cupys.status, str(cupys).split(":")[0])
    assert nccl.NcclError.__bases__ == real.NcclError.__bases__


def test_behaviour_that_needs_no_gpu_is_cupys(real):
    def outcomes(module):
        dead = module.NcclCommunicator.__new__(module.NcclCommunicator)  # as after abort()
        for function, *arguments in [
            (dead.check_async_error,),
            (dead.abort,),
            (dead.destroy,),
            (dead.size,),
            (dead.send, 0, 1, 1, 0, 0),
            (dead.send, 0, -1, 1, 0, 0),
            (dead.send, 0.5, 1, 1, 0, 0),
            (module.groupEnd,),
            (module.groupStart,),
            (dead.recv, 0, 1, 1, 0, 0),
            (module.groupEnd,),
            (module.NcclCommunicator, 1, bytearray(128), 0),
            (module.NcclCommunicator, 1, b"short", 0),
        ]:
            try:
                yield function(*arguments)
            except Exception as error:
                yield type(error).__name__, getattr(error, "status", None)

    assert list(outcomes(nccl)) == list(outcomes(real))


class Rank:
    def __init__(self, size, unique_id, rank, name=None):
        self.rank = rank
        self.gpu = Emulated(rank, private=True)
        self.gpu.runtime.name = name
        with self.gpu.runtime.activate():
            self.comm = nccl.NcclCommunicator(size, unique_id, rank)

    def send(self, values, peer):
        array = self.gpu.put(np.array(values, np.uint8))
        self.comm.send(array.address, array.size, nccl.NCCL_UINT8, peer, 0)
        return array

    def recv(self, size, peer):
        array = self.gpu.put(np.zeros(size, np.uint8))
        self.comm.recv(array.address, size, nccl.NCCL_UINT8, peer, 0)
        return array


def make_ranks(size, name=None):
    """Ranks in this process, so that a test decides which makes progress when."""
    Emulated()
    unique_id = nccl.get_unique_id()
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: Rank(size, unique_id, rank, name), range(size)))


def poll(*ranks):
    """Which ranks finish their work when they take turns to poll."""
    events = [rank.gpu.runtime.record() for rank in ranks]
    return [[event.done for event in events] for _ in range(200)][-1]


@contextlib.contextmanager
def group():
    nccl.groupStart()
    yield
    nccl.groupEnd()


@pytest.mark.mpi
@pytest.mark.parametrize("parts", [1, 2])
def test_all_to_all_between_processes(parts):
    world = MPI.COMM_WORLD
    comm = world.Split(world.rank % parts)
    me = Rank(comm.size, comm.bcast(nccl.get_unique_id()), comm.rank)

    def message(source, destination):
        size = (source + 2 * destination + 1) % 4 * 300_001
        return np.random.default_rng([source, destination, world.rank % parts]).bytes(size)

    with group():
        peers = range(comm.size)
        _sent = [me.send(bytearray(message(me.rank, peer)), peer) for peer in peers]
        got = [me.recv(len(message(peer, me.rank)), peer) for peer in peers]
    for peer, array in enumerate(got):
        assert me.gpu.get(array).tobytes() == message(peer, me.rank)
    assert me.comm.check_async_error() is None
    me.comm.destroy()
    comm.Free()


def test_transfers_match_in_order_and_follow_the_stream():
    a, b = make_ranks(2)
    first, second = a.send([1, 1], 1), a.send([2, 2], 1)
    a.gpu.runtime.fill(second.address, 9, 2)
    assert poll(a) == [False]
    with group():
        got = b.recv(2, 0), b.recv(2, 0)
    assert b.gpu.peek(got[0]).tolist() == [POISON] * 2
    assert poll(a, b) == [True, True]
    assert [b.gpu.peek(array).tolist() for array in got] == [[1, 1], [2, 2]]
    assert [a.gpu.peek(array).tolist() for array in (first, second)] == [[1, 1], [9, 9]]


def test_sizes_must_agree():
    a, b = make_ranks(2)
    a.send([1, 2, 3], 1)
    b.recv(4, 0)
    assert poll(a) == [False]
    for rank in b, a:
        with pytest.raises(DeviceFault, match="rank 0 sends 3 bytes, but rank 1 receives 4"):
            poll(rank)


@pytest.mark.parametrize("size", [2, 3])
def test_a_ring_deadlocks_unless_it_is_grouped(size):
    def ring(context):
        ranks, arrays = make_ranks(size), []
        for me in ranks:
            with context():
                arrays += me.send([me.rank], (me.rank + 1) % size), me.recv(1, (me.rank - 1) % size)
        assert all(poll(*ranks))
        return [me.gpu.peek(array)[0] for me, array in zip(ranks, arrays[1::2], strict=True)]

    assert ring(group) == [size - 1, *range(size - 1)]
    with pytest.raises(DeviceFault, match=re.escape(f"deadlock: ranks {list(range(size))}")):
        ring(contextlib.nullcontext)


def test_a_chain_of_ungrouped_transfers_is_no_deadlock():
    a, b, c = make_ranks(3)
    for _ in range(3):
        a.send([1], 1), a.recv(1, 2)
        b.recv(1, 0), b.send([2], 2)
        c.recv(1, 1), c.send([3], 0)
    assert poll(c, b, a) == [True] * 3


def test_misuse():
    (me,) = make_ranks(1)
    x, host = me.gpu.put(np.zeros(4, np.uint8)), np.zeros(4)
    for arguments, error, message in [
        ((x.address, 4, nccl.NCCL_UINT8, 0, 0), nccl.NcclError, "INVALID_USAGE"),
        ((x.address, 4, nccl.NCCL_UINT8, 1, 0), nccl.NcclError, "INVALID_ARGUMENT"),
        ((x.address, 4, 99, 0, 0), nccl.NcclError, "INVALID_ARGUMENT"),
        ((x.address, 4, nccl.NCCL_INT32, 0, 0), DeviceFault, "out of bounds"),
        ((x.address, 4, nccl.NCCL_UINT8, 0, 5), DeviceFault, "no stream"),
        ((host.ctypes.data, 4, nccl.NCCL_UINT8, 0, 0), DeviceFault, "host memory"),
    ]:
        with pytest.raises(error, match=message):
            me.comm.send(*arguments)
    with pytest.raises(DeviceFault, match="inside activate"):
        nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
    with pytest.raises(nccl.NcclError, match="duplicate GPU"):
        make_ranks(2, name="one card")


def test_abort_frees_the_stream_and_peers_hear_of_it():
    a, b = make_ranks(2)
    out = a.recv(1, 1)
    assert poll(a) == [False]
    a.comm.abort()
    assert a.gpu.get(out) == 0
    with pytest.raises(nccl.NcclError, match="INVALID_ARGUMENT"):
        a.send([1], 1)
    b.send([1], 0)
    assert poll(b) == [False]
    with pytest.raises(nccl.NcclError, match="REMOTE_ERROR"):
        b.comm.check_async_error()


def test_an_injected_stall_is_silent_and_lasts_until_abort():
    a, b = make_ranks(2)
    with nccl.inject(stall=True):
        a.send([1], 1), b.recv(1, 0)
    assert poll(a, b) == [False, False]
    assert a.comm.check_async_error() is None
    a.comm.abort(), b.comm.abort()
    assert poll(a, b) == [True, True]


def test_an_injected_error_lasts_until_abort():
    a, b = make_ranks(2)
    b.recv(1, 0)
    with nccl.inject(async_error=nccl.SYSTEM_ERROR):
        a.send([1], 1)
        assert poll(a) == [False]
    assert poll(a, b) == [False, False]
    with pytest.raises(nccl.NcclError, match="SYSTEM_ERROR"):
        a.comm.check_async_error()
    with pytest.raises(DeviceFault, match="use abort"):
        a.comm.destroy()
    a.comm.abort()
    assert poll(a) == [True]


def test_injected_faults_in_making_a_communicator():
    with nccl.inject(init_error=nccl.SYSTEM_ERROR), pytest.raises(nccl.NcclError, match="SYSTEM"):
        make_ranks(2)
    with ThreadPoolExecutor(1) as pool:
        with nccl.inject(block_init=True):
            made = pool.submit(make_ranks, 1)
            time.sleep(0.05)
            assert not made.done()
        assert made.result()[0].comm.size() == 1
