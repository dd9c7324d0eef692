"""Drive a device directly, with NumPy arrays on the test's side."""

import numpy as np

from moempi.devices._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from moempi.devices._kernels import Routes, Segments
from moempi.devices._lookup import device_of

FLOATS = [FLOAT16, BFLOAT16, FLOAT32, FLOAT64]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
UNTOUCHED = 0xA5


class Rig:
    def __init__(self, backend):
        self.backend = backend
        self.device = device_of(x=backend.put(np.zeros(1)))

    def put(self, values, dtype=None, offset=0):
        """A buffer of its own that starts ``offset`` elements past a 16-byte boundary."""
        if values is None:
            return None
        values = np.asarray(values, dtype)
        memory = np.zeros(values.nbytes + 16 + offset * values.itemsize, np.uint8)
        start = -memory.ctypes.data % 16 + offset * values.itemsize
        copy = np.ndarray(values.shape, values.dtype, memory, start)
        copy[...] = values
        return self.device.arrays.take(self.backend.put(copy))

    def get(self, buffer):
        return None if buffer is None else self.device.arrays.download(buffer).copy()

    def segments(self, starts, lengths):
        return Segments(self.put(starts, np.int32), self.put(lengths, np.int32))

    def routes(self, routes):
        return Routes._make(map(self.put, routes))


def untouched(shape, dtype):
    """What an output holds before a kernel runs."""
    values = np.empty(shape, dtype)
    values.reshape(-1).view(np.uint8)[:] = UNTOUCHED
    return values


def assert_same(got, wanted):
    """Equal dtype, shape and bits, except that a NaN matches any NaN."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    got, wanted = got.flatten(), wanted.flatten()
    if got.dtype in FLOATS:
        with np.errstate(invalid="ignore"):
            both = np.isnan(got) & np.isnan(wanted)
        got[both] = wanted[both] = 0
    unit = f"i{got.itemsize}" if got.itemsize in (1, 2, 4, 8) else np.uint8
    np.testing.assert_array_equal(got.view(unit), wanted.view(unit))


def random_bits(rng, shape, dtype):
    dtype = np.dtype(dtype)
    data = rng.integers(0, 256, int(np.prod(shape)) * dtype.itemsize, np.uint8)
    return data.view(dtype).reshape(shape)


def garbage(rng, shape, limit, dtype=np.int32):
    """Integers in and just around ``range(limit)``, a quarter of them extreme."""
    info = np.iinfo(dtype)
    wild = [info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, 2**32, 2**32 + 1]
    wild = np.array([value for value in wild if value <= info.max], dtype)
    near = rng.integers(max(-2, info.min), min(limit + 2, info.max), shape, dtype)
    return np.where(rng.random(shape) < 0.25, rng.choice(wild, shape), near)


def routing(rng, num_tokens, topk, num_experts, empty=0.2):
    """Valid int32 ids that favour low experts, with empty slots in any column."""
    ids = np.cumsum(rng.integers(1, max(num_experts // max(topk, 1), 1) + 1, (num_tokens, topk)), 1)
    ids = rng.permuted(ids - 1, axis=1)
    return np.where(rng.random(ids.shape) < empty, -1, ids).astype(np.int32)
