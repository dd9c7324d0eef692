"""Give recycled memory back."""

import sys

from moempi.devices.cpu._pool import POOL


def release_memory() -> None:
    """Free the memory kept for reuse from results that are gone. Live results are untouched."""
    POOL.release()
    cuda = sys.modules.get("moempi.devices.cuda._device")
    if cuda is not None:
        cuda.release_memory()
