"""Launch the FP8 kernels."""

from moempi.devices._dtypes import INT32, DType
from moempi.devices._fp8_format import SPAN, scale_layout
from moempi.devices.cuda._array import DeviceArray
from moempi.devices.cuda._base import CudaBase
from moempi.devices.cuda._launch import WARP, Variant, blocks_for, declare_formats, vector_width

FP8_THREADS = 256
"""This mirrors the kernels' source."""

_QUANTIZE = declare_formats("fp8.cu", "quantize_fp8")
_DEQUANTIZE = declare_formats("fp8.cu", "dequantize_fp8")


def quantize_fp8(device: CudaBase, x: DeviceArray, ue8m0: bool) -> tuple[DeviceArray, DeviceArray]:
    scale_width, scale_dtype = scale_layout(x.shape[1], ue8m0)
    q = device.result(x.shape, device.float8)
    scale = device.result((len(x), scale_width), scale_dtype)
    _launch(device, _QUANTIZE[x.dtype], x, q, scale)
    return q, scale


def dequantize_fp8(
    device: CudaBase, values: DeviceArray, scale: DeviceArray, dtype: DType
) -> DeviceArray:
    out = device.result(values.shape, dtype)
    _launch(device, _DEQUANTIZE[dtype], out, values, scale)
    return out


def _launch(
    device: CudaBase, variant: Variant, x: DeviceArray, q: DeviceArray, scale: DeviceArray
) -> None:
    num_rows, width = x.shape
    # A vector of x goes with an access to as many codes, which must be aligned too.
    vector = vector_width(x.address, width * x.dtype.itemsize, q.address * x.dtype.itemsize)
    blocks = blocks_for(num_rows * -(-width // SPAN), FP8_THREADS // WARP)
    arguments = (x, q, scale, scale.dtype == INT32, num_rows, width, vector)
    device.launch(variant, blocks, (FP8_THREADS,), *arguments)
