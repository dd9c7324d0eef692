"""Move test data to and from each kind of device."""

import os

import numpy as np
import pytest


def missing(reason):
    """Skip for want of a tool, unless this is CI, which must have them all."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def whole_allocation(array):
    """The bytes that a view spans, from an aligned address, and the view's offset in them."""
    low, high = np.lib.array_utils.byte_bounds(array)
    lead = low % 16
    memory = np.zeros(lead + high - low, np.uint8)
    offset = lead + array.__array_interface__["data"][0] - low
    if array.size:
        np.ndarray(array.shape, array.dtype, memory, offset, array.strides)[...] = array
    return memory, offset


class Cpu:
    name = "cpu"

    def put(self, array):
        """The array on this device, with the same strides and the same misalignment."""
        return array

    def get(self, array):
        """A result as a NumPy array, once it is shown to be this device's kind of array."""
        assert type(array) is np.ndarray
        return array


class Gpu:
    name = "gpu"

    def __init__(self):
        self.cupy = pytest.importorskip("cupy", reason="no GPU: CuPy is not installed")
        try:
            count = self.cupy.cuda.runtime.getDeviceCount()
        except self.cupy.cuda.runtime.CUDARuntimeError:
            count = 0
        if not count:
            pytest.skip("no GPU")

    def put(self, array):
        memory, offset = whole_allocation(array)
        pointer = self.cupy.asarray(memory).data + offset
        return self.cupy.ndarray(array.shape, array.dtype, pointer, array.strides)

    def get(self, array):
        assert isinstance(array, self.cupy.ndarray)
        return array.get()
