"""Results as text."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from moempi.cli._text import Columns, Row, duration, headed_table
from moempi.cli.bench._workload import Workload


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:.1f}"


TIME_COLUMNS: Columns = {"time": ("seconds", duration), "spread": ("spread", "{:.0%}".format)}


def workload_of(row: Row) -> Workload:
    return Workload(*(row[name] for name in Workload._fields))


def heading(run: Mapping[str, Any]) -> str:
    return (
        f"{run['hardware']}; ranks: {run['ranks']}; threads a rank: {run['threads']}; "
        f"transport: {run['transport']}; {run['mpi']}"
    )


def report(
    run: Mapping[str, Any], rows: Sequence[Row], columns: Columns, text: Collection[str], raw: bool
) -> str:
    """A run as JSON, or as a table for each workload."""
    if raw:
        return json.dumps({**run, "rows": rows}, indent=2)
    parts = [heading(run)]
    for workload in dict.fromkeys(map(workload_of, rows)):
        own = [row for row in rows if workload_of(row) == workload]
        parts.append(f"{workload}\n{headed_table(own, columns, text)}")
    return "\n\n".join(parts)
