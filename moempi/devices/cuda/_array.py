"""A contiguous block of device memory with a shape, whichever library owns it."""

import math
from typing import Any

from moempi.devices._dtypes import DType
from moempi.devices._interface import Shape


class DeviceArray:
    """The part of ``numpy.ndarray`` that needs no access to the elements."""

    __slots__ = ("address", "dtype", "owner", "shape")

    def __init__(self, address: int, shape: Shape, dtype: DType, owner: Any) -> None:
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.owner = owner

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, _ = rows.indices(self.shape[0])
        rest = self.shape[1:]
        address = self.address + start * math.prod(rest) * self.dtype.itemsize
        return DeviceArray(address, (max(stop - start, 0), *rest), self.dtype, self.owner)

    def reshape(self, shape: Shape | int) -> "DeviceArray":
        """The same elements in another shape. A lone -1 flattens; no other extent is inferred."""
        if isinstance(shape, int):
            shape = (self.size if shape == -1 else shape,)
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        return DeviceArray(self.address, shape, self.dtype, self.owner)

    def view(self, dtype: DType) -> "DeviceArray":
        """The same bytes as another dtype, which changes the last extent."""
        last, spare = divmod(self.shape[-1] * self.dtype.itemsize, dtype.itemsize)
        if spare:
            raise ValueError(f"cannot view {self.shape} {self.dtype} as {dtype}")
        return DeviceArray(self.address, (*self.shape[:-1], last), dtype, self.owner)
