"""Maps of every length under teams of every width, and the sum of sums in one kernel."""

import numpy as np
import pytest

from moempi.devices._dtypes import BFLOAT16, INT32
from tests.devices.rig import Rig, assert_same, garbage, untouched
from tests.devices.test_rows import (
    check_reduce,
    check_scatter,
    each_float,
    each_float_row,
    scattering,
    spread,
    summed,
    wide,
)
from tests.emulator.backend import Emulated

SPAN = slice(20, 29)


def two_sums(rng, dtype, width, topk=6, parts=5):
    """The arrays of ``reduce_twice`` for 12 tokens, 9 of which name a row of SPAN."""
    source, weights = spread(rng, (30, width), dtype), spread(rng, 30, wide(dtype))
    index = garbage(rng, (12, parts), 40)
    index[(index >= SPAN.start) & (index < SPAN.stop)] = -1
    index[rng.permutation(12)[:9], rng.integers(0, parts, 9)] = np.arange(40)[SPAN]
    return source, garbage(rng, (9, topk), 30), weights, spread(rng, (40, width), dtype), index


def check_twice(rig, source, rows, weights, partials, index, offset=0):
    out = rig.put(untouched((len(index), source.shape[1]), source.dtype))
    given = *map(rig.put, (source, rows, weights)), rig.put(partials, offset=offset)
    rig.device.kernels.reduce_twice(*given, SPAN, rig.put(index), out)
    partials = partials.copy()
    partials[SPAN] = summed(source, rows, weights)
    assert_same(rig.get(out), summed(partials, index))


@pytest.mark.usefixtures("grids")
@each_float
@each_float_row
def test_sums_twice_at_any_width(rig, rng, dtype, width, offset):
    source, rows, weights, partials, index = two_sums(rng, dtype, width)
    check_twice(rig, source, rows, weights, partials, index, offset)
    check_twice(rig, source, rows, None, partials, index, offset)


@pytest.mark.parametrize("width", [8, 16, 128, 264])
@pytest.mark.parametrize("topk", [1, 32, 33, 70])
def test_maps_may_be_longer_than_a_team(rig, rng, topk, width):
    rows, labels = scattering(rng, 7, topk)
    check_scatter(rig, [spread(rng, (7, width), BFLOAT16)], rows, len(labels), labels=labels)
    check_reduce(rig, spread(rng, (len(labels), width), BFLOAT16), rows, None)
    check_twice(rig, *two_sums(rng, BFLOAT16, width, topk, parts=topk))


def test_a_gpu_sums_twice_in_one_launch_and_leaves_the_span_alone(rng):
    rig = Rig(Emulated())
    source, rows, weights, partials, index = two_sums(rng, BFLOAT16, 64)
    index[0] = np.arange(SPAN.start, SPAN.start + 5)  # More of the span than a token may name.
    partials[SPAN] = np.nan
    given = [rig.put(array) for array in (source, rows, weights, partials)]
    index, out = rig.put(index, INT32), rig.device.arrays.empty((12, 64), BFLOAT16)
    counters = rig.backend.runtime.counters
    counters.reset()
    rig.device.kernels.reduce_twice(*given, SPAN, index, out)
    assert (counters.launches, counters.allocations, counters.waits) == (1, 0, 0)
    assert np.isfinite(rig.get(out)).all()
    assert_same(rig.get(given[3]), partials)
