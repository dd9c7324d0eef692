"""A GPU's memory and launches: the part of the device that all launch code builds on."""

import math
import threading
from collections import deque
from typing import TypeAlias

import numpy as np

from moempi.devices._dtypes import DType, HostArray
from moempi.devices._interface import Array, Device, Shape
from moempi.devices.cuda._array import DeviceArray
from moempi.devices.cuda._launch import Variant, translation_unit
from moempi.devices.cuda._runtime import Dim, Event, Kernel, Runtime

Argument: TypeAlias = DeviceArray | int | np.generic | HostArray | None

_NULL = np.uint64(0)
_MAX_BYTES = 2**62


class CudaBase(Device):
    on_host = False

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.place = f"GPU {runtime.index}"
        self.float8 = runtime.float8
        self._kernels: dict[Variant, Kernel] = {}
        self._uploads: deque[tuple[Event, HostArray]] = deque()
        self._uploads_lock = threading.Lock()

    def launch(self, variant: Variant, blocks: int, block: Dim, *arguments: Argument) -> None:
        """Queue a kernel on a one-dimensional grid, unless that is empty.

        A buffer or None goes as a pointer, an ``int`` or ``bool`` as an ``i64``, and anything of
        NumPy's as it is.
        """
        if not blocks:
            return
        kernel = self._kernels.get(variant)
        if kernel is None:
            kernel = self.runtime.kernel(translation_unit(variant.file), variant.name)
            self._kernels[variant] = kernel
        values: list[np.generic | HostArray] = []
        for argument in arguments:
            if isinstance(argument, int):
                values.append(np.int64(argument))
            elif isinstance(argument, DeviceArray):
                values.append(np.uint64(argument.address))
            else:
                values.append(_NULL if argument is None else argument)
        kernel((blocks,), block, values)

    def fill(self, buffer: DeviceArray, value: int) -> None:
        """Set every element to 0, or every integer to -1."""
        if nbytes := buffer.nbytes:
            self.runtime.fill(buffer.address, value & 0xFF, nbytes)

    def inspect(self, array: Array) -> tuple[Shape, DType]:
        _, shape, _, dtype = self.runtime.describe(array)
        return shape, dtype

    def overlap(self, first: DeviceArray, second: DeviceArray) -> bool:
        end = min(first.address + first.nbytes, second.address + second.nbytes)
        return max(first.address, second.address) < end

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > _MAX_BYTES:
            raise MemoryError(f"cannot allocate {nbytes:,} bytes on {self.place}")
        address, owner = self.runtime.allocate(nbytes)
        return DeviceArray(address, shape, dtype, owner)

    result = empty

    def give(self, buffer: DeviceArray) -> Array:
        return self.runtime.wrap(buffer)

    def upload(self, values: HostArray) -> DeviceArray:
        buffer = self.empty(values.shape, values.dtype)
        if values.nbytes:
            staging = self.runtime.pinned(values.nbytes)
            staging[:] = values.reshape(-1).view(np.uint8)
            self.runtime.copy(buffer.address, staging.ctypes.data, values.nbytes)
            # Each replay copies again, and events cannot be queried in or after a capture.
            if not self.runtime.hold_for_graph(staging):
                self._drop_finished_uploads()
                self._uploads.append((self.runtime.record(), staging))
        return buffer

    def download(self, buffer: DeviceArray) -> HostArray:
        values = np.empty(buffer.shape, buffer.dtype)
        if values.nbytes:
            staging = self.runtime.pinned(values.nbytes)
            self.runtime.copy(staging.ctypes.data, buffer.address, values.nbytes)
            self.runtime.synchronize()
            values.reshape(-1).view(np.uint8)[:] = staging
        return values

    def copy(self, source: DeviceArray, out: DeviceArray) -> None:
        if nbytes := source.nbytes:
            self.runtime.copy(out.address, source.address, nbytes)

    def release_memory(self) -> None:
        """Return idle device and pinned memory to the driver."""
        self._drop_finished_uploads()
        self.runtime.release_memory()

    def _drop_finished_uploads(self) -> None:
        with self._uploads_lock:
            while self._uploads and self._uploads[0][0].done:
                self._uploads.popleft()
