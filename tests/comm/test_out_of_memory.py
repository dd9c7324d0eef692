"""A library's out-of-memory error on one rank can be caught as such on every rank."""

import pickle
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import moempi
from moempi.devices._out_of_memory import out_of_memory
from tests.backends import missing
from tests.ranks import RANK, SIZE, on, several_ranks

LAST = RANK == SIZE - 1


@pytest.fixture
def cupy_error():
    if find_spec("cupy") is None:
        missing("CuPy is not installed")
    from cupy.cuda.memory import OutOfMemoryError

    return OutOfMemoryError


def gather_without_memory(backend, group, monkeypatch, error):
    def refuse(nbytes):
        raise error

    x = backend.put(np.ones(4))
    with monkeypatch.context() as patch:
        if LAST:
            patch.setattr(backend.runtime, "allocate", refuse)
        with pytest.raises(MemoryError, match=f"^rank {SIZE - 1}: Out of memory alloc") as caught:
            moempi.all_gather(x, group)
    assert backend.get(moempi.all_gather(x, group)).sum() == 4 * SIZE
    return caught.value


@pytest.mark.mpi
@on("emulated/mpi")
def test_cupys_error_is_raised_on_all(backend, group, monkeypatch, cupy_error):
    error = gather_without_memory(backend, group, monkeypatch, cupy_error(32, 1000))
    error.add_note("in step 7")
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(error, cupy_error)
    assert (type(copy), str(copy), copy.__notes__) == (type(error), str(error), ["in step 7"])


@several_ranks
@pytest.mark.mpi
@on("emulated/mpi")
def test_a_rank_without_the_library_gets_a_plain_error(backend, group, monkeypatch, cupy_error):
    if not LAST:
        monkeypatch.delitem(sys.modules, "cupy.cuda.memory")
    error = gather_without_memory(backend, group, monkeypatch, cupy_error(32, 1000))
    assert (type(error) is MemoryError) == (not LAST)


def test_making_the_error_imports_nothing(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert type(out_of_memory("torch", "full")) is MemoryError
    assert "torch" not in sys.modules
