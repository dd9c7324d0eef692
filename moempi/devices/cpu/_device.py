"""The host as a device: NumPy arrays and Numba kernels."""

import numpy as np

from moempi.devices._dtypes import FLOAT8, DType, HostArray
from moempi.devices._interface import Array, Device, Shape
from moempi.devices._strides import elements_are_distinct
from moempi.devices.cpu import (
    _fp8,
    _gate,
    _maps,
    _notes,
    _reduce,
    _scatter,
    _slots,
    _tickets,
    _unpermute,
)
from moempi.devices.cpu._pool import POOL, SMALLEST


class CpuDevice(Device):
    on_host = True
    place = "the host"
    float8 = FLOAT8

    def as_numpy(self, array: Array) -> HostArray:
        """A plain ``ndarray`` over a caller's array, which may be a tensor beside NumPy arrays."""
        if type(array) is np.ndarray:
            return array
        if isinstance(array, np.ndarray | np.generic):
            return np.asarray(array)
        from moempi.devices._torch import tensor_as_numpy

        return tensor_as_numpy(array)

    def inspect(self, array: Array) -> tuple[Shape, DType]:
        if type(array) is not np.ndarray:
            array = self.as_numpy(array)
        return array.shape, array.dtype

    def take(self, array: Array) -> HostArray:
        view = self.as_numpy(array)
        flags = view.flags
        if flags.c_contiguous and flags.aligned:
            return view
        buffer = POOL.empty(view.shape, view.dtype)
        buffer[...] = view
        return buffer

    def put_back(self, buffer: HostArray, array: Array) -> None:
        view = self.as_numpy(array)
        if not np.may_share_memory(buffer, view):
            view[...] = buffer

    def writable(self, array: Array) -> bool:
        view = self.as_numpy(array)
        if isinstance(array, np.generic) or not view.flags.writeable:
            return False
        return elements_are_distinct(view.shape, view.strides, view.itemsize)

    def overlap(self, first: HostArray, second: HostArray) -> bool:
        return np.may_share_memory(first, second)

    def empty(self, shape: Shape, dtype: DType) -> HostArray:
        return POOL.empty(shape, dtype)

    def result(self, shape: Shape, dtype: DType) -> HostArray:
        return POOL.empty(shape, dtype)

    def give(self, buffer: HostArray) -> Array:
        return buffer

    def upload(self, values: HostArray) -> HostArray:
        return values

    def download(self, buffer: HostArray) -> HostArray:
        return buffer

    def duplicate(self, source: HostArray) -> HostArray:
        return source.copy() if source.nbytes < SMALLEST else super().duplicate(source)

    def convert(self, source: HostArray, out: HostArray) -> None:
        with np.errstate(all="ignore"):
            out[...] = source

    copy = _scatter.copy
    rank_slots = _slots.rank_slots
    keep_slots = _slots.keep_slots
    list_slots = _slots.list_slots
    grant_capacity = _slots.grant_capacity
    drop_second = _slots.drop_second
    mark_lightest = _slots.mark_lightest
    route = _maps.route
    lay_out = _maps.lay_out
    number_rows = _maps.number_rows
    place_slots = _maps.place_slots
    read_rowmap = _maps.read_rowmap
    write_tickets = _tickets.write_tickets
    read_tickets = _tickets.read_tickets
    write_note = _notes.write_note
    count_notes = _notes.count_notes
    read_notes = _notes.read_notes
    scatter_rows = _scatter.scatter_rows
    gather_rows = _scatter.gather_rows
    publish_rows = _scatter.publish_rows
    reduce_rows = _reduce.reduce_rows
    reduce_twice = _reduce.reduce_twice
    unpermute = _unpermute.unpermute
    scatter_gradient = _reduce.scatter_gradient
    topk_gate = _gate.topk_gate
    quantize_fp8 = _fp8.quantize_fp8
    dequantize_fp8 = _fp8.dequantize_fp8
