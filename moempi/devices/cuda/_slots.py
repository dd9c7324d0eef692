"""Launch the kernels that list and prune slots."""

from moempi.devices._dtypes import INT32, INT64, signed
from moempi.devices._interface import Segments
from moempi.devices.cuda._array import DeviceArray
from moempi.devices.cuda._base import CudaBase
from moempi.devices.cuda._launch import THREADS, blocks_for, declare, float_words, id_code

DIGITS = 256
"""Mirrors mark_lightest.cu."""

_KEEP_SLOTS = declare("slots.cu", "keep_slots")
_LIST_SLOTS = declare("slots.cu", "list_slots")
_GRANT_CAPACITY = declare("slots.cu", "grant_capacity")
_DROP_SECOND = declare("slots.cu", "drop_second")
_MARK_LIGHTEST = declare("mark_lightest.cu", "mark_lightest")


def keep_slots(
    device: CudaBase, ids: DeviceArray, position: DeviceArray, quota: DeviceArray
) -> DeviceArray:
    out = device.result(ids.shape, signed(ids.dtype))
    arguments = (ids, id_code(ids.dtype), ids.size, position, quota, quota.size, out)
    device.launch(_KEEP_SLOTS, blocks_for(ids.size), (THREADS,), *arguments)
    return out


def list_slots(
    device: CudaBase, ids: DeviceArray, position: DeviceArray, starts: DeviceArray, size: int
) -> DeviceArray:
    out = device.result((size,), INT64)
    if size:
        device.fill(out, -1)
        arguments = (ids, id_code(ids.dtype), ids.size, position, starts, starts.size, out, size)
        device.launch(_LIST_SLOTS, blocks_for(ids.size), (THREADS,), *arguments)
    return out


def grant_capacity(device: CudaBase, counts: DeviceArray, capacity: DeviceArray) -> DeviceArray:
    out = device.result(counts.shape, INT64)
    if counts.size:
        arguments = (counts, capacity, len(counts), capacity.size, out)
        device.launch(_GRANT_CAPACITY, blocks_for(capacity.size), (THREADS,), *arguments)
    return out


def drop_second(
    device: CudaBase, ids: DeviceArray, values: DeviceArray, prob: DeviceArray
) -> DeviceArray:
    out = device.result(ids.shape, signed(ids.dtype))
    arguments = (ids, id_code(ids.dtype), len(ids), values, prob, float_words(values.dtype), out)
    device.launch(_DROP_SECOND, blocks_for(len(ids)), (THREADS,), *arguments)
    return out


def mark_lightest(
    device: CudaBase, weights: DeviceArray, segments: Segments, capacity: int
) -> DeviceArray:
    num_rows, num_segments = len(weights), len(segments.starts)
    out = device.empty((num_rows,), INT32)
    device.fill(out, 0)
    if capacity < num_rows:
        given = (weights, float_words(weights.dtype), num_rows, *segments, num_segments)
        device.launch(_MARK_LIGHTEST, blocks_for(num_segments, 1), (DIGITS,), *given, capacity, out)
    return out
