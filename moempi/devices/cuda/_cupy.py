"""The CUDA services, from CuPy. This module can be imported without it."""

import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from moempi.devices._dtypes import UINT8, DType, HostArray
from moempi.devices._interface import Array, Shape
from moempi.devices.cuda._array import DeviceArray
from moempi.devices.cuda._device import CudaDevice
from moempi.devices.cuda._nvrtc import cached_kernel, choose_target
from moempi.devices.cuda._runtime import Dim, Event, Kernel, Runtime

_OUT_OF_MEMORY = 2
"""cudaErrorMemoryAllocation, which CuPy does not export."""
_NOT_READY = 600
"""cudaErrorNotReady, likewise."""
_LEGACY_STREAMS = (0, 1)
"""The default stream's two handles. It cannot be captured."""

_devices: dict[int, CudaDevice] = {}


class _Stream(NamedTuple):
    """All that CuPy's launches and events read of a stream."""

    ptr: int


class _Event(NamedTuple):
    """CuPy's own ``done`` takes every error for "not yet", so a GPU fault would pass for a hang."""

    api: Any
    event: Any

    @property
    def done(self) -> bool:
        status: int = self.api.eventQuery(self.event.ptr)
        if status not in (0, _NOT_READY):
            raise self.api.CUDARuntimeError(status)
        return status == 0


class CupyRuntime(Runtime):
    """Every method asks ``stream()`` where to queue its work, so a subclass can move it all."""

    float8 = UINT8

    def __init__(self, index: int) -> None:
        import cupy

        self.index = index
        self._cupy = cupy
        self._api = cupy.cuda.runtime
        self._held_for_good: list[object] = []

    def describe(self, array: Array) -> tuple[int, Shape, Shape, DType]:
        return array.data.ptr, array.shape, array.strides, array.dtype

    def allocate(self, nbytes: int) -> tuple[int, Any]:
        memory = self._allocate(self._cupy.cuda.alloc, nbytes)
        # CuPy's pool knows nothing of graphs, and would hand out memory that a replay writes to.
        self.hold_for_graph(memory)
        return memory.ptr, memory

    def wrap(self, buffer: DeviceArray) -> Array:
        memory = buffer.owner + (buffer.address - buffer.owner.ptr)
        return self._cupy.ndarray(buffer.shape, buffer.dtype, memory)

    def pinned(self, nbytes: int) -> HostArray:
        if not nbytes:
            return np.empty(0, UINT8)
        return np.frombuffer(
            self._allocate(self._cupy.cuda.alloc_pinned_memory, nbytes), UINT8, nbytes
        )

    def hold_for_graph(self, owner: object) -> bool:
        stream = self.stream()
        if stream in _LEGACY_STREAMS or not self._call(self._api.streamIsCapturing, stream):
            return False
        # CuPy passes this private list on to the graph. Other libraries' captures have no such end.
        current = self._cupy.cuda.get_current_stream(self.index)
        held = getattr(current, "_graph_host_funcargs", None) if current.ptr == stream else None
        (self._held_for_good if held is None else held).append(owner)
        return True

    def kernel(self, source: str, name: str) -> Kernel:
        with self.activate():
            target = choose_target(int(self._cupy.cuda.Device(self.index).compute_capability))
            binary = cached_kernel(source, name, target)
            # CuPy remembers modules by path, and reads the file only in get_function.
            with tempfile.NamedTemporaryFile(prefix=f"moempi-{hash(binary)}-") as file:
                file.write(binary.image)
                file.flush()
                raw = self._cupy.RawModule(path=file.name).get_function(binary.symbol)

        def launch(grid: Dim, block: Dim, arguments: Sequence[np.generic | HostArray]) -> None:
            self._call(raw, grid, block, tuple(arguments), stream=_Stream(self.stream()))

        return launch

    def copy(self, out: int, source: int, nbytes: int) -> None:
        kind = self._api.memcpyDefault
        self._call(self._api.memcpyAsync, out, source, nbytes, kind, self.stream())

    def fill(self, out: int, byte: int, nbytes: int) -> None:
        self._call(self._api.memsetAsync, out, byte, nbytes, self.stream())

    def record(self) -> Event:
        with self.activate():
            event = self._cupy.cuda.Event(disable_timing=True)
            event.record(_Stream(self.stream()))
        return _Event(self._api, event)

    def synchronize(self) -> None:
        self._call(self._api.streamSynchronize, self.stream())

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self.index).ptr)

    def activate(self) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = self._cupy.cuda.Device(self.index)
        return device

    def identity(self) -> str:
        uuid: bytes = self._api.getDeviceProperties(self.index)["uuid"][:16]
        if len(uuid) == 16:
            return uuid.hex()
        # CuPy reads the UUID as a C string, so a zero byte has cut it short.
        return f"{uuid.hex()} {socket.gethostname()} {self._api.deviceGetPCIBusId(self.index)}"

    def release_memory(self) -> None:
        with self.activate():
            self._cupy.get_default_memory_pool().free_all_blocks()
            self._cupy.get_default_pinned_memory_pool().free_all_blocks()

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call with this GPU current, which it nearly always is already."""
        if self._api.getDevice() == self.index:
            return function(*arguments, **options)
        with self.activate():
            return function(*arguments, **options)

    def _allocate(self, allocator: Callable[[int], Any], nbytes: int) -> Any:
        # The device pool raises a MemoryError of its own; the other allocators do not.
        try:
            return self._call(allocator, nbytes)
        except self._api.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise MemoryError(f"cannot allocate {nbytes:,} bytes for GPU {self.index}") from error


def find_cupy_device(name: str, array: Array) -> CudaDevice:
    """The one device for the CuPy arrays on an array's GPU."""
    index = array.data.device_id
    return _devices.get(index) or _devices.setdefault(index, CudaDevice(CupyRuntime(index)))


def visible_gpus() -> int:
    """How many GPUs CuPy can use: 0 without it or without a driver."""
    try:
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())
    except Exception:  # A broken installation or driver can raise nearly anything.
        return 0


def make_current(index: int) -> None:
    """Make a GPU the current one in this thread."""
    import cupy

    cupy.cuda.Device(index).use()
