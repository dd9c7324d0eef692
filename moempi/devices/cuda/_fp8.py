"""Launch the FP8 kernels."""

from moempi.devices._dtypes import INT32, DType
from moempi.devices._fp8_format import scale_layout
from moempi.devices.cuda._base import KernelBase
from moempi.devices.cuda._buffer import DeviceArray
from moempi.devices.cuda._launch import WARP, Variant, blocks_for, declare_formats, vector_width

# These mirror the kernels' source.
FP8_THREADS = 256
STRETCH = 1024

_QUANTIZE = declare_formats("fp8.cu", "quantize_fp8")
_DEQUANTIZE = declare_formats("fp8.cu", "dequantize_fp8")


def quantize_fp8(gpu: KernelBase, x: DeviceArray, ue8m0: bool) -> tuple[DeviceArray, DeviceArray]:
    num_rows, width = x.shape
    scale_width, scale_dtype = scale_layout(width, ue8m0)
    q = gpu.arrays.result(x.shape, gpu.arrays.float8)
    scale = gpu.arrays.result((num_rows, scale_width), scale_dtype)
    _launch(gpu, _QUANTIZE[x.dtype], x, q, scale)
    return q, scale


def dequantize_fp8(
    gpu: KernelBase, values: DeviceArray, scale: DeviceArray, dtype: DType
) -> DeviceArray:
    out = gpu.arrays.result(values.shape, dtype)
    _launch(gpu, _DEQUANTIZE[dtype], out, values, scale)
    return out


def _launch(
    gpu: KernelBase, variant: Variant, x: DeviceArray, q: DeviceArray, scale: DeviceArray
) -> None:
    (num_rows, width), itemsize = x.shape, x.dtype.itemsize
    # A vector of x goes with an access to as many codes, which must be aligned too.
    vector = vector_width((x.address | width * itemsize | q.address * itemsize) % 16)
    blocks = blocks_for(num_rows * -(-width // STRETCH), FP8_THREADS // WARP)
    arguments = (x, q, scale, int(scale.dtype == INT32), num_rows, width, vector)
    gpu.launch(variant, blocks, (FP8_THREADS,), *arguments)
