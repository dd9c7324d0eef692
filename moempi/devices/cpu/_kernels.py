"""The host's kernels, compiled by Numba."""

from moempi.devices._arrays import Arrays
from moempi.devices._dtypes import HostArray
from moempi.devices._kernels import Kernels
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


class CpuKernels(Kernels[HostArray]):
    def __init__(self, arrays: Arrays[HostArray]) -> None:
        self.arrays = arrays

    rank_slots = _slots.rank_slots
    keep_slots = _slots.keep_slots
    list_slots = _slots.list_slots
    grant_capacity = _slots.grant_capacity
    drop_second = _slots.drop_second
    mark_lightest = _slots.mark_lightest
    route = _maps.route
    map_rows = _maps.map_rows
    number_rows = _maps.number_rows
    place_slots = _maps.place_slots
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
