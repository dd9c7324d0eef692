"""Moving and summing rows."""

import numpy as np
import pytest

from moempi.devices._dtypes import BFLOAT16, FLOAT16
from moempi.devices.cuda._launch import Tuning, tuned
from tests.devices.rig import FLOATS, assert_same, garbage, random_bits, untouched

BUSY_TEAMS = Tuning().busy_teams
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
# Rows of every vector width, from less than a team to several pieces with a ragged end.
each_byte_row = pytest.mark.parametrize(
    ("width", "offset"),
    [(0, 0), (1, 0), (14, 0), (48, 0), (48, 1), (48, 2), (48, 4), (48, 8), (131, 0), (4624, 0)],
)
each_float_row = pytest.mark.parametrize(
    ("width", "offset"), [(0, 0), (1, 0), (7, 0), (40, 0), (40, 1), (40, 2), (40, 4), (1096, 0)]
)


def wide(dtype):
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def scattering(rng, num_tokens, topk):
    """A map with garbage between its distinct rows, and labels that make some others padding."""
    num_rows = num_tokens * topk + 21
    rows = rng.permutation(num_rows)[: num_tokens * topk].reshape(num_tokens, topk).astype(np.int32)
    skipped = rng.random(rows.shape) < 0.3
    skipped[1::5] = True
    rows[skipped] = rng.choice([-1, -1, -2, num_rows, 2**31 - 1, -(2**31)], skipped.sum())
    labels = rng.choice(np.array([-1, -5, 3], np.int32), num_rows)
    labels[rows[~skipped]] = 0
    return rows, labels


def filled_slots(rows, num_rows, index=None, num_sources=0):
    """Each ``(token, row)`` of a map, from left to right."""
    for (i, _), row in np.ndenumerate(rows):
        if 0 <= row < num_rows and (index is None or 0 <= index[i] < num_sources):
            yield (i if index is None else index[i]), row


def check_scatter(rig, sources, rows, num_rows, index=None, labels=None, offset=0):
    wanted = [untouched((num_rows, source.shape[1]), source.dtype) for source in sources]
    outs = [rig.put(out) for out in wanted]
    for source, out in zip(sources, wanted, strict=True):
        if labels is not None:
            out[labels < 0] = 0
        for token, row in filled_slots(rows, num_rows, index, len(source)):
            out[row] = source[token]
    pairs = [(rig.put(x, offset=offset), out) for x, out in zip(sources, outs, strict=True)]
    rig.device.kernels.scatter_rows(pairs, rig.put(rows), rig.put(index), rig.put(labels))
    for buffer, out in zip(outs, wanted, strict=True):
        assert_same(rig.get(buffer), out)


def summed(source, rows, weights=None):
    sums = np.zeros((len(rows), source.shape[1]), wide(source.dtype))
    with np.errstate(all="ignore"):
        for token, row in filled_slots(rows, len(source)):
            term = source[row].astype(sums.dtype)
            sums[token] += term if weights is None else weights[row] * term
        return sums.astype(source.dtype)


def check_reduce(rig, source, rows, weights, offset=0):
    wanted = summed(source, rows, weights)
    out = rig.put(untouched(wanted.shape, wanted.dtype), offset=offset)
    rig.device.kernels.reduce_rows(rig.put(source), rig.put(rows), rig.put(weights), out)
    assert_same(rig.get(out), wanted)


