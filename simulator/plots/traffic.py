"""Plots traffic against the swept setting, on log scales."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from simulator.display import printable
from simulator.plots.canvas import add_legend, axes_for, colours_for, figure_of, require_counts
from simulator.storage.commentary import has_sloping_standard
from simulator.storage.table import (
    BEST,
    Point,
    Table,
    describe_fit,
    describe_setting,
    overflows,
    scale_of,
    swept_values,
)
from simulator.theory.bounds import compulsory_traffic, lower_bound
from simulator.units import words

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_AXIS_LABELS = {
    "sram": "on-chip SRAM size M (words; a word is one number)",
    "n": "sequence length N",
    "d": "head dimension d",
    "density": "share of live blocks",
    "block_rule": "blocks (query rows x key rows)",
}
_MOST_MARKERS = 40
_MARKED_GPUS = ("T4", "A100", "H100")  # the other presets lie between these, too close to label

_Entries = Iterator[tuple[Any, str]]  # of the legend


def plot(table: Table, *, ax: Axes | None = None) -> Figure:
    """Plots each schedule's traffic and fitted slope, with the compulsory traffic, the lower bound and N²d²/M."""
    require_counts(table)
    axes = axes_for(ax, 9.5, 5.2)
    axes.set(yscale="log", xlabel=_AXIS_LABELS[table.varies], ylabel=f"HBM reads + writes ({table.points[0].unit})")
    if table.varies == "block_rule":
        axes.xaxis.update_units(swept_values(table))  # in the table's order, even where the first schedule has gaps
    else:
        axes.set_xscale("log", base=2)
    axes.set_title(f"HBM traffic of attention: {describe_setting(table)}")
    axes.grid(color="0.9")
    entries = [*_draw_schedules(axes, table), *_draw_references(axes, table)]
    if table.varies == "sram":
        entries += _mark_sizes(axes, table.points[0])
    has_slopes = any(table.slope(name) is not None for name in table.schedules)
    title = describe_fit(table).replace("<=", "≤").replace(" over ", " over\n") if has_slopes else None
    place: dict[str, Any] = (
        {"loc": "outside right center", "labelspacing": 0.7} if ax is None else {"fontsize": "small"}
    )
    add_legend(ax or figure_of(axes), entries, title=title, alignment="left", **place)
    return figure_of(axes)


def _draw_schedules(axes: Axes, table: Table) -> _Entries:
    # Traffic changes only when a block count does, so a finely sampled sweep of M is a staircase.
    many = len(swept_values(table)) > _MOST_MARKERS
    steps = "steps-post" if many and table.varies == "sram" else "default"
    for name, colour in colours_for(table.schedules).items():
        values, traffic = table.series(name)
        slope = table.slope(name)
        remark = ": not counted" if not values else "" if slope is None else f": slope {slope:z.2f}".replace("-", "−")
        if name == "standard" and has_sloping_standard(table):
            remark += ",\ntending to 0 once a row\nof scores fits, M > N"
        style: dict[str, Any] = {"color": colour, "marker": "" if many else "o", "ms": 4}
        if name in BEST and len(values) > 1:  # a wide, pale line under the curves that it is the envelope of
            style = {"color": "black", "alpha": 0.22, "lw": 7, "zorder": 1.9}
        yield axes.plot(values, traffic, ds=steps, **style)[0], printable(name) + remark
    if over := [(getattr(point, table.varies), point.total) for point in table if overflows(point)]:
        yield axes.plot(*zip(*over, strict=True), "x", color="black", ms=2.5 if many else 7)[0], "blocks overflow SRAM"


def _draw_references(axes: Axes, table: Table) -> _Entries:
    first = table.points[0]
    sparse = first.has_block_mask or any(point.density < 1 for point in table)
    if sparse or (first.window_left, first.window_right) != (None, None):
        return  # some inputs may never be needed
    at = {getattr(point, table.varies): point for point in table}
    values, scale = swept_values(table), scale_of(first)
    sizes = [(at[value].n, at[value].n_k, at[value].d, at[value].d_v, at[value].sram) for value in values]
    for backward in sorted({"dout" in point.by_tensor for point in table if point.traffic}):
        floor = [scale * compulsory_traffic(*size[:4], backward=backward) for size in sizes]
        (line,) = axes.plot(values, floor, color="0.35", ls="-." if backward else ":")
        yield line, f"compulsory{', backward' * backward}:\ninputs and results once"
        if not first.causal:
            bound = [scale * lower_bound(*size, backward=backward) for size in sizes]
            (line,) = axes.plot(values, bound, color="black", dashes=(9, 3) if backward else (4, 2), lw=1)
            yield line, f"lower bound{', backward' * backward}\n(proof sketch)"
    law = [scale * n * n_k * d * d / sram for n, n_k, d, _, sram in sizes]
    bottom, _ = axes.get_ylim()
    yield axes.plot(values, law, color="0.6", lw=1)[0], "N²d²/M: the law's shape,\nwithout its constant factor"
    axes.set_ylim(bottom=max(axes.get_ylim()[0], bottom / 8))  # beyond M = Nd the law falls far below the counts


def _mark_sizes(axes: Axes, point: Point) -> _Entries:
    """Shades the theorem's range of M, and marks the shared memory of some GPUs."""
    left, right = axes.get_xlim()
    landmarks = {"d": point.d, "d²": point.d**2, "Nd": point.n * point.d}
    yield axes.axvspan(landmarks["d"], landmarks["Nd"], color="#FFF6DD", zorder=0), "the theorem's range,\nd ≤ M ≤ Nd"
    place: dict[str, Any] = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points"}
    for name, sram in landmarks.items():
        if left <= sram <= right:
            axes.axvline(sram, color="#C9B370", lw=0.8, zorder=1)
            axes.annotate(f"M = {name}", (sram, 1), (3, -12), **place)
    ticks = []
    for name in _MARKED_GPUS:
        if left <= (sram := words(name, point.dtype)) <= right:
            ticks.append(axes.axvline(sram, ymax=0.025, color="#8C564B"))
            axes.annotate(name, (sram, 0.025), (1, 3), rotation=90, ha="center", size=8, color="#8C564B", **place)
    if ticks:
        yield ticks[0], f"a GPU's shared memory,\nin {point.dtype}"
    axes.set_xlim(left, right)
    axes.set_ylim(top=2 * axes.get_ylim()[1])  # room for the labels
