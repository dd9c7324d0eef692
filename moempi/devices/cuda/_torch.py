"""CUDA tensors: memory and streams from torch, launches and copies from CuPy."""

from typing import Any

import torch

from moempi.devices._dtypes import FLOAT8, DType
from moempi.devices._interface import Array, Shape
from moempi.devices._torch import NUMPY_DTYPES, TORCH_DTYPES, byte_strides, resolved
from moempi.devices.cuda import _layout
from moempi.devices.cuda._array import DeviceArray
from moempi.devices.cuda._cupy import CupyRuntime
from moempi.devices.cuda._device import CudaDevice

_devices: dict[int, CudaDevice] = {}


class TorchRuntime(CupyRuntime):
    float8 = FLOAT8

    def __init__(self, index: int) -> None:
        try:
            super().__init__(index)
        except ImportError as error:
            extra = f"cuda{(torch.version.cuda or '13').split('.')[0]}"
            raise RuntimeError(
                "CUDA tensors need CuPy, which launches the kernels and could not be imported; "
                f"run pip install 'moempi[{extra}]'"
            ) from error
        self._gpu = torch.device("cuda", index)

    def describe(self, array: Array) -> tuple[int, Shape, Shape, DType]:
        return array.data_ptr(), tuple(array.shape), byte_strides(array), NUMPY_DTYPES[array.dtype]

    def allocate(self, nbytes: int) -> tuple[int, Any]:
        try:
            owner = torch.empty(nbytes, dtype=torch.uint8, device=self._gpu)
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"cannot allocate {nbytes:,} bytes on GPU {self.index}") from error
        return owner.data_ptr(), owner

    def wrap(self, buffer: DeviceArray) -> Array:
        # Autograd limits what may be done to a view, so this is a new tensor on the same storage.
        owner = buffer.owner
        offset = (buffer.address - owner.data_ptr()) // buffer.dtype.itemsize
        tensor = owner.new_empty(0, dtype=TORCH_DTYPES[buffer.dtype])
        return tensor.set_(owner.untyped_storage(), offset, buffer.shape)

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self.index).cuda_stream)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()
        super().release_memory()


class TorchCudaDevice(CudaDevice):
    def take(self, array: Array) -> DeviceArray:
        return _layout.take(self, resolved(array))


def gpu_device(index: int) -> CudaDevice:
    """The one device for the tensors on a GPU."""
    return _devices.get(index) or _devices.setdefault(index, TorchCudaDevice(TorchRuntime(index)))
