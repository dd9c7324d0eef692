"""Loads and stores for sums, in which it does not matter which lane holds which column.

Two bfloat16 values share a 32-bit word. With the even columns in the first 16 lanes and the odd
ones in the rest, one shift or mask widens each, and no value has to move between lanes.
"""

from typing import Any

from llvmlite import ir
from numba import types

from moempi.devices.cpu._simd import (
    _I32,
    _I64,
    LANES,
    Lanes,
    _all,
    _narrow,
    _operation,
    _pointer,
    _vector,
    _widen,
    _write,
)

_PAIRS = ir.VectorType(_I32, LANES // 2)


def _each_pair(value: int) -> Any:
    return ir.Constant(_PAIRS, [value] * _PAIRS.count)


def _lanes(start: int, stop: int) -> Any:
    return ir.Constant(ir.VectorType(_I32, stop - start), list(range(start, stop)))


@_operation
def load_mixed(typing: Any, array: Any, row: Any, column: Any) -> tuple[Any, Any]:
    """``array[row, column : column + LANES]``, widened, in the order ``store_mixed`` undoes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(context, builder, array, args, _I64(LANES))
        kind = _vector(context.get_value_type(array.dtype))
        stored = builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)
        if array.dtype != types.uint16:
            return _widen(context, builder, stored, array.dtype)
        pairs = builder.bitcast(stored, _PAIRS)
        halves = builder.shl(pairs, _each_pair(16)), builder.and_(pairs, _each_pair(-1 << 16))
        bits = builder.shuffle_vector(*halves, _lanes(0, LANES))
        return builder.bitcast(bits, _vector(ir.FloatType()))

    return Lanes(array.dtype)(array, types.intp, types.intp), generate


@_operation
def store_mixed(
    typing: Any, array: Any, row: Any, column: Any, value: Any, stream: Any
) -> tuple[Any, Any]:
    """Like ``store``, for all lanes of a sum of values that ``load_mixed`` gave."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, wide = _pointer(context, builder, array, args, _I64(LANES)), args[3]
        if array.dtype != types.uint16:
            _write(builder, _narrow(context, builder, wide, array.dtype), pointer, args[4])
            return
        bits = builder.bitcast(wide, _vector(_I32))
        odd = builder.and_(builder.lshr(bits, _all(16)), _all(1))
        bits = builder.add(bits, builder.add(odd, _all(0x7FFF)))
        bits = builder.select(builder.fcmp_unordered("uno", wide, wide), _all(-1), bits)
        low, high = (
            builder.shuffle_vector(bits, bits, _lanes(start, start + _PAIRS.count))
            for start in (0, _PAIRS.count)
        )
        pairs = builder.or_(
            builder.lshr(low, _each_pair(16)), builder.and_(high, _each_pair(-1 << 16))
        )
        _write(builder, pairs, pointer, args[4])

    return types.void(array, types.intp, types.intp, value, types.boolean), generate


@_operation
def unmix(typing: Any, array: Any, value: Any) -> tuple[Any, Any]:
    """Lanes in ``load_mixed``'s order for this array, back in the order of their columns."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype != types.uint16:
            return args[1]
        order = [column // 2 + column % 2 * _PAIRS.count for column in range(LANES)]
        return builder.shuffle_vector(args[1], args[1], ir.Constant(_vector(_I32), order))

    return value(array, value), generate
