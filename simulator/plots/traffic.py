"""The main plot: traffic along the swept axis, on log scales."""

from __future__ import annotations

from typing import TYPE_CHECKING

from simulator.plots.canvas import colours_for, new_figure, require_counts
from simulator.storage.table import Point, Table, describe_fit, describe_setting, overflows, swept_values
from simulator.theory.formulas import compulsory_traffic, forward_lower_bound

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_AXIS_LABELS = {
    "sram": "SRAM size M (words)",
    "n": "sequence length N",
    "d": "head dimension d",
    "density": "share of live blocks",
}
_MOST_MARKERS = 40


def plot(table: Table) -> Figure:
    """HBM traffic for each schedule with its fitted slope, over the compulsory traffic and the lower bound."""
    require_counts(table)
    figure = new_figure(9.5, 5.2)
    axes = figure.add_subplot(yscale="log", xlabel=_AXIS_LABELS[table.varies], ylabel="HBM reads + writes (words)")
    axes.set_xscale("log", base=2)
    axes.set_title(f"HBM traffic of attention: {describe_setting(table)}")
    axes.grid(color="0.9")
    _draw_schedules(axes, table)
    _draw_floors(axes, table)
    if table.varies == "sram":
        _mark_range(axes, table.points[0])
    has_slopes = len(swept_values(table)) > 1
    title = describe_fit(table).replace("<=", "≤").replace(" over ", " over\n") if has_slopes else None
    figure.legend(loc="outside right center", frameon=False, title=title, alignment="left", labelspacing=0.7)
    return figure


def _draw_schedules(axes: Axes, table: Table) -> None:
    # Traffic changes only when a block count does, so a finely sampled sweep of M is a staircase.
    many = len(swept_values(table)) > _MOST_MARKERS
    style = "steps-post" if many and table.varies == "sram" else "default"
    for name, colour in colours_for(table.schedules).items():
        values, traffic = table.series(name)
        slope = table.slope(name)
        remark = ": not counted" if not values else "" if slope is None else f": slope {slope:z.2f}".replace("-", "−")
        axes.plot(values, traffic, color=colour, marker="" if many else "o", ms=4, ds=style, label=name + remark)
    if over := [(getattr(point, table.varies), point.traffic) for point in table if overflows(point)]:
        axes.plot(*zip(*over, strict=True), "x", color="black", ms=2.5 if many else 7, label="blocks overflow SRAM")


def _draw_floors(axes: Axes, table: Table) -> None:
    first = table.points[0]
    sparse = first.has_block_mask or any(point.density < 1 for point in table)
    if sparse or (first.window_left, first.window_right) != (None, None):
        return  # some inputs may never be needed
    at = {getattr(point, table.varies): point for point in table}
    values = swept_values(table)
    sizes = [(at[value].n, at[value].n_k, at[value].d, at[value].d_v) for value in values]
    directions = {"dout" in point.by_tensor for point in table if point.traffic}
    for backward in sorted(directions):
        floor = [compulsory_traffic(*size, backward=backward) for size in sizes]
        label = f"compulsory{', backward' * backward}:\ninputs and results once"
        axes.plot(values, floor, color="0.35", ls="-." if backward else ":", label=label)
    if not first.causal and False in directions:
        bound = [forward_lower_bound(*size, at[value].sram) for size, value in zip(sizes, values, strict=True)]
        label = "lower bound (proof sketch):\ndense forward, ordinary dot\nproducts, each score once"
        axes.plot(values, bound, color="black", ls="--", lw=1, label=label)


def _mark_range(axes: Axes, point: Point) -> None:
    left, right = axes.get_xlim()
    landmarks = {"d": point.d, "d²": point.d**2, "Nd": point.n * point.d}
    axes.axvspan(landmarks["d"], landmarks["Nd"], color="#FFF6DD", zorder=0, label="the theorem's range,\nd ≤ M ≤ Nd")
    for name, sram in landmarks.items():
        if left <= sram <= right:
            axes.axvline(sram, color="#C9B370", lw=0.8, zorder=1)
            axes.annotate(
                f"M = {name}", (sram, 1), (3, -12), xycoords=("data", "axes fraction"), textcoords="offset points"
            )
    axes.set_xlim(left, right)
    axes.margins(y=0.09)
