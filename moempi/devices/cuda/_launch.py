"""Declare kernels, assemble their source, and choose their grids."""

import functools
import re
from importlib import resources
from typing import NamedTuple

from moempi.devices._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType

WARP = 32
THREADS = 256
"""The block size of kernels that take any."""
MAX_BLOCKS = 1 << 20
"""Kernels loop over what a grid of this size leaves."""

FORMATS = {FLOAT16: "Float16", BFLOAT16: "BFloat16", FLOAT32: "Float32", FLOAT64: "Float64"}
"""The types in ``floats.cuh``."""

_DIRECTIVE = re.compile(r'^#(?:include "(.+)"|pragma once)$', re.MULTILINE)


class Variant(NamedTuple):
    """A kernel with its template arguments."""

    file: str
    name: str


VARIANTS: list[Variant] = []
"""Every variant that the modules imported so far can launch."""


def declare(file: str, name: str) -> Variant:
    """Name a kernel in one of this package's ``.cu`` files. It is compiled when first launched."""
    variant = Variant(file, name)
    VARIANTS.append(variant)
    return variant


def declare_formats(file: str, name: str) -> dict[DType, Variant]:
    """Name a kernel whose one template argument is a summable format."""
    return {dtype: declare(file, f"{name}<{format}>") for dtype, format in FORMATS.items()}


@functools.cache
def translation_unit(file: str) -> str:
    """A ``.cu`` file with each header written out where it is first included."""
    included = set()

    def expand(name: str | None) -> str:
        if name is None or name in included:
            return ""
        included.add(name)
        text = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
        return _DIRECTIVE.sub(lambda directive: expand(directive[1]), text)

    return expand(file)


def blocks_for(items: int, per_block: int = THREADS) -> int:
    """The grid of a kernel that strides over its items; 0 if there are none."""
    return min(-(-items // per_block), MAX_BLOCKS)


def id_code(dtype: DType) -> int:
    """An integer dtype as ``load_id`` takes it."""
    return dtype.itemsize if dtype.kind == "u" else -dtype.itemsize


def float_words(dtype: DType) -> int:
    """How kernels tell float32 from float64 at run time."""
    return dtype.itemsize // 4


def vector_width(*multiples: int) -> int:
    """The widest access, of 1 to 16 bytes, that divides some addresses and byte counts."""
    bits = 16
    for multiple in multiples:
        bits |= multiple
    return bits & -bits
