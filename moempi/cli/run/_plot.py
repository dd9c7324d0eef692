"""A picture of the load by expert and by rank."""

from pathlib import Path
from typing import Any

import numpy as np

from moempi.cli._job import CommandError
from moempi.cli.run._problem import Problem
from moempi.cli.run._report import peak
from moempi.devices._dtypes import HostArray

_MOST_BARS = 256
_PALE = "0.82"


def draw(problem: Problem, owner: HostArray) -> Any:
    """The matplotlib figure. An expert has the colour of its rank."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure: Any = Figure(figsize=(11, 4.4), layout="constrained")
    experts, ranks = figure.subplots(1, 2, width_ratios=(2, 1))
    palette = colormaps["tab10"](np.arange(problem.ranks) % 10)
    load, rows = problem.load, problem.rows
    for axes, noun, wanted, kept, colours in (
        (experts, "expert", load, rows, palette[owner]),
        (ranks, "rank", problem.by_rank(owner, load), problem.by_rank(owner, rows), palette),
    ):
        if (wanted > kept).any():
            _bars(axes, wanted, _PALE, label="dropped")
        _bars(axes, kept, colours if len(kept) <= _MOST_BARS else "C0")
        axes.axhline(kept.mean(), color="black", linewidth=1, linestyle="--", label="mean")
        axes.set_title(f"Busiest {noun}: {peak(kept):.2f} times the mean", fontsize=11)
        axes.set(xlabel=noun, ylabel="rows", xlim=(-0.7, len(kept) - 0.3))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
    if problem.capacity is not None and problem.capacity < load.max():
        experts.axhline(problem.capacity, color="black", linewidth=1, ls=":", label="capacity")
    if not np.array_equal(owner, problem.blocks):
        before = problem.by_rank(problem.blocks, rows)
        ranks.plot(before, "kD", markersize=5, markerfacecolor="white", label="before balancing")
    marks: dict[str, Any] = {}
    for axes in (experts, ranks):
        axes.set_ylim(0, max(axes.get_ylim()[1], 1))
        handles, labels = axes.get_legend_handles_labels()
        marks.update(zip(labels, handles, strict=True))
    figure.legend([*marks.values()], [*marks], loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(problem.routing.source, parse_math=False)
    return figure


def _bars(axes: Any, heights: HostArray, colour: Any, label: str | None = None) -> None:
    if len(heights) <= _MOST_BARS:
        axes.bar(np.arange(len(heights)), heights, color=colour, label=label)
    else:  # Bars would be slow to draw, and thinner than a pixel.
        named = np.flatnonzero(heights)
        axes.vlines(named, 0, heights[named], color=colour, linewidth=1, label=label)


def save_plot(path: Path, problem: Problem, owner: HostArray) -> None:
    try:
        draw(problem, owner).savefig(path, dpi=120)
    except (OSError, RuntimeError) as error:
        raise CommandError(f"cannot write {path}: {error}") from error
