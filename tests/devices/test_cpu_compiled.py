"""The CPU kernels under other compiler settings, and their disk cache."""

import platform
import shutil
import sys

import pytest

from tests.jobs import ROOT, describe, run_job

pytestmark = pytest.mark.job

PERMUTE = """
import numpy as np, moempi
from moempi.devices.cpu import _reduce, _scatter
x, ids, weights = np.ones((2, 4), "f4"), np.array([[1], [0]]), np.ones((2, 1), "f4")
rows, rowmap, probs, _ = moempi.moe_permute(x, None, ids, weights, 2)
assert (rows == 1).all() and rowmap.tolist() == [[-1, 1], [0, -1]]
"""
REPORT_CACHE = "print('hits', len(_scatter._scatter[None].stats.cache_hits))"


def run_tests(*arguments, env):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *arguments]
    result = run_job(command, None, env=env, timeout=1500)
    assert result.returncode == 0, describe(result)


@pytest.mark.parametrize(
    "selection", ["cpu and garbage", pytest.param("cpu", marks=pytest.mark.long)]
)
def test_kernels_are_clean_under_bounds_checks(selection):
    folders = ["tests/devices", "tests/ops", "tests/parallel"]
    marks = "not job and not gpu"
    run_tests(*folders, "-m", marks, "-k", selection, env={"NUMBA_BOUNDSCHECK": 1})


def test_bounds_checks_reach_the_vector_intrinsics():
    program = """
import numpy as np
from moempi.devices._lookup import host_device
short, out = np.ones((2, 63), "f4"), np.ones((1, 64), "f4")
host_device().kernels.reduce_rows(short, np.ones((1, 1), "i4"), None, out)
"""
    assert "IndexError" in run_job(program, None, env={"NUMBA_BOUNDSCHECK": 1}).stderr


def test_a_processor_without_vector_or_float16_extensions_gives_the_same_bits():
    selection = "cpu and (16_bit or not_fused)"
    run_tests("tests/ops/test_unpermute.py", "-k", selection, env={"NUMBA_CPU_NAME": "generic"})


def test_row_kernels_are_vectorised_and_stream(tmp_path):
    program = """
moempi.moe_unpermute(rows, rowmap, ids, probs, 2, 2)
for kernel in _scatter._scatter[None], _reduce._reduce[x.dtype]:
    print(*kernel.inspect_asm().values())
    print("NEXT KERNEL")
"""
    result = run_job(PERMUTE + program, None, env={"NUMBA_CACHE_DIR": tmp_path})
    scatter, reduce, _ = result.stdout.split("NEXT KERNEL")
    on_x86 = platform.machine() == "x86_64"
    stream, prefetch, multiply = (
        ("movnt", "prefetch", "mulps") if on_x86 else ("stnp", "prfm", ".4s")
    )
    assert all(word in code for word in (stream, prefetch) for code in (scatter, reduce))
    assert multiply in reduce
    assert not any(fused in reduce for fused in ("vfmadd", "fmla"))


@pytest.mark.parametrize("ranks", [2, pytest.param(8, marks=pytest.mark.long)])
def test_ranks_start_on_an_empty_cache_which_the_next_run_uses(tmp_path, ranks):
    settings = {"NUMBA_CACHE_DIR": tmp_path}
    result = run_job(PERMUTE, ranks, env=settings, timeout=600)
    assert result.returncode == 0, describe(result)
    assert run_job(PERMUTE + REPORT_CACHE, None, env=settings).stdout == "hits 1\n"
    for file in tmp_path.rglob("*_scatter*.nbc"):
        file.write_bytes(b"damaged")
    assert run_job(PERMUTE + REPORT_CACHE, None, env=settings).stdout == "hits 0\n"


@pytest.mark.parametrize("ranks", [1, pytest.param(8, marks=pytest.mark.long)])
def test_ranks_start_with_no_writable_cache(tmp_path, ranks):
    # Root ignores permissions, so a file stands where each cache folder would have to be made.
    package = tmp_path / "moempi"
    shutil.copytree(ROOT / "moempi", package, ignore=shutil.ignore_patterns("__pycache__"))
    blocker = package / "devices/cpu/__pycache__"
    blocker.touch()
    settings = {"PYTHONPATH": tmp_path, "NUMBA_CACHE_DIR": blocker, "XDG_CACHE_HOME": blocker}
    program = PERMUTE + "print(_scatter._scatter[None].stats.cache_path)"
    result = run_job(program, ranks, env=settings, timeout=600)
    assert (result.returncode, result.stdout.count("None")) == (0, ranks), describe(result)


def test_a_forked_child_and_an_exit_handler_can_use_threads():
    program = """
import atexit, os
from moempi.devices.cpu import _threads
_threads.thread_count, _threads.BYTES_PER_THREAD = lambda: 2, 1
def check():
    print(moempi.moe_permute(x, None, ids, weights, 2).tokens.sum(), flush=True)
check()
if os.fork() == 0:
    check()
    os._exit(0)
os.wait()
atexit.register(check)
"""
    assert run_job(PERMUTE + program, None).stdout.split() == ["8.0"] * 3
