"""What to measure on: the presets, and the flags that change them."""

import argparse
import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from moempi.cli._job import CommandError
from moempi.cli._options import DTYPES, add_device, add_json, add_transport, names, number, positive


class Workload(NamedTuple):
    """One rank's share of a layer's input."""

    tokens: int
    width: int
    experts: int
    topk: int
    dtype: str = "bfloat16"
    skew: float | None = 0.0
    """The exponent of the experts' Zipf popularity, or None for the shipped routing."""

    @property
    def row_bytes(self) -> int:
        return self.width * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        routing = "the shipped routing" if self.skew is None else f"skew {self.skew:g}"
        return (
            f"{self.tokens} x {self.width} {self.dtype} a rank, "
            f"top-{self.topk} of {self.experts}, {routing}"
        )


PRESETS = {
    "granite": Workload(4096, 1024, 32, 8, skew=None),
    "deepseek": Workload(4096, 7168, 256, 8),
    "mixtral": Workload(4096, 4096, 8, 2),
    "decode": Workload(128, 7168, 256, 8),
}
SWEPT = ("tokens", "width", "experts", "topk")


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that every measuring tool has."""
    add = parser.add_argument
    add("--preset", choices=PRESETS, default="granite", help="the shape (default: granite)")
    meanings = ("tokens a rank", "columns a token", "experts over all ranks", "experts a token")
    for name, meaning in zip(SWEPT, meanings, strict=True):
        add(f"--{name}", type=_sizes, metavar="N[,N...]", help=f"{meaning}; a list sweeps")
    add("--dtype", choices=DTYPES, help="default: bfloat16")
    add("--skew", type=_skew, help="popularity falls as 1 / place**SKEW; 0 is uniform")
    add_device(add)
    add_transport(add)
    add_json(add)


def add_timing_arguments(parser: argparse.ArgumentParser, rows: Collection[str]) -> None:
    add = parser.add_argument
    add("--rows", type=names(rows), metavar="NAME[,NAME...]", help=f"any of {', '.join(rows)}")
    add("--repeats", type=positive, default=11, metavar="N", help="samples a row (default: 11)")


def workloads(args: argparse.Namespace) -> list[Workload]:
    """Every combination of the sizes that the flags list."""
    preset = PRESETS[args.preset]
    skew = preset.skew if args.skew is None else args.skew
    if skew is None and (args.experts or args.topk):
        skew = 0.0
    sizes = [getattr(args, name) or [getattr(preset, name)] for name in SWEPT]
    if max(sizes[3]) > min(sizes[2]):
        message = f"--topk is {max(sizes[3])}, but --experts is {min(sizes[2])}; pass at most that"
        raise CommandError(message)
    return [
        Workload(tokens, width, experts, topk, args.dtype or preset.dtype, skew)
        for tokens, width, experts, topk in itertools.product(*sizes)
    ]


def _sizes(text: str) -> list[int]:
    return list(dict.fromkeys(positive(part) for part in text.split(",")))


_skew = number(float, lambda it: 0 <= it < math.inf, "a finite number from 0 up")
