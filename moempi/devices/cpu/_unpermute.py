"""Unpermuting in one pass: each thread looks up the rows of the tokens that it is about to sum."""

from collections.abc import Callable

import numpy as np

from moempi.devices._dtypes import INT32, INT64, HostArray
from moempi.devices._interface import NO_FAULT, Buffer, Device
from moempi.devices.cpu._maps import look_up_rows
from moempi.devices.cpu._reduce import sum_tokens
from moempi.devices.cpu._threads import split

FEW_SLOTS = 1 << 13
"""Fewer are looked up on one thread in less time than threads lose in waiting for the GIL."""


def unpermute(
    device: Device,
    source: HostArray,
    dense: HostArray,
    ids: HostArray,
    row_weights: HostArray,
    weights: HostArray | None,
    out: HostArray,
    check: Callable[[HostArray], None],
) -> Buffer:
    if ids.size < FEW_SLOTS:
        return Device.unpermute(device, source, dense, ids, row_weights, weights, out, check)
    rows = device.empty(ids.shape, INT32)
    slot_weights = device.result(ids.shape, row_weights.dtype)
    kernel, nbytes, arguments = sum_tokens(source, rows, weights, out)
    found: list[tuple[int, int]] = []

    def work(start: int, stop: int) -> None:
        span = slice(start, stop)
        faults = look_up_rows(dense[span], ids[span], row_weights, rows[span], slot_weights[span])
        for kind, token in enumerate(faults.tolist()):
            if token != NO_FAULT:
                found.append((start + token, kind))
        kernel(start, stop, *arguments)

    split(work, len(out), nbytes)
    faults = np.full(3, NO_FAULT, INT64)
    for token, kind in sorted(found, reverse=True):
        faults[kind] = token
    check(faults)
    return slot_weights
