"""A run as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moempi.cli._pictures import save_plot
from moempi.cli._text import Row, duration
from moempi.cli.bench._layer import ONE_TOKEN_ROWS
from moempi.cli.bench._report import workload_of
from moempi.cli.bench._workload import SWEPT


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """Curves if one size was swept, and otherwise a bar for each row."""
    from matplotlib.figure import Figure

    sized = [row for row in rows if row["name"] not in ONE_TOKEN_ROWS] or rows
    swept = [name for name in SWEPT if len({row[name] for row in sized}) > 1]
    figure = Figure(layout="constrained")
    if len(swept) == 1:
        _curves(figure, sized, swept[0])
    else:
        _bars(figure, rows, swept)
    figure.suptitle(f"{title}\n{'first: ' if swept else ''}{workload_of(sized[0])}", fontsize=10)
    save_plot(figure, path)


def _bars(figure: Any, rows: Sequence[Row], swept: Sequence[str]) -> None:
    figure.set_size_inches(9, 1.8 + 0.34 * len(rows))
    axes, places = figure.subplots(), range(len(rows))
    speeds = [row["gb_per_s"] for row in rows]
    copies = [row["bytes"] / row["copy_seconds"] / 1e9 for row in rows]
    axes.barh(places, copies, 0.8, color="0.85", label="a copy of as many bytes")
    axes.barh(places, speeds, 0.45, label="moempi")
    for place, row, end in zip(places, rows, map(max, speeds, copies), strict=True):
        label = f"  {duration(row['seconds'])}, {row['over_copy']:.2f} x copy"
        axes.text(end, place, label, va="center", fontsize=8)
    names = [", ".join([row["name"], *(f"{row[it]} {it}" for it in swept)]) for row in rows]
    axes.set_yticks(places, names)
    axes.set(xlabel="GB/s, read plus written", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlim(0, 1.3 * max(speeds + copies))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)


def _curves(figure: Any, rows: Sequence[Row], size: str) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    figure.set_size_inches(11, 4.8)
    times, ratios = figure.subplots(1, 2)
    for index, name in enumerate(dict.fromkeys(row["name"] for row in rows)):
        own = sorted((row for row in rows if row["name"] == name), key=lambda row: row[size])
        sizes, style = [row[size] for row in own], f"C{index % 10}{'os^v'[index // 10]}-"
        times.plot(sizes, [row["seconds"] * 1e3 for row in own], style, label=name)
        ratios.plot(sizes, [row["over_copy"] for row in own], style)
    ratios.axhline(1, color="0.5", linestyle="--", linewidth=1)
    ticks = sorted({row[size] for row in rows})
    for axes, label in ((times, "time (ms)"), (ratios, "time over a copy of as many bytes")):
        axes.set(xscale="log", yscale="log", xlabel=size, ylabel=label)
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=20))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
