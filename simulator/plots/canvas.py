"""Colours, axes and legends that the plots share."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

from simulator.storage.table import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart for colour-blind readers, then enough for every built-in tensor.
_COLOURS = (
    "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9",
    "#882255", "#332288", "#999933", "#444444", "#8C564B", "#AAAAAA", "#F0E442",
    "#117733", "#FFAABB", "#99DDCC", "#AA44FF", "#DDCC99", "#EE2233",
)  # fmt: skip


AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # for labels that hold a user's names


def new_figure(width: float, height: float) -> Figure:
    from simulator.plots.figure import SimulatorFigure

    return SimulatorFigure(figsize=(width, height), layout="constrained")


def axes_for(ax: Axes | None, width: float, height: float) -> Axes:
    """The caller's axes, or those of a new figure of this size."""
    from matplotlib.axes import Axes

    if ax is not None and not isinstance(ax, Axes):
        raise TypeError(f"ax must be a Matplotlib Axes, got a {type(ax).__name__}")
    return new_figure(width, height).add_subplot() if ax is None else ax


def figure_of(axes: Axes) -> Figure:
    return axes.figure.figure  # type: ignore[return-value]  # the root, if the axes are in a subfigure


def add_legend(owner: Axes | Figure, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """Adds a legend of (artist, label). Labels are set afterwards, or Matplotlib would drop any that starts with _."""
    legend = owner.legend([artist for artist, _ in entries], ["?"] * len(entries), frameon=False, **options)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, **AS_TEXT)


def colours_for(names: Sequence[str]) -> dict[str, str]:
    return dict(zip(names, cycle(_COLOURS)))


def require_counts(table: Table) -> None:
    if not isinstance(table, Table):
        raise TypeError(f"expected a table from simulator.sweep or simulator.load, got a {type(table).__name__}")
    if not any(point.traffic for point in table):
        raise ValueError(f"no point could be counted: {table.points[-1].note or 'nothing was moved'}")
