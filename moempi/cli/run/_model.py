"""Seeded tokens and SwiGLU experts, whose results have the same bits wherever they are computed.

A BLAS adds in an order that depends on the batch's shape, its threads and the hardware. Here
tokens, weights and activations are 8-bit fixed-point numbers, so every sum in a product is a whole
number below 2**24, which float32 holds exactly in any order. The check then needs no tolerance.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from moempi.devices._buffer import Array
from moempi.devices._dtypes import FLOAT32, DType, HostArray

MAX_WIDTH = 2**15
"""Of tokens and of experts: ``MAX_WIDTH * MAX_VALUE * MAX_WEIGHT`` is below 2**24."""
MAX_VALUE = 127
MAX_WEIGHT = 3
TOKEN_UNIT = 1 / 64
STEPS = 16
"""Activations are whole numbers of ``1 / STEPS``."""

_BLOCK = 256


class Weights(NamedTuple):
    """One expert's matrices, as whole numbers in float32."""

    gate_and_up: Array
    """``[H, 2F]``"""
    down: Array
    """``[F, H]``"""


@dataclass(frozen=True)
class Model:
    """Everything follows from the seed, so that a rank makes only the parts that it needs."""

    seed: int
    width: int
    hidden: int
    dtype: DType

    def tokens(self, span: range) -> HostArray:
        """``[len(span), H]`` consecutive tokens, which do not depend on how ranks share them."""
        x = np.empty((len(span), self.width), self.dtype)
        for start in range(span.start - span.start % _BLOCK, span.stop, _BLOCK):
            block = self._draw((0, start), MAX_VALUE, (_BLOCK, self.width))
            low, high = max(start, span.start), min(start + _BLOCK, span.stop)
            x[low - span.start : high - span.start] = block[low - start : high - start] * TOKEN_UNIT
        return x

    def weights(self, expert: int) -> Weights:
        return Weights(
            self._draw((1, expert), MAX_WEIGHT, (self.width, 2 * self.hidden)),
            self._draw((2, expert), MAX_WEIGHT, (self.hidden, self.width)),
        )

    def apply(self, xp: Any, weights: Weights, rows: Array) -> Array:
        """``(silu(rows @ gate) * (rows @ up)) @ down``, with ``xp`` as NumPy or CuPy."""
        both = rows.astype(FLOAT32, copy=False) @ weights.gate_and_up * _scale(self.width)
        gate, up = both[:, : self.hidden], both[:, self.hidden :]
        hidden = xp.clip(xp.rint(silu_steps(xp, gate) * up), -MAX_VALUE, MAX_VALUE)
        out = hidden * (_scale(self.hidden) / STEPS) @ weights.down
        return out.astype(self.dtype, copy=False)

    def _draw(self, key: tuple[int, int], bound: int, shape: tuple[int, int]) -> HostArray:
        generator = np.random.default_rng((*key, self.seed))
        return generator.integers(-bound, bound, shape, np.int8, endpoint=True).astype(FLOAT32)


def silu_steps(xp: Any, gate: Array) -> Array:
    """``silu(gate)`` in whole steps.

    Devices differ in the last bit of ``tanh``. But the argument is rounded to a step first, and no
    step gives a result close enough to a tie for that bit to matter.
    """
    steps = xp.rint(gate * STEPS)
    return xp.rint(steps * (0.5 + 0.5 * xp.tanh(steps * (0.5 / STEPS))))


def _scale(terms: int) -> float:
    """The power of two that keeps a sum of so many weighted terms at about their own size."""
    return 2.0 ** -round(math.log2(2 * math.sqrt(terms)))
