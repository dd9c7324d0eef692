"""Unpermuting in one pass: each thread looks up the rows of the tokens that it is about to sum."""

import numpy as np

from moempi.devices._dtypes import INT32, HostArray
from moempi.devices._kernels import NO_FAULT, Kernels
from moempi.devices._streams import Readback
from moempi.devices.cpu._maps import look_up_rows
from moempi.devices.cpu._reduce import sum_tokens
from moempi.devices.cpu._threads import split

FEW_SLOTS = 1 << 13
"""Fewer are looked up on one thread in less time than threads lose in waiting for the GIL."""


def unpermute(
    kernels: Kernels[HostArray],
    source: HostArray,
    dense: HostArray,
    ids: HostArray,
    row_weights: HostArray,
    weights: HostArray | None,
    out: HostArray,
    check: bool,
) -> tuple[HostArray, Readback | None]:
    rows = kernels.arrays.empty(ids.shape, INT32)
    slot_weights = kernels.arrays.result(ids.shape, row_weights.dtype)
    kernel, nbytes, arguments = sum_tokens(source, rows, weights, out)
    if ids.size < FEW_SLOTS:
        faults = look_up_rows(dense, ids, row_weights, rows, slot_weights)
        split(kernel, len(out), nbytes, *arguments)
        return slot_weights, Readback(faults) if check else None
    parts: list[HostArray] = []

    def work(start: int, stop: int) -> None:
        span = slice(start, stop)
        faults = look_up_rows(dense[span], ids[span], row_weights, rows[span], slot_weights[span])
        parts.append(np.where(faults == NO_FAULT, faults, faults + start))
        kernel(start, stop, *arguments)

    split(work, len(out), nbytes)
    return slot_weights, Readback(np.concatenate(parts)) if check else None
