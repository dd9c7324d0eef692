"""Transports that hand MPI the buffers themselves: host arrays, and ``"cuda-mpi"``."""

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from moempi.comm.control._channel import Channel
from moempi.comm.control._timeouts import Pace
from moempi.comm.transport._interface import Blocks, Transport, Wait
from moempi.devices._buffer import B
from moempi.devices._dtypes import UINT8, HostArray
from moempi.devices._streams import Streams
from moempi.devices.cuda._buffer import DeviceArray
from moempi.devices.cuda._runtime import Runtime

MESSAGE_BYTES = 1 << 30
"""Longer blocks go in pieces, since MPI 3 counts bytes in an int."""


def _post(
    channel: Channel, sends: Blocks[B], receives: Blocks[B], expose: Callable[[B], Any]
) -> Wait:
    requests = channel.requests()
    for blocks, start in ((receives, channel.receive), (sends, channel.send)):
        for peer, buffer in blocks:
            data = expose(buffer)
            for offset in range(0, buffer.nbytes, MESSAGE_BYTES):
                start(requests, data[offset : offset + MESSAGE_BYTES], peer)
    return lambda: channel.wait(requests.done, requests.missing, Pace.BUSY)


class HostTransport(Transport[HostArray]):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def start(
        self, streams: Streams, sends: Blocks[HostArray], receives: Blocks[HostArray]
    ) -> Wait:
        return _post(self._channel, sends, receives, lambda array: array.reshape(-1).view(UINT8))


class CudaMpiTransport(Transport[DeviceArray]):
    def __init__(self, channel: Channel, runtime: Runtime) -> None:
        self._channel, self._runtime = channel, runtime

    def start(
        self, streams: Streams, sends: Blocks[DeviceArray], receives: Blocks[DeviceArray]
    ) -> Wait:
        self._channel.held.append((sends, receives))
        ready = streams.record()

        def wait() -> None:
            # MPI knows nothing of streams, and earlier work may still use either kind of buffer.
            ready.synchronize()
            with self._runtime.activate():
                _post(self._channel, sends, receives, _device_bytes)()

        return wait


def _device_bytes(buffer: DeviceArray) -> MPI.buffer:
    return MPI.buffer.fromaddress(buffer.address, buffer.nbytes)
