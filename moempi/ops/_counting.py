"""Count slots by expert, and list them in that order."""

import math

import numpy as np

from moempi.devices._arguments import (
    Counts,
    as_counts,
    as_int,
    check_rows,
    inspect_ids,
)
from moempi.devices._buffer import Array, Buffer
from moempi.devices._device import Device
from moempi.devices._dtypes import HostArray
from moempi.devices._kernels import NO_FAULT
from moempi.devices._limits import MAX_EXPERTS
from moempi.devices._lookup import device_of


def number_count(numbers: Array, upper_range: int) -> Array:
    """Count how often each id occurs.

    Args:
        numbers: Integers of any shape. Those outside ``[0, upper_range)`` are ignored.
        upper_range: The number of experts.

    Returns:
        ``[upper_range]`` int64 counts.
    """
    device = device_of(numbers=numbers)
    upper_range = as_int("upper_range", upper_range, 0, MAX_EXPERTS)
    ranking = device.kernels.rank_slots(flat_ids(device, "numbers", numbers), upper_range)
    return device.arrays.give(ranking.tally[:upper_range])


def assign_pos(x: Array, cum_count: Counts) -> Array:
    """List the slots expert by expert, in flat order within each.

    Args:
        x: Expert ids of any shape, -1 for an empty slot.
        cum_count: ``[E]`` running totals of ``number_count(x, E)``.

    Returns:
        ``[cum_count[-1]]`` int64 indices into the flattened ``x``.
    """
    device = device_of(x=x)
    ends = as_counts("cum_count", cum_count).reshape(-1)
    as_int("the length of cum_count", len(ends), 0, MAX_EXPERTS)
    ids = flat_ids(device, "x", x)
    listed = device.kernels.list_slots(ids, ends)
    if listed is None:
        real_ends = np.cumsum(count_checked(device, "x", x, ids, len(ends)))
        expert = int((ends != real_ends).argmax())
        raise ValueError(
            f"cum_count[{expert}] is {ends[expert]}, but x has {real_ends[expert]} slots for "
            f"experts 0 to {expert}; pass the cumulative sum of number_count(x, {len(ends)})"
        )
    return device.arrays.give(listed)


def flat_ids(device: Device, name: str, array: Array) -> Buffer:
    shape, _ = inspect_ids(device, name, array)
    check_rows(f"slots in {name}", math.prod(shape))
    return device.arrays.take_numbers(array).reshape((-1,))


def count_checked(device: Device, name: str, array: Array, ids: Buffer, experts: int) -> HostArray:
    """Each expert's count for the flat ``ids`` of ``array``, or an error for one out of range."""
    tally = device.arrays.download(device.kernels.rank_slots(ids, experts).tally)
    slot = int(tally[-1])
    if slot != NO_FAULT:
        shape, _ = device.arrays.inspect(array)
        token = slot // shape[-1] if len(shape) > 1 else slot
        expert = device.arrays.download(ids[slot : slot + 1])[0]
        raise ValueError(
            f"{name}: token {token} names expert {expert}, but there are {experts} experts; "
            "pass ids below that, or -1 for an empty slot"
        )
    return tally[:-1]
