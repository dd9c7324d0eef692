"""Declare kernels, assemble their source, choose their grids and launch them."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from importlib import resources
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast

from moempi.devices._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from moempi.devices.cuda._buffer import DeviceArray
from moempi.devices.cuda._runtime import Dim, Kernel, Runtime, Value

WARP = 32
THREADS = 256
BLOCK = (THREADS,)
"""The block of kernels that take any."""

Argument: TypeAlias = DeviceArray | Value
_Plan = TypeVar("_Plan", bound=Callable[..., Any])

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


class Launch(Protocol):
    def __call__(self, variant: Variant, blocks: int, block: Dim, *arguments: Argument) -> None:
        """Queue a kernel on a one-dimensional grid, unless that is empty."""


def launcher(runtime: Runtime) -> Launch:
    """The function that launches kernels on a runtime, and compiles them when first asked."""
    kernels: dict[Variant, Kernel] = {}

    def launch(variant: Variant, blocks: int, block: Dim, *arguments: Any) -> None:
        if blocks:
            kernel = kernels.get(variant)
            if kernel is None:
                source = translation_unit(variant.file)
                kernel = kernels[variant] = runtime.kernel(source, variant.name)
            values: list[Value] = []
            for it in arguments:
                values.append(it.address if type(it) is DeviceArray else it)
            kernel((blocks,), block, values)

    return launch


class Tuning(NamedTuple):
    """The launch parameters that decide speed. None of them changes a result."""

    busy_teams: int = 2048
    """Rows are cut finer until there are this many pieces: about 16 warps a multiprocessor."""
    move_depth: int = 4
    """The most vectors that a thread copies at once: 1, 2 or 4."""
    reduce_depth: int = 2
    """The most vectors that a thread sums at once: 1 or 2."""
    gradient_slots: int = 4
    """The most slots for which a warp loads a token's gradient once: 1, 2 or 4."""
    max_blocks: int = 1 << 20
    """Kernels loop over what a grid of this size leaves."""
    one_block_slots: int = 2048
    """Up to here, the further steps of one block should sort faster than a second launch."""
    max_chunks: int = 128
    """A sort's blocks, about one a multiprocessor. Each reads the counts of all before it."""


_tunings = [Tuning()]
_plan_caches: list[Any] = []


def tuning() -> Tuning:
    """The parameters in force. Read them only in a ``planned`` function."""
    return _tunings[-1]


def planned(plan: _Plan) -> _Plan:
    """Cache a function that works a launch out from shapes, dtypes and the tuning."""
    _plan_caches.append(functools.lru_cache(maxsize=4096)(plan))
    return cast(_Plan, _plan_caches[-1])


@contextlib.contextmanager
def tuned(**changes: int) -> Iterator[None]:
    """Launch with other parameters for a block, in all threads."""
    _tunings.append(tuning()._replace(**changes))
    try:
        _forget_plans()
        yield
    finally:
        _tunings.pop()
        _forget_plans()


def _forget_plans() -> None:
    for cache in _plan_caches:
        cache.cache_clear()


@planned
def blocks_for(items: int, per_block: int = THREADS) -> int:
    """The grid of a kernel that strides over its items; 0 if there are none."""
    return min(-(-items // per_block), tuning().max_blocks)


@functools.cache
def id_code(dtype: DType) -> int:
    """An integer dtype as ``load_id`` takes it."""
    return dtype.itemsize if dtype.kind == "u" else -dtype.itemsize


@functools.cache
def float_words(dtype: DType) -> int:
    """How kernels tell float32 from float64 at run time."""
    return dtype.itemsize // 4


@functools.lru_cache(maxsize=256)
def vector_width(*multiples: int) -> int:
    """The widest access, of 1 to 16 bytes, that divides some addresses and byte counts."""
    bits = 16
    for multiple in multiples:
        bits |= multiple
    return bits & -bits
