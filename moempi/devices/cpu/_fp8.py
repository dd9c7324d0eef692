"""Block-scaled FP8. A thread owns a range of spans, so no two share a word of scales.

Kernels get scales as int32 in either form. The helpers take a block's ``count`` of columns, and a
whole block has a call of its own, in which that is a constant and no test of it is left.
"""

from typing import Any

import numpy as np

from moempi.devices._dtypes import FLOAT8, INT32, UINT8, DType, HostArray
from moempi.devices._fp8_format import BLOCK, SPAN, scale_layout
from moempi.devices._kernels import Kernels
from moempi.devices.cpu import _scatter, _simd_math  # noqa: F401  (It defines the operators.)
from moempi.devices.cpu._float_mode import IEEE, swap_mode
from moempi.devices.cpu._jit import as_lanes, inline, kernel
from moempi.devices.cpu._reduce import _lines_up
from moempi.devices.cpu._simd import LANES, finish_streaming, load, prefetch, store
from moempi.devices.cpu._simd_fp8 import largest_magnitude, load_fp8, single, store_fp8
from moempi.devices.cpu._threads import split

_NAN_CODE = 0x7F
_NAN_BITS = 0x7FC00000


@inline
def _from_bits(bits: int) -> Any:
    return np.int32(bits).view(np.float32)


@inline
def _columns(row: int, start: int, stop: int, spans: int, width: int) -> tuple[int, int]:
    """Where spans ``start`` to ``stop`` begin and end in a row, which has ``spans`` of them."""
    return max(start - row * spans, 0) * SPAN, min((stop - row * spans) * SPAN, width)


@inline
def _lanes(x: HostArray, row: int, block: int, count: int, offset: int) -> Any:
    """A block's float32 values from ``offset`` on, padded with zeros."""
    offset = min(offset, count)
    return single(load(x, row, block + offset, min(LANES, count - offset)))


@inline
def _scale_bits(x: HostArray, row: int, block: int, ue8m0: bool) -> int:
    largest = largest_magnitude(x, row, block)
    if not largest < np.inf:
        return _NAN_BITS
    bits = int(np.float32(max(largest, np.float32(1e-4)) / np.float32(448)).view(np.int32))
    return (bits + 0x7FFFFF) & ~0x7FFFFF if ue8m0 else bits


@inline
def _encode(x: HostArray, row: int, block: int, count: int, bits: int, q: HostArray) -> None:
    if bits == _NAN_BITS:
        for column in range(block, block + count):
            q[row, column] = _NAN_CODE
        return
    for offset in range(0, count, LANES):
        prefetch(x, row, block + offset + 2 * SPAN)
        # No quotient exceeds 448 by more than float32's last place, so none needs clamping.
        quotient = _lanes(x, row, block, count, offset) / _from_bits(bits)
        store_fp8(q, row, block + offset, min(LANES, count - offset), quotient)


@kernel(writes=("q", "scale"))
def _quantize(
    start: int, stop: int, x: HostArray, q: HostArray, scale: HostArray, ue8m0: bool
) -> None:
    mode = swap_mode(IEEE)
    width = x.shape[1]
    spans = -(-width // SPAN)
    bits, short = np.empty(SPAN // BLOCK, np.int32), np.zeros((1, BLOCK), x.dtype)
    for row in range(start // spans, -(-stop // spans)):
        first, last = _columns(row, start, stop, spans, width)
        for span in range(first, last, SPAN):
            # The scales come first, so that their long chains of steps overlap.
            whole, rest = divmod(min(SPAN, width - span), BLOCK)
            for i in range(whole):
                bits[i] = _scale_bits(x, row, span + i * BLOCK, ue8m0)
            for i in range(whole):
                _encode(x, row, span + i * BLOCK, BLOCK, bits[i], q)
            if rest:
                for column in range(rest):
                    short[0, column] = x[row, width - rest + column]
                bits[whole] = _scale_bits(short, 0, 0, ue8m0)
                _encode(x, row, width - rest, rest, bits[whole], q)
            word = 0
            for i in range(whole + (rest > 0)):
                word |= bits[i] >> 23 << 8 * i
                if not ue8m0:
                    scale[row, span // BLOCK + i] = bits[i]
            if ue8m0:
                scale[row, span // SPAN] = word
    swap_mode(mode)


def quantize_fp8(
    kernels: Kernels[HostArray], x: HostArray, ue8m0: bool
) -> tuple[HostArray, HostArray]:
    scale_width, scale_dtype = scale_layout(x.shape[1], ue8m0)
    q, scale = (
        kernels.arrays.result(x.shape, FLOAT8),
        kernels.arrays.result((len(x), scale_width), scale_dtype),
    )
    if x.size:
        arguments = (as_lanes(x), q.view(UINT8), scale.view(INT32), ue8m0)
        split(_quantize[x.dtype], _count_spans(x), x.nbytes + q.nbytes, *arguments)
    return q, scale


@inline
def _read_scale(scale: HostArray, row: int, block: int, ue8m0: bool) -> Any:
    if not ue8m0:
        return _from_bits(scale[row, block // BLOCK])
    exponent = scale[row, block // SPAN] >> block % SPAN // BLOCK * 8 & 0xFF
    # Byte 0 is 2**-127, which is subnormal in float32.
    return _from_bits(_NAN_BITS if exponent == 0xFF else max(exponent << 23, 1 << 22))


@inline
def _decode(
    q: HostArray, row: int, block: int, count: int, factor: float, out: HostArray, stream: bool
) -> None:
    for offset in range(0, count, LANES):
        column, lanes = block + offset, min(LANES, count - offset)
        store(out, row, column, lanes, load_fp8(q, row, column, lanes, out) * factor, stream)


@kernel(writes=("out",))
def _dequantize(
    start: int, stop: int, q: HostArray, scale: HostArray, ue8m0: bool, out: HostArray, stream: bool
) -> None:
    mode = swap_mode(IEEE)
    width = q.shape[1]
    spans = -(-width // SPAN)
    stream = stream and _lines_up(out)
    for row in range(start // spans, -(-stop // spans)):
        first, last = _columns(row, start, stop, spans, width)
        for block in range(first, last, BLOCK):
            factor = _read_scale(scale, row, block, ue8m0)
            if block + BLOCK <= width:
                _decode(q, row, block, BLOCK, factor, out, stream)
            else:
                _decode(q, row, block, width - block, factor, out, stream)
    finish_streaming()
    swap_mode(mode)


def dequantize_fp8(
    kernels: Kernels[HostArray], values: HostArray, scale: HostArray, dtype: DType
) -> HostArray:
    out = kernels.arrays.result(values.shape, dtype)
    if out.size:
        stream = out.nbytes >= _scatter.STREAM_BYTES
        source = (values.view(UINT8), scale.view(INT32), scale.dtype == INT32)
        nbytes = values.nbytes + out.nbytes
        split(_dequantize[dtype], _count_spans(out), nbytes, *source, as_lanes(out), stream)
    return out


def _count_spans(rows: HostArray) -> int:
    height, width = rows.shape
    return int(height * -(-width // SPAN))
