"""Read the commands' options, and lay out what they print."""

import argparse
import math
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata


def whole_number(low: int, high: int) -> Callable[[str], int]:
    """An argparse type."""

    def parse(text: str) -> int:
        try:
            if low <= int(text) <= high:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high:,}")

    return parse


def positive_number(text: str) -> float:
    """An argparse type."""
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number above 0")


def version_of(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def counted(count: int, noun: str) -> str:
    """``1 rank``, or ``4 ranks``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def runs(numbers: Iterable[int]) -> str:
    """Such as ``0-3,8``."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)


def table(rows: Sequence[Sequence[str]], align: str) -> str:
    """Lines of cells, with a ``<`` or ``>`` in ``align`` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(align, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