def check_gradient(rig, rng, source, rows, index, labels, num_rows, offset=0):
    dtype, width = source.dtype, source.shape[1]
    y, weights = spread(rng, (num_rows, width), dtype), spread(rng, num_rows, wide(dtype))
    out, dots = untouched(y.shape, dtype), untouched(num_rows, weights.dtype)
    outs = rig.put(out), rig.put(dots)
    if labels is not None:
        out[labels < 0], dots[labels < 0] = 0, 0
    for token, row in filled_slots(rows, num_rows, index, len(source)):
        g, sums = source[token].astype(dots.dtype), np.zeros(32, dots.dtype)
        out[row] = (weights[row] * g).astype(dtype)
        for terms in np.split(g * y[row].astype(dots.dtype), range(32, width, 32)):
            sums[: len(terms)] += terms
        for n in (16, 8, 4, 2, 1):
            sums[:n] += sums[n : 2 * n]
        dots[row] = sums[0]
    given = map(rig.put, (source, rows, index, labels, weights))
    rig.device.kernels.scatter_gradient(*given, rig.put(y, offset=offset), *outs)
    assert_same(rig.get(outs[0]), out)
    assert_same(rig.get(outs[1]), dots)


def spread(rng, shape, dtype):
    """Values of such different sizes that the order of a sum shows in its bits."""
    return (rng.normal(size=shape) * 2.0 ** rng.integers(-12, 5, shape)).astype(dtype)


@pytest.mark.usefixtures("grids")
@each_byte_row
def test_scatters_rows_and_zeroes_padding(rig, rng, width, offset):
    rows, labels = scattering(rng, 23, 5)
    source = random_bits(rng, (23, width), np.uint8)
    check_scatter(rig, [source], rows, len(labels), offset=offset)
    check_scatter(rig, [source], rows, len(labels), garbage(rng, 23, 23), labels, offset)


@pytest.mark.usefixtures("grids")
@pytest.mark.parametrize("widths", [(2304, 18), (7, 600), (0, 3), (8, 0)])
def test_scatters_scales_with_their_tokens(rig, rng, widths):
    rows, labels = scattering(rng, 9, 3)
    sources = [random_bits(rng, (9, widths[0]), BFLOAT16), random_bits(rng, (9, widths[1]), "i4")]
    check_scatter(rig, sources, rows, len(labels), labels=labels)


@pytest.mark.usefixtures("grids")
@each_byte_row
def test_gathers_rows(rig, rng, width, offset):
    source, index = (
        random_bits(rng, (9, width), np.uint8),
        garbage(rng, 300 if width < 99 else 30, 9),
    )
    inside = (index >= 0) & (index < 9)
    wanted = np.zeros((len(index), width), np.uint8)
    wanted[inside] = source[index[inside]]
    out = rig.put(untouched(wanted.shape, np.uint8), offset=offset)
    rig.device.kernels.gather_rows(rig.put(source), rig.put(index), out)
    assert_same(rig.get(out), wanted)


@pytest.mark.usefixtures("grids")
@each_float
@each_float_row
def test_sums_rows_from_left_to_right(rig, rng, dtype, width, offset):
    source, rows = spread(rng, (30, width), dtype), garbage(rng, (11, 9), 30)
    rows[3], rows[4, :5] = -1, -1
    check_reduce(rig, source, rows, None, offset)
    check_reduce(rig, source, rows, spread(rng, 30, wide(dtype)), offset)


@each_float
@pytest.mark.parametrize("span", [slice(0, 0), slice(8, 16), slice(16, 24)], ids=str)
def test_sums_twice_with_a_rounding_between(rig, rng, dtype, span):
    source, weights = spread(rng, (30, 200), dtype), spread(rng, 30, wide(dtype))
    rows, partials = garbage(rng, (span.stop - span.start, 4), 30), spread(rng, (24, 200), dtype)
    index = np.full((12, 3), -1, np.int32)
    for column in range(3):  # Three ranks' shares, whose rows are in the order of their tokens.
        index[np.sort(rng.permutation(12)[:8]), column] = np.arange(8) + 8 * column
    given = [rig.put(array) for array in (source, rows, weights, partials)]
    out = rig.put(untouched((12, 200), dtype))
    rig.device.kernels.reduce_twice(*given, span, rig.put(index), out)
    partials[span] = summed(source, rows, weights)
    assert_same(rig.get(out), summed(partials, index))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_rounds_every_short_float_to_nearest_even(rig, rng, dtype):
    """The factors make ties, overflows and subnormals from all 65,536 values."""
    factors = np.array([1, 0.5, 1.5, 2.0**-9, 1 + 2.0**-8, 1 + 2.0**-11, 0.3], np.float32)
    source = np.tile(np.arange(2**16, dtype=np.uint16).view(dtype), (len(factors), 1))
    check_reduce(rig, source, np.arange(len(factors), dtype=np.int32)[:, None], factors)


