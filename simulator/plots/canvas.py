"""What the figures share."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

from simulator.storage.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart for colour-blind readers, then enough for every built-in tensor.
_COLOURS = (
    "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9",
    "#882255", "#332288", "#999933", "#444444", "#8C564B", "#AAAAAA", "#F0E442",
    "#117733", "#FFAABB", "#99DDCC", "#AA44FF", "#DDCC99", "#EE2233",
)  # fmt: skip


def new_figure(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def colours_for(names: Sequence[str]) -> dict[str, str]:
    return dict(zip(names, cycle(_COLOURS)))


def require_counts(table: Table) -> None:
    if not isinstance(table, Table):
        raise TypeError(f"expected a table from simulator.sweep or simulator.load, got a {type(table).__name__}")
    if not any(point.traffic for point in table):
        raise ValueError(f"no point could be counted: {table.points[-1].note or 'nothing was moved'}")
