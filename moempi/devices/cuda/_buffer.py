"""A contiguous block of device memory with a shape, whichever library owns it."""

import math
from typing import Any

from moempi.devices._buffer import Shape
from moempi.devices._dtypes import DType


class DeviceArray:
    """A ``Buffer`` on a GPU. ``owner`` keeps its memory, and for a result is the array to give."""

    __slots__ = ("address", "dtype", "owner", "shape")

    def __init__(self, address: int, shape: Shape, dtype: DType, owner: Any) -> None:
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.owner = owner

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, _ = rows.indices(self.shape[0])
        if stop - start == self.shape[0]:
            return self
        rest = self.shape[1:]
        address = self.address + start * math.prod(rest) * self.dtype.itemsize
        return DeviceArray(address, (max(stop - start, 0), *rest), self.dtype, self.owner)

    def reshape(self, shape: Shape) -> "DeviceArray":
        """The same elements in another shape. ``(-1,)`` flattens; no other extent is inferred."""
        size = math.prod(self.shape)
        if shape == (-1,):
            shape = (size,)
        elif math.prod(shape) != size:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        return DeviceArray(self.address, shape, self.dtype, self.owner)
