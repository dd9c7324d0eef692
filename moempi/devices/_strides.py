"""What an array's strides allow."""

from moempi.devices._buffer import Shape


def elements_are_distinct(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether no two elements can share a byte, as they do in broadcast or sliding views."""
    if 0 in shape:
        return True
    # Each axis must step over all that the shorter strides reach.
    reach = itemsize
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride < reach:
            return False
        reach += stride * (extent - 1)
    return True
