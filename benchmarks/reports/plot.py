"""A plot of each implementation's speed relative to the fastest paged baseline."""

from __future__ import annotations

from itertools import cycle
from pathlib import Path
from typing import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from benchmarks.harness.results import Results, Row
from benchmarks.reports.console import get_implementation_names, group_rows

INCHES_PER_ROW = 0.24
INCHES_PER_PANEL = 1.3


def draw_panel(axes: Axes, rows: Sequence[Row]) -> None:
    """Plot `rows` on `axes`: relative speeds if every row has a baseline, otherwise times."""
    relative = all(row.find_fastest_baseline() for row in rows)

    def draw_series(label: str, times: Sequence[float | None], **style: object) -> None:
        points = [
            (min(row.get_times("paged").values()) / us if relative else us, row_index)
            for row_index, (row, us) in enumerate(zip(rows, times))
            if us
        ]
        if points:
            axes.scatter(*zip(*points), label=label, **style)

    draw_series("roofline", [row.floor_us for row in rows], marker="|", color="black", s=90)
    markers = cycle("x+1234^v<>sDph")
    for role, color in (("paged", "gray"), ("unpaged", "tan")):
        for name, marker in zip(get_implementation_names(rows, role), markers):
            draw_series(
                name,
                [row.get_times(role).get(name) for row in rows],
                marker=marker,
                color=color,
                s=18,
            )
    for name in get_implementation_names(rows, "ours"):
        draw_series(name, [row.get_times("ours").get(name) for row in rows], zorder=3)

    if relative:
        axes.axvline(1, color="gray", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7) if relative else (1, 3)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("speed relative to the fastest paged baseline" if relative else "microseconds")
    axes.set_yticks(range(len(rows)), [row.workload for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    if axes.collections:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)


def draw_plot(results: Results, path: Path) -> None:
    """Write the plot of `results` to `path`, with one panel for each suite and interface."""
    panels: dict[str, list[Row]] = {}
    for title, rows in group_rows(results.rows).items():
        for row in rows:
            panels.setdefault(
                title if row.find_fastest_baseline() else f"{title}, no baseline", []
            ).append(row)
    heights = [INCHES_PER_PANEL + INCHES_PER_ROW * len(rows) for rows in panels.values()]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), (title, rows) in zip(grid, panels.items()):
        axes.set_title(f"{title} ({results.machine['device']})", fontsize=10)
        draw_panel(axes, rows)
    figure.savefig(path, dpi=110)
