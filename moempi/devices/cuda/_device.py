"""A GPU as a device: hand-written kernels on any ``Runtime``."""

import weakref

from moempi.devices._dtypes import DType
from moempi.devices._interface import Buffer, GateOptions
from moempi.devices.cuda import _layout, _maps, _rows, _slots, _sort
from moempi.devices.cuda._base import CudaBase
from moempi.devices.cuda._runtime import Runtime

_devices: "weakref.WeakSet[CudaDevice]" = weakref.WeakSet()


class CudaDevice(CudaBase):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        _devices.add(self)

    take = _layout.take
    put_back = _layout.put_back
    writable = _layout.writable
    convert = _layout.convert
    rank_slots = _sort.rank_slots
    keep_slots = _slots.keep_slots
    list_slots = _slots.list_slots
    grant_capacity = _slots.grant_capacity
    drop_second = _slots.drop_second
    mark_lightest = _slots.mark_lightest
    route = _sort.route
    lay_out = _maps.lay_out
    number_rows = _maps.number_rows
    place_slots = _maps.place_slots
    read_rowmap = _maps.read_rowmap
    write_tickets = _maps.write_tickets
    read_tickets = _maps.read_tickets
    scatter_rows = _rows.scatter_rows
    gather_rows = _rows.gather_rows
    reduce_rows = _rows.reduce_rows
    reduce_twice = _rows.reduce_twice
    scatter_gradient = _rows.scatter_gradient

    def topk_gate(
        self,
        logits: Buffer,
        bias: Buffer | None,
        options: GateOptions,
        scores: Buffer | None = None,
    ) -> tuple[Buffer, Buffer]:
        from moempi.devices.cuda._gate import topk_gate

        return topk_gate(self, logits, bias, options, scores)

    def quantize_fp8(self, x: Buffer, ue8m0: bool) -> tuple[Buffer, Buffer]:
        from moempi.devices.cuda._fp8 import quantize_fp8

        return quantize_fp8(self, x, ue8m0)

    def dequantize_fp8(self, values: Buffer, scale: Buffer, dtype: DType) -> Buffer:
        from moempi.devices.cuda._fp8 import dequantize_fp8

        return dequantize_fp8(self, values, scale, dtype)


def release_memory() -> None:
    """Free the idle memory of every GPU in use."""
    for device in list(_devices):
        device.release_memory()
