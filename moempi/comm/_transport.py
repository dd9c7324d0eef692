"""What a transport does: move blocks of bytes between ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

from moempi.devices._buffer import Buffer
from moempi.devices._device import Device
from moempi.devices.cuda._buffer import DeviceArray
from moempi.devices.cuda._runtime import Runtime

Block: TypeAlias = tuple[int, Buffer]
"""Another rank, and a buffer to send to it or to fill from it. Between two ranks, blocks match in
order and have equal sizes; an empty one is no message."""
DeviceBlock: TypeAlias = tuple[int, DeviceArray]
Wait: TypeAlias = Callable[[], None]


class Transport(ABC):
    @abstractmethod
    def post(self, device: Device, sends: Sequence[Block], receives: Sequence[Block]) -> Wait:
        """Start a transfer. After calling the result, work on ``device`` may use the buffers."""

    def finish(self) -> None:  # noqa: B027
        """At the end of a call, make sure that its transfers succeeded."""

    def close(self, *, abort: bool) -> None:  # noqa: B027
        """Free what the transport holds; with ``abort``, without help from other ranks."""


class DeviceTransport(Transport):
    """Pays for each transfer, and so moves all that was posted together, at the first wait."""

    def __init__(self) -> None:
        self._sends: list[Block] = []
        self._receives: list[Block] = []

    def post(self, device: Device, sends: Sequence[Block], receives: Sequence[Block]) -> Wait:
        self._sends += (block for block in sends if block[1].nbytes)
        self._receives += (block for block in receives if block[1].nbytes)
        return lambda: self._flush(runtime_of(device))

    def _flush(self, runtime: Runtime) -> None:
        sends, receives, self._sends, self._receives = self._sends, self._receives, [], []
        if sends or receives:
            self.move(runtime, cast(list[DeviceBlock], sends), cast(list[DeviceBlock], receives))

    @abstractmethod
    def move(
        self, runtime: Runtime, sends: Sequence[DeviceBlock], receives: Sequence[DeviceBlock]
    ) -> None:
        """Move blocks, none empty, after the stream's work so far and before its later work."""


def runtime_of(device: Device) -> Runtime:
    from moempi.devices.cuda._device import CudaDevice

    return cast(CudaDevice, device).runtime
