"""How FP8 rows are cut into blocks, and where each block's scale is kept."""

import functools

from moempi.devices._dtypes import FLOAT32, INT32, DType

BLOCK = 128
"""Columns that share a scale."""
SPAN = 4 * BLOCK
"""Columns whose UE8M0 scales share an int32 word. Kernels share out their work in spans."""


@functools.lru_cache(maxsize=256)
def scale_layout(width: int, ue8m0: bool) -> tuple[int, DType]:
    """The width and dtype of the scales of rows with ``width`` columns."""
    return (-(-width // SPAN), INT32) if ue8m0 else (-(-width // BLOCK), FLOAT32)
