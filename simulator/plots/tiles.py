"""Plots the order in which schedules visit and skip the tiles of the score matrix."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING, Any

from simulator.display import printable
from simulator.errors import TooLarge
from simulator.model.blocks import count_blocks
from simulator.model.loops import ExecutionMode
from simulator.model.machine import Visit
from simulator.plots.canvas import AS_TEXT, axes_for, figure_of, new_figure
from simulator.running.runs import Run, execute

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_DRAWN_STEPS = 50_000
_MOST_COLUMNS = 4
_MOST_NUMBERED = 12  # tiles along a side
_MOST_OUTLINED = 48

_Box = tuple[int, int, int, int]  # first query, end of queries, first key, end of keys


def plot_tiles(*runs: Run, ax: Axes | Iterable[Axes] | None = None) -> Figure:
    """Draws a panel for each pass of each run. Tiles are coloured in order of visit, and skipped ones are grey."""
    if not runs or not all(isinstance(run, Run) for run in runs):
        raise TypeError("plot_tiles takes one or more results of simulator.simulate")
    panels = []
    for run in runs:
        passes = _passes(run)
        titles = [run.schedule + (f", pass {count + 1}" if len(passes) > 1 else "") for count in range(len(passes))]
        panels += [(title, run, boxes) for title, boxes in zip(titles, passes, strict=True)]
    all_axes = _axes_for(len(panels), ax)
    for axes, (title, run, boxes) in zip(all_axes, panels, strict=True):
        axes.set(xlabel="keys", ylabel="queries", facecolor="0.88")
        axes.set_title(f"{printable(title)}: {len(boxes):,} tiles", fontsize="medium", **AS_TEXT)
        tiles = _draw(axes, boxes, *run._setup.problem.mask.shape)
    bar = axes.figure.colorbar(tiles, ax=all_axes, label="order of visit; grey is skipped", aspect=25)
    bar.set_ticks([0, 1], labels=["first", "last"])
    return figure_of(axes)


def _axes_for(panels: int, ax: Axes | Iterable[Axes] | None) -> list[Axes]:
    if ax is None:
        rows = count_blocks(panels, _MOST_COLUMNS)
        columns = count_blocks(panels, rows)
        figure = new_figure(3 * columns + 0.9, 3.2 * rows)
        return [figure.add_subplot(rows, columns, place + 1) for place in range(panels)]
    given = [axes_for(axes, 0, 0) for axes in (ax if isinstance(ax, Iterable) else [ax])]
    if len(given) != panels:
        raise ValueError(f"ax must have {panels} axes, one for each pass of each run, got {len(given)}")
    return given


def _passes(run: Run) -> list[list[_Box]]:
    steps = execute(run._setup, ExecutionMode.EXTRAPOLATE, enforce=False)._memory.tally["steps"]
    if steps > MAX_DRAWN_STEPS:
        raise TooLarge(
            f"{run.schedule} takes {steps:,} steps, and a picture's limit is {MAX_DRAWN_STEPS:,}: "
            "use a smaller n or larger blocks"
        )
    visits: list[Visit] = []
    execute(run._setup, ExecutionMode.EVERY_TILE, enforce=False, visits=visits)
    return [
        list(dict.fromkeys((i.start, i.stop, j.start, j.stop) for _, i, j in one_pass))
        for _, one_pass in groupby(visits, lambda visit: visit.loop)
    ] or [[]]


def _draw(axes: Axes, boxes: list[_Box], n: int, n_k: int) -> Any:
    from matplotlib.collections import PolyCollection

    side = max((max(n / (bottom - top), n_k / (right - left)) for top, bottom, left, right in boxes[:1]), default=0)
    corners = [[(left, top), (right, top), (right, bottom), (left, bottom)] for top, bottom, left, right in boxes]
    order = [count / max(1, len(boxes) - 1) for count in range(len(boxes))]
    outlined = side <= _MOST_OUTLINED
    tiles = PolyCollection(corners, array=order, clim=(0, 1), edgecolors="white", linewidths=0.6 * outlined)
    tiles.set(antialiased=outlined, rasterized=not outlined)
    axes.add_collection(tiles)
    axes.set(xlim=(0, n_k), ylim=(n, 0))
    if side <= _MOST_NUMBERED:
        for count, (top, bottom, left, right) in enumerate(boxes):
            colour = "white" if order[count] < 0.6 else "black"
            axes.text(
                (left + right) / 2, (top + bottom) / 2, str(count + 1), ha="center", va="center", c=colour, size=7
            )
    return tiles
