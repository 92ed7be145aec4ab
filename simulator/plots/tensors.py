"""Plots each tensor's share of the traffic."""

from __future__ import annotations

from typing import TYPE_CHECKING

from simulator.display import number, printable
from simulator.plots.canvas import AS_TEXT, add_legend, axes_for, colours_for, figure_of, require_counts
from simulator.storage.table import AXES, Point, Table, describe_setting, swept_values

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_tensors(table: Table, at: float | str | None = None, *, ax: Axes | None = None) -> Figure:
    """Plots each schedule's traffic split by tensor, at one swept value: by default the middle one."""
    points = points_at(table, at)
    colours = colours_for(list(dict.fromkeys(name for point in points for name in point.by_tensor)))
    axes = axes_for(ax, 9.5, 1.9 + 0.5 * len(points))
    axes.set(xlim=(0, 100), xlabel="share of the schedule's traffic (%); hatched parts are writes")
    value = getattr(points[0], table.varies)
    axes.set_title(f"Traffic by tensor: {AXES[table.varies]} = {number(value)}, {describe_setting(table)}")
    handles = {}
    for row, point in enumerate(points):
        left = 0.0
        for name, words in point.by_tensor.items():
            reads, writes = (100 * count / (point.traffic or 1) for count in words)
            handles[name] = axes.barh(row, reads, left=left, color=colours[name], lw=0)[0]
            axes.barh(row, writes, left=left + reads, color=colours[name], hatch="//", edgecolor="white", lw=0)
            if reads + writes > 1.2 * len(name) + 2:  # wide enough for its name
                box = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}
                axes.text(left + (reads + writes) / 2, row, name, ha="center", va="center", bbox=box)
            left += reads + writes
    axes.set_yticks(range(len(points)), [f"{printable(p.schedule)}\n{p.total:,} {p.unit}" for p in points], **AS_TEXT)
    axes.invert_yaxis()
    entries = [(bar, name) for name, bar in handles.items()]
    place = "outside lower center" if ax is None else "best"
    add_legend(ax or figure_of(axes), entries, loc=place, ncols=9 if len(handles) < 10 else 7)
    return figure_of(axes)


def points_at(table: Table, at: float | str | None) -> list[Point]:
    """The counted points at a swept value. The default is the middle of those where most schedules were counted."""
    require_counts(table)
    counted = {x: [p for p in table if getattr(p, table.varies) == x and p.traffic] for x in swept_values(table)}
    if at is None:
        most = max(map(len, counted.values()))
        fullest = [value for value, points in counted.items() if len(points) == most]
        at = fullest[len(fullest) // 2]
    if not counted.get(at):
        choices = " ".join(str(value) for value, points in counted.items() if points)
        raise ValueError(f"nothing was counted at {table.varies} = {at}; choose from {choices}")
    return counted[at]
