"""The array type that users of the emulated GPU hold."""

import math

import ml_dtypes
import numpy as np


def check_dtype(dtype):
    """Refuse what a CuPy array cannot hold."""
    dtype = np.dtype(dtype)
    numeric = dtype.char in "?bhilqBHILQefdFD" and dtype.isbuiltin != 2
    if not dtype.isnative or not (numeric or dtype == ml_dtypes.bfloat16):
        raise ValueError(f"Unsupported dtype {dtype}")
    return dtype


def contiguous_strides(shape, itemsize):
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class EmulatedArray:
    """Describes device memory and gives no way to read it: that is ``Emulated.get``'s job."""

    __slots__ = ("__weakref__", "address", "dtype", "owner", "runtime", "shape", "strides")

    def __init__(self, runtime, owner, address, shape, dtype, strides=None):
        self.runtime = runtime
        self.owner = owner
        self.address = address
        self.shape = tuple(shape)
        self.dtype = check_dtype(dtype)
        self.strides = strides or contiguous_strides(self.shape, self.dtype.itemsize)

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def nbytes(self):
        return self.size * self.dtype.itemsize

    def __len__(self):
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __getitem__(self, key):
        """A view, by slices of the leading axes."""
        key = key if isinstance(key, tuple) else (key,)
        if len(key) > self.ndim or not all(isinstance(part, slice) for part in key):
            raise TypeError("an emulated array can be sliced, but its elements cannot be read")
        address, shape, strides = self.address, list(self.shape), list(self.strides)
        for axis, part in enumerate(key):
            kept = range(shape[axis])[part]
            address += kept.start * strides[axis] if kept and self.size else 0
            shape[axis], strides[axis] = len(kept), strides[axis] * kept.step
        return EmulatedArray(self.runtime, self.owner, address, shape, self.dtype, tuple(strides))

    def __array__(self, dtype=None, copy=None):
        # Without this NumPy would quietly wrap the array as an object. CuPy refuses likewise.
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __repr__(self):
        return f"EmulatedArray(shape={self.shape}, dtype={self.dtype}, gpu={self.runtime.index})"
