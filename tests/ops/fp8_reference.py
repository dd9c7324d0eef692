"""Block-scaled FP8 in plain NumPy, with ml_dtypes' rounding, as docs/gating.md defines it."""

import numpy as np
from ml_dtypes import float8_e4m3fn, float8_e8m0fnu


@np.errstate(all="ignore")
def quantize_fp8(x, ue8m0=False):
    """The codes as uint8, and the scales, of ``[T, H]`` rows."""
    x = x.astype(np.float32)
    height, width = x.shape
    blocks = -(-width // 128)
    padded = np.pad(x, [(0, 0), (0, blocks * 128 - width)]).reshape(height, blocks, 128)
    amax = np.abs(padded).max(2)
    scale = np.maximum(amax, np.float32(1e-4)) / np.float32(448)
    if ue8m0:
        scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(np.float32)
    scale[~np.isfinite(amax)] = np.nan
    quotient = np.clip(x / scale.repeat(128, 1)[:, :width], -448, 448)
    codes = np.where(np.isnan(quotient), 0x7F, quotient.astype(float8_e4m3fn).view(np.uint8))
    if ue8m0:
        exponents = np.pad(scale.astype(float8_e8m0fnu).view(np.uint8), [(0, 0), (0, -blocks % 4)])
        scale = np.ascontiguousarray(exponents).view("<i4")
    return codes, scale


@np.errstate(all="ignore")
def dequantize_fp8(codes, scale, dtype):
    real = np.float64 if dtype == np.float64 else np.float32
    if scale.dtype.kind == "i":
        scale = scale.astype("<i4", order="C").view(float8_e8m0fnu)
    factors = scale.astype(real).repeat(128, 1)[:, : codes.shape[1]]
    return (codes.view(float8_e4m3fn).astype(real) * factors).astype(dtype)
