"""Transports that hand MPI the buffers themselves: host arrays, and ``"cuda-mpi"``."""

from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI

from moempi.comm._link import DATA_TAG, Link, Pending
from moempi.comm._transport import Block, DeviceTransport, Transport, Wait
from moempi.devices._device import Device
from moempi.devices._dtypes import UINT8
from moempi.devices.cuda._buffer import DeviceArray
from moempi.devices.cuda._runtime import Runtime

MESSAGE_BYTES = 1 << 30
"""Longer blocks go in pieces, since MPI 3 counts bytes in an int."""


def _start(
    link: Link, sends: Sequence[Block], receives: Sequence[Block], expose: Callable[[Any], Any]
) -> Pending:
    pending = link.begin()
    for blocks, start in ((receives, link.receive), (sends, link.send)):
        for peer, buffer in blocks:
            nbytes = buffer.nbytes
            if nbytes:
                data = expose(buffer)
                for offset in range(0, nbytes, MESSAGE_BYTES):
                    start(pending, data[offset : offset + MESSAGE_BYTES], peer, DATA_TAG)
    return pending


class HostTransport(Transport):
    def __init__(self, link: Link) -> None:
        self._link = link

    def post(self, device: Device, sends: Sequence[Block], receives: Sequence[Block]) -> Wait:
        pending = _start(self._link, sends, receives, lambda array: array.reshape(-1).view(UINT8))
        return lambda: self._link.wait(pending)


class CudaMpiTransport(DeviceTransport):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def move(self, runtime: Runtime, sends: Sequence[Block], receives: Sequence[Block]) -> None:
        self._link.held.append((sends, receives))
        # MPI knows nothing of streams, and queued work may still use either kind of buffer.
        runtime.synchronize()
        with runtime.activate():
            self._link.wait(_start(self._link, sends, receives, _device_bytes))


def _device_bytes(buffer: DeviceArray) -> MPI.buffer:
    return MPI.buffer.fromaddress(buffer.address, buffer.nbytes)
