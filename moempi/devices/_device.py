"""One array library on one piece of hardware."""

from typing import cast

from moempi.devices._arrays import Arrays
from moempi.devices._buffer import B, Buffer
from moempi.devices._kernels import Kernels
from moempi.devices._streams import Streams

HOST = "the host"


class Device:
    """Its parts take only buffers that a device in the same ``place`` has made."""

    def __init__(self, place: str, kernels: Kernels[B], streams: Streams) -> None:
        self.place = place
        """Where its memory is, in words: ``"the host"`` or ``"GPU 0"``."""
        self.on_host = place == HOST
        self.kernels = cast(Kernels[Buffer], kernels)
        self.arrays: Arrays[Buffer] = self.kernels.arrays
        self.streams = streams
