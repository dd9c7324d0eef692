"""Results as text."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from moempi.cli.bench._workload import Workload

Row: TypeAlias = dict[str, Any]
Columns: TypeAlias = Mapping[str, tuple[str, Callable[[Any], str]]]
"""Each column's heading, the key of its values, and how to write one."""


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.3f} s"


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:.1f}"


TIME_COLUMNS: Columns = {"time": ("seconds", duration), "spread": ("spread", "{:.0%}".format)}
decimal = "{:.2f}".format


def workload_of(row: Row) -> Workload:
    return Workload(*(row[name] for name in Workload._fields))


def heading(run: Mapping[str, Any]) -> str:
    return (
        f"{run['hardware']}; ranks: {run['ranks']}; threads a rank: {run['threads']}; "
        f"transport: {run['transport']}; {run['mpi']}"
    )


def table(rows: Sequence[Row], columns: Columns, text: Iterable[str] = ()) -> str:
    """Aligned columns, less the empty ones. Those that ``text`` names are set to the left."""
    cells = []
    for title, (key, write) in columns.items():
        values = ["" if row.get(key) is None else write(row[key]) for row in rows]
        if any(values):
            width = max(map(len, [title, *values]))
            align = str.ljust if title in text else str.rjust
            cells.append([align(value, width) for value in (title, *values)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*cells, strict=True))


def report(
    run: Mapping[str, Any], rows: Sequence[Row], columns: Columns, text: Iterable[str], raw: bool
) -> str:
    """A run as JSON, or as a table for each workload."""
    if raw:
        return json.dumps({**run, "rows": rows}, indent=2)
    parts = [heading(run)]
    for workload in dict.fromkeys(map(workload_of, rows)):
        own = [row for row in rows if workload_of(row) == workload]
        parts.append(f"{workload}\n{table(own, columns, text)}")
    return "\n\n".join(parts)
