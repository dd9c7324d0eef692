import os

import pytest

from tests.emulator import backend
from tests.jobs import describe, run_job

PROGRAM = """
import numpy as np
from tests.emulator.backend import Emulated

gpu = Emulated()
x = gpu.put(np.arange(64, dtype=np.int32))
source = '''__global__ void reverse(int* x) {
    int value = __shfl_xor_sync(~0u, x[threadIdx.x], 31);
    __syncthreads();
    x[threadIdx.x ^ 32] = value;
}'''
gpu.runtime.kernel(source, "reverse")((1,), (64,), [np.uint64(x.address)])
assert gpu.get(x).tolist() == list(range(63, -1, -1))
"""


@pytest.mark.job
@pytest.mark.usefixtures("gpu")
def test_ranks_that_start_together_share_one_build(tmp_path):
    def libraries_after_a_job(ranks):
        result = run_job(PROGRAM, ranks, env={"MOEMPI_EMULATOR_CACHE": tmp_path})
        assert result.returncode == 0, describe(result)
        return {path.name: path.stat().st_ino for path in tmp_path.glob("*.so")}

    built = libraries_after_a_job(4)
    assert sorted(name.partition("-")[0] for name in built) == ["core", "kernel"]
    assert libraries_after_a_job(None) == built


@pytest.mark.job
@pytest.mark.usefixtures("gpu")
def test_the_portable_fibers_work_too():
    setup = "from tests.emulator import build; build.CORE_FLAGS += ' -DEMU_UCONTEXT'"
    result = run_job(setup + PROGRAM, None)
    assert result.returncode == 0, describe(result)


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_compiler_skips_for_users_and_fails_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setenv("CI", ci)
    with pytest.raises(outcome.Exception, match=r"needs g\+\+"):
        backend.Emulated()
