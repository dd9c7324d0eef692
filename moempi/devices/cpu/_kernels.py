"""The host's kernels, compiled by Numba."""

from moempi.devices._arrays import Arrays
from moempi.devices._dtypes import HostArray
from moempi.devices._kernels import Kernels
from moempi.devices.cpu import (
    _fixed,
    _fp8,
    _gate,
    _maps,
    _metadata,
    _reduce,
    _scatter,
    _slots,
    _unpermute,
)


class CpuKernels(Kernels[HostArray]):
    def __init__(self, arrays: Arrays[HostArray]) -> None:
        self.arrays = arrays

    rank_slots = _slots.rank_slots
    keep_slots = _slots.keep_slots
    pick_copies = _slots.pick_copies
    prune_slots = _slots.prune_slots
    list_slots = _slots.list_slots
    grant_capacity = _slots.grant_capacity
    drop_second = _slots.drop_second
    mark_lightest = _slots.mark_lightest
    route = _maps.route
    map_rows = _maps.map_rows
    number_rows = _maps.number_rows
    place_slots = _maps.place_slots
    pack_metadata = _metadata.pack_metadata
    relay_metadata = _metadata.relay_metadata
    read_metadata = _metadata.read_metadata
    scatter_rows = _scatter.scatter_rows
    gather_rows = _scatter.gather_rows
    publish_rows = _scatter.publish_rows
    reduce_rows = _reduce.reduce_rows
    reduce_twice = _reduce.reduce_twice
    unpermute = _unpermute.unpermute
    scatter_gradient = _reduce.scatter_gradient
    fixed = _fixed.fixed
    topk_gate = _gate.topk_gate
    quantize_fp8 = _fp8.quantize_fp8
    dequantize_fp8 = _fp8.dequantize_fp8
