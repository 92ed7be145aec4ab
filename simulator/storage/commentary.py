"""Says in sentences what a sweep's table shows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from simulator.display import number, times
from simulator.units import words

if TYPE_CHECKING:
    from simulator.storage.table import Point, Table

TERMS = "N is the number of tokens, d the head size, and M the words that fit in on-chip SRAM. A word is one number."
_GPU = "H100"


def point_notes(table: Table, symbol: str) -> Iterator[str]:
    """What a search found, or why a point was not counted. Neighbours with one note share a line."""
    for (schedule, note), run in groupby(
        table, lambda point: (point.schedule, point.least_sram is None and point.note)
    ):
        if note:
            values = [number(getattr(point, table.varies)) for point in run]
            yield f"{schedule} at {symbol} = {' to '.join(dict.fromkeys([values[0], values[-1]]))}: {note}"


def has_sloping_standard(table: Table) -> bool:
    """Whether standard attention's slope in M is visibly not the 0 of the theory."""
    is_there = any(point.schedule == "standard" and "probs" in point.by_tensor for point in table)
    return table.varies == "sram" and is_there and (table.slope("standard") or 0) < -0.02


def conclusion(table: Table, symbol: str, counted: list[Point]) -> Iterator[str]:
    """Compares the schedules at one value, or else one schedule's first and last values."""
    by_value: dict[object, list[Point]] = {}
    for point in counted:
        by_value.setdefault(getattr(point, table.varies), []).append(point)
    if rivals := [points for points in by_value.values() if len(points) > 1]:
        on_gpu = words(_GPU, counted[0].dtype)
        points = min(reversed(rivals), key=lambda points: abs(math.log(points[0].sram / on_gpu)))
        least, *others = sorted(points, key=_total)
        other = next((point for point in others if point.schedule.startswith("standard")), others[-1])
        place = f"At {symbol} = {number(getattr(least, table.varies))}"
        if table.varies == "sram" and 2 / 3 < least.sram / on_gpu < 3 / 2:
            place += f", {'' if least.sram == on_gpu else 'about '}the SRAM of an {_GPU}'s multiprocessor"
        yield f"{place}, {least.schedule} moves {times(_total(least), _total(other))} {other.schedule}."
    elif len(own := [point for point in counted if point.schedule == counted[0].schedule]) > 1:
        first, last = (number(getattr(point, table.varies)) for point in (own[0], own[-1]))
        ratio = times(_total(own[-1]), _total(own[0]))
        yield f"At {symbol} = {last}, {own[0].schedule} moves {ratio} at {symbol} = {first}."


def _total(point: Point) -> int:
    return point.total or 0
