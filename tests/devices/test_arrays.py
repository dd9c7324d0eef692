"""Taking, giving, copying and converting arrays."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from moempi.devices._dtypes import BFLOAT16, FLOAT32, FLOAT64, INT32, UINT8
from tests.devices.rig import FLOATS, assert_same, random_bits, untouched

VIEWS = {
    "whole": lambda x: x,
    "columns": lambda x: x[:, :, :16],
    "odd_columns": lambda x: x[:, 1:, 3:8],
    "stepped": lambda x: x[::2, :, ::3],
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "reversed_rows": lambda x: x[::-1],
    "transposed": lambda x: x.transpose(2, 0, 1),
    "new_axes": lambda x: x[None, :, None, 2],
    "scalar": lambda x: x[1, 2, 3, ...],
    "empty": lambda x: x[:, :0, ::2],
    "many_axes": lambda x: x.reshape(-1)[:1024].reshape((2,) * 10).T,
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
each_size = pytest.mark.parametrize("dtype", [UINT8, BFLOAT16, INT32, np.dtype("c16")], ids=str)


@pytest.mark.usefixtures("grids")
@each_size
@each_view
def test_takes_and_puts_back_any_view(rig, rng, dtype, view):
    values, new = (view(random_bits(rng, (6, 7, 32), dtype)) for _ in range(2))
    array = rig.backend.put(values)
    assert rig.device.arrays.inspect(array) == (values.shape, dtype)
    assert rig.device.arrays.writable(array)
    buffer = rig.device.arrays.take(array)
    assert_same(rig.get(buffer), values)
    rig.device.arrays.copy(rig.put(new), buffer)
    rig.device.arrays.put_back(buffer, array)
    assert_same(rig.backend.get(array), new)


def test_takes_a_contiguous_array_in_place(rig):
    array = rig.backend.put(as_strided(np.arange(12.0), (3, 1, 4), (32, 800, 8)))
    first, second = rig.device.arrays.take(array), rig.device.arrays.take(array)
    assert rig.device.arrays.overlap(first, second)
    assert rig.device.arrays.overlap(first[1:], second[:2])
    assert not rig.device.arrays.overlap(first[1:], second[:1])
    assert not rig.device.arrays.overlap(first[1:1], second)


def test_takes_misaligned_numbers_where_kernels_can_read_them(rig, rng):
    values = np.zeros(81, np.uint8)[1:].view(np.float64)
    values[:] = rng.random(10)
    out = rig.put(untouched(10, FLOAT32))
    rig.device.arrays.convert(rig.device.arrays.take(rig.backend.put(values)), out)
    assert_same(rig.get(out), values.astype(FLOAT32))


def test_reads_a_broadcast_array_but_will_not_write_it(rig):
    values = as_strided(np.arange(5, dtype=np.int16), (3, 5, 2), (0, 2, 0))
    array = rig.backend.put(values)
    assert_same(rig.get(rig.device.arrays.take(array)), values)
    assert not rig.device.arrays.writable(array)


def test_will_not_write_overlapping_windows(rig):
    assert not rig.device.arrays.writable(
        rig.backend.put(as_strided(np.arange(6.0), (4, 3), (8, 8)))
    )


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3)])
def test_uploads_and_downloads(rig, rng, shape):
    values = random_bits(rng, shape, BFLOAT16)
    assert_same(rig.get(rig.device.arrays.upload(values)), values)


def test_gives_a_result_its_reshape_or_a_leading_slice(rig, rng):
    values, buffer = random_bits(rng, (6, 4), BFLOAT16), rig.device.arrays.result((6, 4), BFLOAT16)
    rig.device.arrays.copy(rig.put(values), buffer)
    for cut in (lambda x: x, lambda x: x.reshape((2, 12)), lambda x: x[:2], lambda x: x[:0]):
        assert_same(rig.backend.get(rig.device.arrays.give(cut(buffer))), cut(values))


@pytest.mark.parametrize("shape", [(2**50,), (2**40, 2**40)])
def test_has_no_memory_for_an_absurd_shape(rig, shape):
    for allocate in (rig.device.arrays.empty, rig.device.arrays.result):
        with pytest.raises(MemoryError):
            allocate(shape, UINT8)


@pytest.mark.usefixtures("grids")
@pytest.mark.parametrize("target", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_converts_to_nearest_even(rig, rng, dtype, target):
    values = random_bits(rng, (3000,), dtype)
    with np.errstate(all="ignore"):
        values[:5] = [1 + 2.0**-24, 1 + 3 * 2.0**-24, 3 * 2.0**-150, 2.0**-24, -0.0]
        wanted = values.astype(target)
    out = rig.put(untouched(3000, target))
    rig.device.arrays.convert(rig.put(values), out)
    assert_same(rig.get(out), wanted)
