"""The shipped kernels are clean under AddressSanitizer and UBSan, which do catch planted bugs."""

import re
import sys

import pytest

from tests.backends import missing
from tests.emulator.backend import Emulated
from tests.emulator.build import sanitizer_environment
from tests.jobs import describe, run_job

pytestmark = pytest.mark.job

PLANTED = """
import sys
import numpy as np
from tests.emulator.backend import Emulated

gpu = Emulated()
x = gpu.put(np.zeros(5, np.uint8))
source = '''__global__ void kernel(unsigned char* x, int one) {
    __shared__ unsigned char cells[5];
    unsigned char* volatile shared = cells;
    __syncthreads();
    if (threadIdx.x == 0) x[0] = %s;
}'''
gpu.runtime.kernel(source % sys.argv[1], "kernel")((1,), (64,), [np.uint64(x.address), np.int32(1)])
gpu.runtime.synchronize()
"""


@pytest.fixture
def sanitizers():
    Emulated()
    return sanitizer_environment() or missing("g++ has no sanitizer libraries")


@pytest.mark.parametrize(
    ("expression", "report"),
    [
        ("x[5]", "AddressSanitizer: use-after-poison.*READ of size 1"),
        ("x[-1]", "AddressSanitizer: use-after-poison.*READ of size 1"),
        ("shared[5]", "AddressSanitizer: global-buffer-overflow"),
        ("(one + 0x7fffffff) / 3", "runtime error: signed integer overflow"),
    ],
)
def test_a_planted_bug_is_caught(sanitizers, expression, report):
    result = run_job(PLANTED, None, expression, env=sanitizers)
    assert result.returncode != 0
    assert re.search(report, result.stderr, re.DOTALL), describe(result)


def test_the_last_byte_is_no_bug(sanitizers):
    result = run_job(PLANTED, None, "x[4] + shared[4]", env=sanitizers)
    assert (result.returncode, result.stderr) == (0, ""), describe(result)


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(["tests/devices", "-k", "emulated and garbage"], id="garbage"),
        pytest.param(
            ["tests/devices", "tests/ops", "-k", "emulated", "--long"],
            id="all",
            marks=pytest.mark.long,
        ),
    ],
)
def test_the_shipped_kernels_are_clean(sanitizers, selection):
    # A sanitizer ends the process, so pytest must not be holding its report.
    pytest_options = ["-q", "--capture=sys", "-p", "no:cacheprovider", "-m", "not job"]
    command = [sys.executable, "-m", "pytest", *pytest_options, *selection]
    result = run_job(command, None, env=sanitizers, timeout=3600)
    assert result.returncode == 0, describe(result)
    assert " passed" in result.stdout, describe(result)