@each_float
def test_sums_special_values(rig, rng, dtype):
    tiny = np.array([1], f"u{dtype.itemsize}").view(dtype)[0]
    values = np.array([0.0, -0.0, tiny, -tiny, np.inf, -np.inf, np.nan, 1], dtype)
    rows, weights = garbage(rng, (9, 2), 8), values.astype(wide(dtype))
    check_reduce(rig, rng.choice(values, (8, 64)), rows, None)
    check_reduce(rig, rng.choice(values, (8, 64)), rows, weights)


@pytest.mark.usefixtures("grids")
@each_float
@each_float_row
def test_scatters_gradients(rig, rng, dtype, width, offset):
    source, (rows, labels) = spread(rng, (13, width), dtype), scattering(rng, 13, 3)
    check_gradient(rig, rng, source, rows, None, None, len(labels), offset)
    check_gradient(rig, rng, source, rows, garbage(rng, 13, 13), labels, len(labels), offset)


@pytest.mark.parametrize("slots", [1, 2, 4])
@pytest.mark.parametrize("topk", [1, 4, 7, 35])
def test_gradients_do_not_depend_on_the_slots_that_a_warp_takes(rig, rng, topk, slots):
    source, (rows, labels) = spread(rng, (4, 1032), BFLOAT16), scattering(rng, 4, topk)
    with tuned(busy_teams=1, gradient_slots=slots):
        check_gradient(rig, rng, source, rows, None, labels, len(labels))


@pytest.mark.parametrize(("num_tokens", "topk", "num_rows"), [(0, 2, 5), (3, 0, 5), (3, 2, 0)])
def test_takes_empty_maps(rig, rng, num_tokens, topk, num_rows):
    source, rows = spread(rng, (num_tokens, 8), BFLOAT16), np.zeros((num_tokens, topk), np.int32)
    labels = np.full(num_rows, -1, np.int32)
    check_scatter(rig, [source], rows, num_rows, labels=labels)
    check_reduce(rig, spread(rng, (num_rows, 8), BFLOAT16), rows, None)
    check_gradient(rig, rng, source, rows, None, labels, num_rows)


@pytest.mark.parametrize("num_tokens", [BUSY_TEAMS // 4, BUSY_TEAMS // 2, BUSY_TEAMS])
def test_cuts_rows_less_finely_for_more_tokens(rig, rng, num_tokens):
    rows, labels = scattering(rng, num_tokens, 1)
    check_scatter(rig, [random_bits(rng, (num_tokens, 127), "u1")], rows, len(labels))
    check_reduce(rig, spread(rng, (len(labels), 127), BFLOAT16), rows, None)


@pytest.mark.long
def test_offsets_pass_two_to_the_32(rig):
    device, width, num_rows = rig.device, 2**16, 2**15 + 3
    token = np.arange(width).astype(BFLOAT16)[None]
    rows, labels = rig.put([[num_rows - 2]], np.int32), np.zeros(num_rows, np.int32)
    labels[-1] = -1
    big, small = (
        device.arrays.empty((num_rows, width), BFLOAT16),
        device.arrays.empty((1, width), BFLOAT16),
    )
    device.kernels.scatter_rows([(rig.put(token), big)], rows, labels=rig.put(labels))
    assert_same(rig.get(big[-2:]), np.concatenate([token, np.zeros_like(token)]))
    device.kernels.reduce_rows(big, rows, None, small)
    assert_same(rig.get(small), token)
    device.kernels.gather_rows(big, rig.put([num_rows - 1], np.int32), small)
    assert not rig.get(small).any()
