"""Draws the three panels of the FlashAttention paper's Figure 2."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from simulator.plots.canvas import colours_for, new_figure
from simulator.theory.paper import Cost, Figure2

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TRAFFIC, _TIME = colours_for(("traffic", "time")).values()


def plot_figure_2(counts: Figure2) -> Figure:
    figure = new_figure(14, 3.9)
    figure.suptitle("FlashAttention's Figure 2, reconstructed. Our times are lower bounds for an A100")
    left, middle, right = figure.subplots(1, 3, width_ratios=(1.6, 1, 1))
    header, *rows = counts.left_rows()
    cells = [
        [name.replace(", ", "\n") for name in header],
        *([cell.replace(">=", "≥") for cell in row] for row in rows),
    ]
    table = left.table(cells, cellLoc="center", bbox=(0, 0.1, 1, 0.8))
    table.auto_set_font_size(False)
    table.set_fontsize(9)
    left.set_title("Forward and backward, N = 1,024")
    left.set_axis_off()
    _draw_costs(middle, counts.by_key_rows, "Forward, N = 1,024", "key rows in a block")
    _draw_costs(right, counts.by_density, "Block-sparse, forward and backward, N = 4,096", "share of live blocks")
    return figure


def _draw_costs(axes: Axes, costs: dict[Any, Cost], title: str, label: str) -> None:
    axes.set(title=title, xlabel=label, xticks=list(costs))
    axes.xaxis.set_major_formatter("{x:g}")
    gigabytes, milliseconds = (
        [getattr(cost, name) for cost in costs.values()] for name in ("gigabytes", "milliseconds")
    )
    for side, heights, unit, style, colour in (
        (axes, gigabytes, "HBM reads + writes (GB)", "o-", _TRAFFIC),
        (axes.twinx(), milliseconds, "least time (ms)", "s--", _TIME),
    ):
        side.plot(list(costs), heights, style, color=colour)
        side.set_ylabel(unit, color=colour)
        side.set_ylim(0, max(heights) * (1.08 if side is axes else 1.4))  # or the two curves would coincide
