"""The shared-memory barrier: what it returns, and the ordering that its code asks for.

Neither x86 nor qemu on x86 reorders as ARM does, so only the code can show a missing order.
"""

import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from moempi.devices.cpu import _simd
from moempi.devices.cpu._barrier import (
    ABANDONED,
    ARRIVALS,
    DIFFERENT,
    GONE,
    LINE_WORDS,
    WAITING,
    barrier,
)

ON_ARM = platform.machine() in ("aarch64", "arm64")


def make_lines(ranks):
    return np.zeros((ranks, LINE_WORDS), np.int64)


def arrive(lines, place, count=1, digest=7, serial=9, flags=0, spins=0):
    return barrier(lines, place, count, digest, serial, flags, spins)


def code_of(function, *types):
    """Its optimised IR and its assembly, which Numba does not keep for cached code."""
    compiled = numba.njit([types], nogil=True, error_model="numpy")(function)
    return compiled.inspect_llvm(types), compiled.inspect_asm(types)


def test_a_rank_alone_does_not_wait():
    assert arrive(make_lines(1), 0, flags=5) == 5


@pytest.mark.parametrize("spins", [0, 1, 1000])
def test_it_waits_for_the_last_rank_and_then_gives_all_flags(spins):
    lines = make_lines(3)
    assert arrive(lines, 2, flags=4, spins=spins) == WAITING
    assert arrive(lines, 0, flags=1, spins=spins) == WAITING
    assert [arrive(lines, place, flags=1 << place) for place in (1, 0, 2)] == [7, 7, 7]
    assert arrive(lines, 0, count=2, spins=spins) == WAITING


def test_a_rank_writes_only_its_own_line_and_only_once_a_round():
    lines = make_lines(3)
    arrive(lines, 1, flags=1)
    assert lines[1, ARRIVALS] == 1
    assert not lines[[0, 2]].any()
    before = lines.copy()
    assert arrive(lines, 1, digest=0, serial=0, flags=2) == WAITING
    np.testing.assert_array_equal(lines, before)


@pytest.mark.parametrize("odd", range(3))
@pytest.mark.parametrize("change", [{"digest": 8}, {"digest": 7 - 2**63}, {"serial": 10}])
def test_every_rank_learns_of_a_difference_for_that_round_only(odd, change):
    lines = make_lines(3)
    for _ in range(2):
        found = [arrive(lines, it, flags=1, **change if it == odd else {}) for it in range(3)]
    assert found == [DIFFERENT | 1] * 3
    for count in 2, 3:
        for _ in range(2):
            found = [arrive(lines, place, count) for place in range(3)]
        assert found == [0] * 3


def test_a_rank_that_is_a_round_ahead_does_not_disturb_this_one():
    lines = make_lines(2)
    assert arrive(lines, 0, flags=1) == WAITING
    assert arrive(lines, 1, flags=2) == 3
    assert arrive(lines, 1, count=2, digest=1, serial=2, flags=4) == WAITING
    assert arrive(lines, 0, flags=1) == 3
    assert arrive(lines, 0, count=2, digest=1, serial=2) == 4


def test_a_rank_that_has_gone_shows_in_the_round_that_it_came_to_and_ends_no_other():
    lines = make_lines(2)
    arrive(lines, 1, flags=2)
    lines[1, GONE] = 1
    assert arrive(lines, 0) == ABANDONED | 2
    assert arrive(lines, 0, count=2) == WAITING


@pytest.mark.parametrize("ranks", [2, 4])
def test_threads_read_what_the_others_wrote_before_they_arrived(ranks):
    lines, halves = make_lines(ranks), np.zeros((2, ranks, 100), np.int64)
    arrive(make_lines(1), 0)  # Compile it first.
    deadline = time.monotonic() + 120

    def take_part(place):
        for count in range(1, 201):
            half = halves[count % 2]
            half[place] = count * ranks + place
            while (found := arrive(lines, place, count, -count, count, 1 << place, 100)) == WAITING:
                if lines[:, GONE].any():
                    return  # That thread's failure is the one to report.
                assert time.monotonic() < deadline
                time.sleep(0)
            assert found & ~ABANDONED == (1 << ranks) - 1
            assert (count * ranks + np.arange(ranks) == half.T).all()

    def run(place):
        try:
            take_part(place)
        except BaseException:
            lines[place, GONE] = 1
            raise

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(run, range(ranks)))
    assert (lines[:, ARRIVALS] == 200).all()


def test_arrivals_are_released_and_acquired():
    llvm, assembly = code_of(barrier._function, numba.int64[:, ::1], *[numba.int64] * 6)
    assert set(re.findall(r"store atomic i64 .* (\w+), align 8", llvm)) == {"release"}
    assert set(re.findall(r"load atomic i64, .* (\w+), align 8", llvm)) == {"acquire"}
    # The counts are loaded atomically, and not just the word that says that a rank has gone.
    spinning = re.findall(r"(%\S+) = load atomic i64", llvm)
    assert any(re.search(rf"icmp \w+ i64 {re.escape(it)}, %arg\.count\b", llvm) for it in spinning)
    if ON_ARM:
        assert re.search(r"\bstlu?r\s+x", assembly)
        assert re.search(r"\b(ldar|ldapu?r)\s+x", assembly)


def test_streamed_stores_are_fenced():
    """On x86 a release store does not order them."""
    _, assembly = code_of(lambda: _simd.finish_streaming())
    assert re.search(r"\bdmb\s+ish\b" if ON_ARM else r"\bsfence\b", assembly)
