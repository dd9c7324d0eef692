"""Arithmetic on ``Lanes`` that reads like NumPy's: operators, ``where`` and ``exp``.

A number beside a ``Lanes`` value is rounded to its type and stands in every lane. As in ``_simd``,
nothing is fused or reordered.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from moempi.devices.cpu._simd import _I32, LANES, Lanes, _all, _operation, _vector


class _Mask(types.Type):  # type: ignore[misc]
    """One truth value for each lane."""


_MASK = _Mask("LaneMask")


@register_model(_Mask)
class _MaskModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, mask: _Mask) -> None:
        super().__init__(manager, mask, _vector(ir.IntType(1)))


def _spread(context: Any, builder: Any, values: Any, kinds: Any) -> list[Any]:
    """Operands as vectors, of the type of the first that is one."""
    lanes = next(kind for kind in kinds if isinstance(kind, Lanes))
    vectors = []
    for value, kind in zip(values, kinds, strict=True):
        if not isinstance(kind, Lanes):
            blank = ir.Constant(context.get_value_type(lanes), None)
            number = context.cast(builder, value, kind, lanes.element)
            value = builder.insert_element(blank, number, ir.IntType(32)(0))
            value = builder.shuffle_vector(value, value, _all(0))
        vectors.append(value)
    return vectors


def _define(function: Callable[..., Any], instruction: str, *comparison: str) -> None:
    """Make a binary operator take lanes on the left, and lanes or a number on the right."""

    def typer(left: Any, right: Any) -> Any:
        if isinstance(left, Lanes) and (right == left or isinstance(right, types.Number)):
            return _MASK if comparison else left
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _spread(context, builder, args, signature.args)
        return getattr(builder, instruction)(*comparison, *operands)

    type_callable(function)(lambda context: typer)
    for right in (Lanes, types.Number):
        lower_builtin(function, Lanes, right)(generate)


def _define_logic(function: Callable[..., Any], instruction: str) -> None:
    def typer(left: Any, right: Any) -> Any:
        return _MASK if left == right == _MASK else None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args)

    type_callable(function)(lambda context: typer)
    lower_builtin(function, _Mask, _Mask)(generate)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
_define(operator.eq, "fcmp_ordered", "==")
_define(operator.gt, "fcmp_ordered", ">")
_define(operator.ge, "fcmp_ordered", ">=")
_define_logic(operator.and_, "and_")
_define_logic(operator.or_, "or_")


@_operation
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> tuple[Any, Any]:
    """``numpy.where``. One of the two values may be a number."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_spread(context, builder, args[1:], signature.args[1:]))

    lanes = chosen if isinstance(chosen, Lanes) else otherwise
    return lanes(mask, chosen, otherwise), generate


@_operation
def interleave(typing: Any, first: Any, second: Any) -> tuple[Any, Any]:
    """The lanes of the two in turn, as a pair of values."""
    pair = types.UniTuple(first, 2)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        order = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
        masks = (ir.Constant(_vector(_I32), order[it : it + LANES]) for it in (0, LANES))
        return context.make_tuple(
            builder, pair, [builder.shuffle_vector(*args, it) for it in masks]
        )

    return pair(first, first), generate


@_operation
def any_lane(typing: Any, mask: Any) -> tuple[Any, Any]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(args[0].type.count)
        return builder.icmp_unsigned("!=", builder.bitcast(args[0], word), word(0))

    return types.boolean(mask), generate


class _Exp(NamedTuple):
    """The constants of ``exp``, which ``gate.cu`` mirrors."""

    fraction_bits: int
    degree: int
    floor: float
    ln2_high: float
    """The leading bits of ln 2, so few that a product with n is exact."""
    ln2_low: float


_EXP = {
    32: _Exp(23, 7, -87.0, 0.693359375, -2.1219444005469057e-4),
    64: _Exp(52, 13, -708.0, 0.6931471803691238, 1.9082149292705877e-10),
}


@_operation
def exp(typing: Any, value: Any) -> tuple[Any, Any]:
    """``e ** x`` for ``x <= 0``, and 0 where that is about to be subnormal.

    With ``x = n ln 2 + r`` for the nearest integer n, it is ``2 ** n`` times Taylor's polynomial at
    r, by Horner's rule.
    """
    bits = value.element.bitwidth
    form, word = _EXP[bits], ir.IntType(bits)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def number(constant: float) -> Any:
            return _all(constant, args[0].type.element)

        vanishes = builder.fcmp_ordered("<", args[0], number(form.floor))
        x = builder.select(vanishes, number(0.0), args[0])
        # Adding this rounds to an integer, and leaves that in the sum's lowest bits.
        rounder = number(1.5 * 2**form.fraction_bits)
        shifted = builder.fadd(builder.fmul(x, number(1.4426950408889634)), rounder)
        n = builder.fsub(shifted, rounder)
        r = builder.fsub(x, builder.fmul(n, number(form.ln2_high)))
        r = builder.fsub(r, builder.fmul(n, number(form.ln2_low)))
        series = number(1 / math.factorial(form.degree))
        for power in reversed(range(form.degree)):
            series = builder.fadd(builder.fmul(series, r), number(1 / math.factorial(power)))
        words = _vector(word)
        exponent = builder.shl(builder.bitcast(shifted, words), _all(form.fraction_bits, word))
        result = builder.bitcast(builder.add(builder.bitcast(series, words), exponent), x.type)
        return builder.select(vanishes, number(0.0), result)

    return value(value), generate
