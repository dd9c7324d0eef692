"""The flags that several commands have, and argparse types."""

import argparse
import contextlib
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeAlias

from moempi.cli._arrays import DEVICES
from moempi.comm._group import TRANSPORTS

Add: TypeAlias = Callable[..., object]
"""A parser's ``add_argument``."""
DTYPES = ("bfloat16", "float16", "float32", "float64")


def add_device(add: Add) -> None:
    add("--device", choices=DEVICES, default="auto", help="default: the GPU if every rank has one")


def add_transport(add: Add) -> None:
    add("--transport", choices=TRANSPORTS, help="default: MOEMPI_TRANSPORT, or auto")


def add_json(add: Add) -> None:
    add("--json", action="store_true", help="print JSON instead of text")


def add_plot(add: Add, what: str) -> None:
    add("--plot", type=Path, metavar="FILE", help=f"draw {what} in a .png, .svg or .pdf")


def number(kind: type, fits: Callable[[float], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if fits(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"got {text!r}; pass {wanted}")

    return parse


def whole_number(low: int, high: int) -> Callable[[str], int]:
    return number(int, lambda it: low <= it <= high, f"a whole number from {low} to {high:,}")


positive = number(int, lambda it: it > 0, "a whole number from 1 up")
positive_number = number(float, lambda it: 0 < it < math.inf, "a finite number above 0")


def names(known: Collection[str]) -> Callable[[str], list[str]]:
    """A list of them, with commas between."""

    def parse(text: str) -> list[str]:
        given = list(dict.fromkeys(part.strip() for part in text.split(",")))
        for name in given:
            if name not in known:
                raise argparse.ArgumentTypeError(f"got {name!r}; pass any of {', '.join(known)}")
        return given

    return parse
