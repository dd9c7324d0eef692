"""CUDA runtimes that do nothing, so that a call's time is that of its host code alone."""

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from moempi.devices._buffer import Array, Form, Shape
from moempi.devices._device import Device
from moempi.devices._dtypes import INT64, UINT8, DType, HostArray
from moempi.devices._kernels import NO_FAULT
from moempi.devices._lookup import register
from moempi.devices._streams import Event
from moempi.devices.cuda._device import CudaDevice
from moempi.devices.cuda._runtime import Description, Kernel, Runtime

ADDRESS = 1 << 40


class Idle(Runtime):
    """Queues no work and waits for none. Mixed into a library's runtime, it keeps its arrays."""

    answer: HostArray = np.empty(0, INT64)
    """What kernels seem to have written to pinned memory. ``NO_FAULT`` follows it."""

    @functools.cached_property
    def _pinned(self) -> dict[int, HostArray]:
        return {}

    def pinned(self, nbytes: int) -> HostArray:
        if nbytes not in self._pinned:
            words = np.append(self.answer, np.full(nbytes // INT64.itemsize + 1, NO_FAULT))
            self._pinned[nbytes] = words.view(UINT8)[:nbytes]
        return self._pinned[nbytes]

    def kernel(self, source: str, name: str) -> Kernel:
        def launch(*ignored: object) -> None:
            self.stream()

        return launch

    def copy(self, out: int, source: int, nbytes: int) -> None:
        self.stream()

    def fill(self, out: int, byte: int, nbytes: int) -> None:
        self.stream()

    def record(self) -> Event:
        self.stream()
        return Event()

    def wait(self, event: Event) -> None:
        self.stream()

    def synchronize(self) -> None:
        self.stream()


class IdleArray(NamedTuple):
    """An array with no memory."""

    shape: Shape
    dtype: DType
    strides: Shape = ()

    @classmethod
    def like(cls, values: HostArray) -> "IdleArray":
        return cls(values.shape, values.dtype, np.empty_like(values, order="C").strides)


class IdleRuntime(Idle):
    """The same with no array library, so it needs no GPU."""

    index = 0
    float8 = UINT8

    def inspect(self, array: Array) -> Form:
        return array.shape, array.dtype

    def describe(self, array: Array) -> Description:
        return array, ADDRESS, array.shape, array.strides, array.dtype

    def allocate(self, nbytes: int) -> tuple[int, Any]:
        return ADDRESS, None

    def new_array(self, shape: Shape, dtype: DType, nbytes: int) -> tuple[int, Array]:
        return ADDRESS, IdleArray(shape, dtype)

    def resized(self, array: Array, shape: Shape) -> Array:
        return IdleArray(shape, array.dtype)

    def stream(self) -> int:
        return 0

    def new_stream(self) -> None:
        return None

    def use_stream(self, stream: Any) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def lend(self, array: Array) -> tuple[Array, None]:
        return array, None

    def activate(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def identity(self) -> str:
        return "idle"

    def release_memory(self) -> None:
        pass


def serve_idle_arrays(answer: HostArray) -> None:
    """From now on, calls take ``IdleArray``s, and their kernels seem to give this answer."""
    runtime = IdleRuntime()
    runtime.answer = answer
    device = CudaDevice(runtime)
    register(IdleArray, lambda name, array: device)


@contextlib.contextmanager
def idling(
    devices: dict[int, Device], runtime_type: type, index: int, answer: HostArray
) -> Iterator[None]:
    """For a block, calls on a library's real arrays allocate their results and queue nothing."""
    runtime = type("Idling", (Idle, runtime_type), {"answer": answer})(index)
    real = devices.pop(index, None)
    devices[index] = CudaDevice(runtime)
    try:
        yield
    finally:
        del devices[index]
        if real is not None:
            devices[index] = real
