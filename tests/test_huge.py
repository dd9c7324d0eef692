"""Over 2**31 elements, and over 2 GiB in a message, for real. Quick tests lower the thresholds."""

import numpy as np
import pytest

import moempi
from tests.jobs import describe, run_job

pytestmark = pytest.mark.long

WIDTH = 1 << 20
ROWS = 2049


@pytest.fixture(autouse=True)
def _free_memory():
    yield
    moempi.release_memory()


def test_permute_rows_and_padding_past_the_32_bit_offsets(backend):
    x = np.random.default_rng(0).integers(1, 256, (3, WIDTH), "u1")
    ids = np.array([[0], [1], [1]])
    arrays = backend.put(x), None, backend.put(ids), backend.put(np.ones((3, 1), "f4"))
    # The second expert's rows start past 2**31, and its padding ends past 2**32.
    for _ in range(2 if backend.name == "cpu" else 1):
        tokens = backend.get(moempi.moe_permute(*arrays, 2, None, ROWS).tokens)
        assert tokens.shape == (2 * ROWS, WIDTH)
        assert (tokens[[0, ROWS, ROWS + 1]] == x).all()
        assert np.count_nonzero(tokens) == x.size
        tokens[1::512] = tokens[-1] = 1  # Fresh pages are zero anyway; recycled ones are not.
        del tokens


def test_unpermute_reads_past_the_32_bit_offsets(backend):
    rows = np.zeros((ROWS + 1, WIDTH), "f2")
    rows[[0, -2, -1]] = np.random.default_rng(0).integers(1, 99, (3, WIDTH))
    rowmap, ids = np.array([[0, ROWS], [ROWS - 1, -1]]), np.array([[1, 0], [0, -1]])
    arrays = map(backend.put, (rows, rowmap, ids, np.ones(ROWS + 1, "f4")))
    tokens = backend.get(moempi.moe_unpermute(*arrays, 2, 2).tokens)
    assert (tokens == [rows[0] + rows[-1], rows[-2]]).all()


def test_unpermute_writes_past_the_32_bit_offsets(backend):
    rows = np.random.default_rng(0).integers(1, 99, (1, WIDTH)).astype("f2")
    ids = np.full((ROWS, 1), -1)
    ids[-1] = 0
    arrays = map(backend.put, (rows, ids, ids, np.ones(1, "f4")))
    tokens = backend.get(moempi.moe_unpermute(*arrays, ROWS, 1).tokens)
    assert (tokens[-1] == rows[0]).all()
    assert np.count_nonzero(tokens.view("u2")) == WIDTH


EXCHANGE = """
import sys
import numpy as np, pytest, moempi
from tests.backends import Cpu
from tests.emulator.backend import Emulated
from tests.ranks import pretend

pretend(pytest.MonkeyPatch())
backend = Cpu() if sys.argv[1] == "cpu" else Emulated()
group = moempi.Group(transport=sys.argv[2])
ROWS, WIDTH = 2049, 1 << 18
pattern = np.arange(WIDTH, dtype="f4")

def check(result, count):
    result = backend.get(result)
    assert result.shape == (count, WIDTH)
    assert all((row == pattern + index).all() for index, row in enumerate(result))

# 2049 rows of 1 MiB go from rank 0 to rank 1, and back.
sent, received = (ROWS, 0) if group.rank == 0 else (0, ROWS)
x = backend.put(pattern + np.arange(sent, dtype="f4")[:, None])
there = moempi.global_scatter(x, [0, sent], [received, 0], group)
check(there, received)
check(moempi.global_gather(there, [0, sent], [received, 0], group), sent)
del there
check(moempi.all_gather(x, group), ROWS)
moempi.release_memory()
ep = moempi.ExpertParallel(2, group)
batch = ep.dispatch(x, backend.put(np.ones((sent, 1), int)), backend.put(np.ones((sent, 1), "f4")))
del x
check(batch.x, received)
check(ep.combine(batch.x, batch.handle), sent)
print("whole")
"""


@pytest.mark.job
@pytest.mark.parametrize(
    "route", ["cpu/mpi", "cpu/shm", "emulated/mpi", "emulated/cuda-mpi"], ids=str
)
def test_more_than_2_gib_to_one_peer(route):
    result = run_job(EXCHANGE, 2, *route.split("/"), timeout=900)
    assert (result.returncode, result.stdout.count("whole")) == (0, 2), describe(result)
