"""Bring a caller's array into the layout and dtype that kernels work on, and back."""

import math

import numpy as np

from moempi.devices._interface import Array, Shape
from moempi.devices._strides import elements_are_distinct
from moempi.devices.cuda._array import DeviceArray
from moempi.devices.cuda._base import CudaBase
from moempi.devices.cuda._launch import (
    THREADS,
    blocks_for,
    declare,
    declare_formats,
    float_words,
    vector_width,
)

MAX_AXES = 64
"""Axes of extent 1 are left out, so no array that fits in memory has more."""

_LAYOUT = np.dtype([("extents", np.int64, MAX_AXES), ("strides", np.int64, MAX_AXES)])
_COPY_STRIDED = declare("arrays.cu", "copy_strided")
_CONVERT = declare_formats("arrays.cu", "convert")


def take(device: CudaBase, array: Array) -> DeviceArray:
    address, shape, strides, dtype = device.runtime.describe(array)
    axes = _merged_axes(shape, strides, dtype.itemsize)
    if len(axes) == 1 and address % dtype.alignment == 0:
        return DeviceArray(address, shape, dtype, array)
    buffer = device.empty(shape, dtype)
    _copy_strided(device, address, axes, buffer, unpack=False)
    return buffer


def put_back(device: CudaBase, buffer: DeviceArray, array: Array) -> None:
    address, shape, strides, dtype = device.runtime.describe(array)
    if address != buffer.address:
        axes = _merged_axes(shape, strides, dtype.itemsize)
        _copy_strided(device, address, axes, buffer, unpack=True)


def writable(device: CudaBase, array: Array) -> bool:
    _, shape, strides, dtype = device.runtime.describe(array)
    return elements_are_distinct(shape, strides, dtype.itemsize)


def convert(device: CudaBase, source: DeviceArray, out: DeviceArray) -> None:
    arguments = (source, source.size, out, float_words(out.dtype))
    device.launch(_CONVERT[source.dtype], blocks_for(source.size), (THREADS,), *arguments)


def _merged_axes(shape: Shape, strides: Shape, itemsize: int) -> list[tuple[int, int]]:
    """The fewest ``(extent, stride)`` that visit the same bytes, innermost first.

    The first is a run of consecutive bytes, and a contiguous array has no other.
    """
    if 0 in shape:
        return [(0, 1)]
    axes = [(itemsize, 1)]
    for extent, stride in zip(shape[::-1], strides[::-1], strict=True):
        inner_extent, inner_stride = axes[-1]
        if stride == inner_extent * inner_stride:
            axes[-1] = (inner_extent * extent, inner_stride)
        elif extent != 1:
            axes.append((extent, stride))
    return axes


def _copy_strided(
    device: CudaBase, address: int, axes: list[tuple[int, int]], packed: DeviceArray, unpack: bool
) -> None:
    (run, _), *outer = axes
    width = vector_width(address, packed.address, run, *(stride for _, stride in outer))
    if run != width or not outer:
        outer.insert(0, (run // width, width))
    extents, strides = zip(*outer, strict=True)
    layout = np.zeros(1, _LAYOUT)
    layout["extents"][0, : len(outer)] = extents
    layout["strides"][0, : len(outer)] = strides
    size = math.prod(extents)
    arguments = (np.uint64(address), packed, size, width, unpack, len(outer), layout)
    device.launch(_COPY_STRIDED, blocks_for(size), (THREADS,), *arguments)
