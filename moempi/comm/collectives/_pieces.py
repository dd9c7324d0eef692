"""Equal flat pieces of an array, which the ``partial_*`` calls move."""

import math

from moempi.devices._arguments import check_shape, inspect_movable
from moempi.devices._buffer import Array, Buffer, Shape
from moempi.devices._device import Device
from moempi.devices._dtypes import DType


def piece_size(name: str, shape: Shape, parts: int, meaning: str) -> int:
    size = math.prod(shape)
    if size % parts:
        raise ValueError(f"{name} has {size} elements; pass a multiple of {parts}, {meaning}")
    return size // parts


def piece(buffer: Buffer, length: int, index: int) -> Buffer:
    return buffer.reshape((-1,))[index * length : (index + 1) * length]


def check_out(device: Device, out: Array, like: tuple[Shape, DType] | None = None) -> None:
    shape, dtype = inspect_movable(device, "out", out)
    if like is not None:
        check_shape("out", shape, like[0], "the shape of x")
        if dtype != like[1]:
            raise TypeError(f"out has dtype {dtype}; pass the dtype of x, which is {like[1]}")
    if not device.arrays.writable(out):
        raise ValueError("out is read-only or broadcast; pass an array that can be written")
