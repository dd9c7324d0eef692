"""Block-scaled FP8: rows at half of bfloat16's size, for the journey between ranks."""

import math
from typing import Any, NamedTuple

import numpy as np

from moempi.devices._arguments import (
    as_flag,
    as_rows,
    cached_check,
    check_rows,
    check_shape,
    check_summable,
)
from moempi.devices._buffer import Array, Form, Shape
from moempi.devices._dtypes import FLOAT8, FLOAT32, INT32, SUMMABLE, UINT8, DType
from moempi.devices._fp8_format import BLOCK, SPAN, scale_layout
from moempi.devices._lookup import device_of

_TORCH_DTYPES = {f"torch.{dtype.name}": dtype for dtype in SUMMABLE}


class Quantized(NamedTuple):
    """What ``quantize_fp8`` returns."""

    q: Array
    scale: Array


def quantize_fp8(x: Array, *, ue8m0: bool = False) -> Quantized:
    """Round rows to float8_e4m3fn, with one scale for each block of 128 columns.

    In float32, ``scale = max(amax, 1e-4) / 448`` and ``q = x / scale``, rounded to nearest-even. A
    block that holds a NaN or an infinity, as float32, becomes NaN throughout, as does its scale.

    Args:
        x: ``[..., H]`` float16, bfloat16, float32 or float64. The last block may be short.
        ue8m0: Whether to round each scale up to a power of two and keep only its exponent byte.

    Returns:
        ``q`` ``[..., H]``, which is uint8 in CuPy, and ``scale``: float32 ``[..., ceil(H / 128)]``,
        or with ``ue8m0`` int32 ``[..., ceil(H / 512)]``, the first block in the lowest byte.
    """
    device = device_of(x=x)
    arrays = device.arrays
    form = arrays.inspect(x)
    ue8m0, shape = _check_quantize(form, ue8m0), form[0]
    rows = arrays.take_numbers(x)
    if len(shape) == 2:
        q, scale = device.kernels.quantize_fp8(rows, ue8m0)
    else:
        q, scale = device.kernels.quantize_fp8(as_rows(rows, len(shape) - 1), ue8m0)
        q, scale = q.reshape(shape), scale.reshape((*shape[:-1], scale.shape[1]))
    return Quantized(arrays.give(q), arrays.give(scale))


@cached_check
def _check_quantize(x: Form, ue8m0: object) -> bool:
    flag = as_flag("ue8m0", ue8m0)
    check_summable("x", x[1])
    _check_rows("x", x[0])
    return flag


def dequantize_fp8(q: Array, scale: Array, dtype: Any) -> Array:
    """Multiply FP8 values by their blocks' scales, in float32 or float64, and round to ``dtype``.

    Args:
        q: ``[..., H]`` float8_e4m3fn, or the same bits as uint8.
        scale: float32 ``[..., ceil(H / 128)]``, or int32 ``[..., ceil(H / 512)]`` UE8M0 words.
        dtype: float16, bfloat16, float32 or float64, as a NumPy or torch dtype or by name.

    Returns:
        ``[..., H]`` values of ``dtype``.
    """
    if scale is None:
        raise TypeError("scale is None; pass the scales that came with q")
    device = device_of(q=q, scale=scale)
    arrays = device.arrays
    forms = arrays.inspect(q), arrays.inspect(scale)
    (wanted, native), shape = _check_dequantize(forms, dtype), forms[0][0]
    if not wanted.isnative and not isinstance(q, np.ndarray):
        raise TypeError(f"dtype is {wanted}, whose byte order only NumPy has; pass a native one")
    values, scales = arrays.take(q), arrays.take_numbers(scale)
    if len(shape) == 2:
        return arrays.give(device.kernels.dequantize_fp8(values, scales, native), wanted)
    values, scales = as_rows(values, len(shape) - 1), as_rows(scales, len(shape) - 1)
    return arrays.give(device.kernels.dequantize_fp8(values, scales, native).reshape(shape), wanted)


@cached_check
def _check_dequantize(forms: tuple[Form, Form], dtype: object) -> tuple[DType, DType]:
    """The result's dtype, as asked for and in native byte order."""
    (shape, stored), (scale_shape, scale_dtype) = forms
    if stored not in (FLOAT8, UINT8):
        raise TypeError(f"q has dtype {stored}; pass float8_e4m3fn, or its bits as uint8")
    _check_rows("q", shape)
    if scale_dtype.newbyteorder("=") not in (FLOAT32, INT32):
        raise TypeError(f"scale has dtype {scale_dtype}; pass float32, or int32 for UE8M0 scales")
    ue8m0 = scale_dtype.kind == "i"
    meaning = f"one {scale_dtype.name} for each {SPAN if ue8m0 else BLOCK} columns of q"
    check_shape("scale", scale_shape, (*shape[:-1], scale_layout(shape[-1], ue8m0)[0]), meaning)
    wanted = _as_summable(dtype)
    return wanted, wanted.newbyteorder("=")


def _check_rows(name: str, shape: Shape) -> None:
    if not shape:
        raise ValueError(f"{name} has shape (); pass [..., width]")
    check_rows(f"rows in {name}", math.prod(shape[:-1]))


def _as_summable(dtype: Any) -> DType:
    """A dtype in any spelling. NumPy would take None for float64."""
    found: DType | None = None
    if type(dtype).__module__ == "torch" or isinstance(dtype, str):
        found = _TORCH_DTYPES.get(str(dtype))
    if found is None and isinstance(dtype, np.dtype | type | str):
        try:
            found = np.dtype(dtype)
        except (TypeError, ValueError, SyntaxError):
            found = None
    if found is None or (found if found.isnative else found.newbyteorder()) not in SUMMABLE:
        raise TypeError(f"dtype is {dtype!r:.60}; pass float16, bfloat16, float32 or float64")
    return found
