"""Torch tensors as arrays: which are accepted, and the device for those on the host."""

import ctypes
import functools
import math
import mmap
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.autograd import forward_ad

from moempi.devices._arguments import IMMUTABLE
from moempi.devices._arrays import Arrays
from moempi.devices._buffer import Array, Form, Shape
from moempi.devices._device import HOST, Device
from moempi.devices._dtypes import DType, HostArray
from moempi.devices._streams import Streams
from moempi.devices.cpu._arrays import CpuArrays
from moempi.devices.cpu._kernels import CpuKernels

_SHARED_NAMES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
# Kernels only move these, so a record of the right size and a name of its own will do.
_OPAQUE_NAMES = ("complex32", "bcomplex32", "float4_e2m1fn_x2")

NUMPY_DTYPES: dict[torch.dtype, DType] = {
    getattr(torch, name): np.dtype(getattr(ml_dtypes, name, name))
    for name in _SHARED_NAMES
    if hasattr(torch, name)
} | {
    getattr(torch, name): np.dtype([(name, f"u{getattr(torch, name).itemsize}")])
    for name in _OPAQUE_NAMES
    if hasattr(torch, name)
}
TORCH_DTYPES = {ours: theirs for theirs, ours in NUMPY_DTYPES.items()}
IMMUTABLE.add(torch.dtype)

_HOST = torch.device("cpu")
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_HUGE_PAGE = 2 << 20

gpu_devices: dict[int, Device] = {}
"""The one device for the tensors on each GPU."""


def find_torch_device(name: str, tensor: Array) -> Device:
    """The device of a tensor, once it is shown to be one that a call may use."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            f"{name} needs gradients, which this call would lose; use moempi.torch, or pass "
            f"{name}.detach(), or call under torch.no_grad()"
        )
    _check_storage(name, tensor)
    if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        raise TypeError(f"{name} has a forward-mode tangent, which would be lost; pass its primal")
    if name == "out":
        _prepare_out(tensor)
    if tensor.is_cpu:
        return _host_device()
    return _gpu_device(tensor.get_device())


def _check_storage(name: str, tensor: Array) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} is a {layout} tensor; pass a dense one")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"{name} is on the {tensor.device.type} device; pass a CPU or CUDA tensor")
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which only stands for its elements; pass a "
            "plain tensor"
        )
    if tensor.dtype not in NUMPY_DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}; pass numbers of whole bytes each")
    try:
        backed = tensor.untyped_storage().data_ptr() or not tensor.numel()
    except RuntimeError:
        backed = False
    if not backed:
        raise TypeError(
            f"{name} has no memory of its own, as inside torch.func or once its storage is freed; "
            "pass a plain tensor"
        )


def _prepare_out(tensor: torch.Tensor) -> None:
    # This is done at look-up because another argument's device may be the one that writes.
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("out is a lazily conjugated or negated view; pass a plain tensor")
    torch.autograd.graph.increment_version(tensor)


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose memory holds its values: itself, unless it is lazily conjugated or negated."""
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def byte_strides(tensor: torch.Tensor) -> Shape:
    itemsize = tensor.itemsize
    return tuple([stride * itemsize for stride in tensor.stride()])


class _Lender:
    """Shows a tensor's memory to NumPy.

    ``Tensor.numpy()`` knows fewer dtypes, and forbids resizing the storage ever after.
    """

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: torch.Tensor, shape: Shape, itemsize: int) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": shape,
            "strides": None if tensor.is_contiguous() else byte_strides(tensor),
            "typestr": f"|V{itemsize}",
        }


def tensor_as_numpy(tensor: torch.Tensor) -> HostArray:
    """A host tensor's values as an array, which shares its memory and keeps it alive."""
    shape, dtype = tuple(tensor.shape), NUMPY_DTYPES[tensor.dtype]
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.asarray(_Lender(resolved(tensor), shape, dtype.itemsize)).view(dtype)


class TorchHostArrays(CpuArrays):
    """Host memory, with results in tensors.

    A result in a dtype that torch lacks follows a NumPy argument, and stays a NumPy array.
    """

    def inspect(self, array: Array) -> Form:
        if isinstance(array, torch.Tensor):
            return tuple(array.shape), NUMPY_DTYPES[array.dtype]
        return super().inspect(array)

    def as_numpy(self, array: Array) -> HostArray:
        if isinstance(array, torch.Tensor):
            return tensor_as_numpy(array)
        return super().as_numpy(array)

    def result(self, shape: Shape, dtype: DType) -> HostArray:
        theirs = TORCH_DTYPES.get(dtype)
        if theirs is None or 0 in shape:
            return super().result(shape, dtype)
        try:
            tensor = torch.empty(shape, dtype=theirs, device=_HOST)
        except RuntimeError as error:  # The host allocator has no error type of its own.
            nbytes = math.prod(shape) * dtype.itemsize
            raise MemoryError(f"cannot allocate {nbytes:,} bytes of host memory") from error
        if tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            _ask_for_huge_pages(tensor)
        return np.asarray(_Lender(tensor, shape, dtype.itemsize)).view(dtype)

    allocator, duplicate = Arrays.allocator, Arrays.duplicate

    def give(self, buffer: HostArray, like: DType | None = None) -> Array:
        theirs = TORCH_DTYPES.get(buffer.dtype)
        if theirs is None or not (like is None or like.isnative):
            return super().give(buffer, like)
        if not buffer.size:
            return torch.empty(buffer.shape, dtype=theirs, device=_HOST)
        lender: Any = buffer.base
        while type(lender) is not _Lender:
            lender = lender.base
        tensor = lender.tensor
        # Autograd limits what may be done to a view. Resizing makes none, and moves nothing.
        return tensor if tensor.shape == buffer.shape else tensor.resize_(buffer.shape)


def _ask_for_huge_pages(tensor: torch.Tensor) -> None:
    """Torch does not recycle host memory, and faulting small pages in costs more than a kernel."""
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    length = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    start = ctypes.c_void_p(tensor.data_ptr() + skipped)
    _libc().madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)  # A refusal does no harm.


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _host_device() -> Device:
    return Device(HOST, CpuKernels(TorchHostArrays()), Streams())


def _gpu_device(index: int) -> Device:
    device = gpu_devices.get(index)
    if device is None:
        from moempi.devices.cuda._device import CudaDevice
        from moempi.devices.cuda._torch import TorchRuntime

        device = gpu_devices.setdefault(index, CudaDevice(TorchRuntime(index)))
    return device
