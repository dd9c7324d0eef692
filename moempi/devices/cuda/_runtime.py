"""The few CUDA services that the launch code and the transports need.

CuPy provides them in ``_cupy.py``. The test suite provides them with an emulator, so everything
written against this interface runs without a GPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

import numpy as np

from moempi.devices._dtypes import DType, HostArray
from moempi.devices._interface import Array, Shape
from moempi.devices.cuda._array import DeviceArray

COMPILE_OPTIONS = (
    "--std=c++17",
    # Results are defined bit for bit, so nothing may be fused or flushed.
    "--fmad=false",
    "--ftz=false",
    "--device-as-default-execution-space",  # NVRTC takes a generic lambda for host code otherwise.
    "--diag-suppress=177",  # Few kernels use every constant in a header.
)

Dim: TypeAlias = tuple[int, ...]
Kernel: TypeAlias = Callable[[Dim, Dim, Sequence[np.generic | HostArray]], None]
"""``kernel(grid, block, arguments)`` queues a launch on the current stream.

Each argument is a NumPy scalar of exactly its C type's width; a pointer is a ``numpy.uint64``. A
struct passed by value is a NumPy array of one element. Shared memory is static.
"""


class Event(Protocol):
    """A point in a stream."""

    @property
    def done(self) -> bool:
        """Whether all work before the point has finished. Never blocks; raises if it failed."""


class Runtime(ABC):
    """One array library on one GPU.

    All work goes to that GPU's current stream, whichever GPU is current, and no method leaves
    another GPU current than it found.
    """

    index: int
    """The GPU's index among those that this process sees."""
    float8: DType
    """The dtype in which the library's arrays hold float8_e4m3fn values."""

    @abstractmethod
    def describe(self, array: Array) -> tuple[int, Shape, Shape, DType]:
        """The address of an array's first element, its shape, its strides in bytes, its dtype."""

    @abstractmethod
    def allocate(self, nbytes: int) -> tuple[int, Any]:
        """The address and owner of new memory, aligned to 256 bytes. Raises ``MemoryError``.

        Once the owner is dropped, later work on the same stream may reuse the memory.
        """

    @abstractmethod
    def wrap(self, buffer: DeviceArray) -> Array:
        """The library's array over a buffer whose owner came from ``allocate``."""

    @abstractmethod
    def pinned(self, nbytes: int) -> HostArray:
        """New page-locked host memory, as uint8. Keep it until the copies that use it finish."""

    def hold_for_graph(self, owner: object) -> bool:
        """Whether the stream is being captured. If so, ``owner`` now lives as long as the graph."""
        return False

    @abstractmethod
    def kernel(self, source: str, name: str) -> Kernel:
        """Compile a kernel, or find it in the cache.

        Args:
            source: A whole translation unit, which includes no header.
            name: A C++ name expression, such as ``"scatter_rows<Bytes16>"``.
        """

    @abstractmethod
    def copy(self, out: int, source: int, nbytes: int) -> None:
        """Queue a copy between addresses, each in device or in pinned memory."""

    @abstractmethod
    def fill(self, out: int, byte: int, nbytes: int) -> None:
        """Queue a fill of device memory with one byte value."""

    @abstractmethod
    def record(self) -> Event:
        """Mark the end of the work queued so far."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work queued so far."""

    @abstractmethod
    def stream(self) -> int:
        """The current stream's handle."""

    @abstractmethod
    def activate(self) -> AbstractContextManager[object]:
        """Make this GPU current for a block, for libraries that act on the current one."""

    @abstractmethod
    def identity(self) -> str:
        """A name that processes share exactly when they use the same GPU."""

    @abstractmethod
    def release_memory(self) -> None:
        """Return the library's idle device memory to the driver."""
