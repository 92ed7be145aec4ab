"""The result of a sweep."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from simulator.display import Displayed, Report, number, rounded_count
from simulator.running.runs import Traffic
from simulator.storage.commentary import TERMS, conclusion, has_sloping_standard, point_notes
from simulator.theory.fits import fit_exponents
from simulator.units import word_bytes

AXES = {"sram": "M", "n": "N", "d": "d", "density": "density", "block_rule": "blocks"}  # what can vary: its symbol
UNITS = ("words", "bytes")
BEST = ("best", "best-backward")  # in place of a schedule, these name the first result of a search
_STANDARD_SLOPE = "standard's slope tends to 0: it stores all scores at any M, and only rereads more when M is small."


@dataclass(frozen=True, kw_only=True)
class Point:
    """One schedule at one setting. Counts are words, for one head.

    If it could not be counted, they are None and `note` says why. For a search, `note` names the schedule found.
    """

    schedule: str
    n: int
    n_k: int
    d: int
    d_v: int
    sram: int
    density: float
    causal: bool
    window_left: int | None = None
    window_right: int | None = None
    has_block_mask: bool
    splits: int
    block_rule: str
    query_rows: int | None = None
    key_rows: int | None = None
    reads: int | None = None
    writes: int | None = None
    peak: int | None = None
    hbm_peak: int | None = None
    flops: int | None = None
    by_tensor: dict[str, Traffic] = field(default_factory=dict)
    least_sram: int | None = None
    note: str = ""
    batch: int = 1
    heads: int = 1
    dtype: str = "float16"
    unit: str = "words"

    @property
    def traffic(self) -> int | None:
        return None if self.reads is None or self.writes is None else self.reads + self.writes

    @property
    def total(self) -> int | None:
        """The traffic of all the batch's heads, in `unit`. Tables and plots show this."""
        return None if self.traffic is None else self.traffic * scale_of(self)


@dataclass(frozen=True)
class Table(Displayed):
    """The points of a sweep along `varies`, which is a key of AXES. Print it, or iterate over it."""

    varies: str
    points: tuple[Point, ...]

    def __iter__(self) -> Iterator[Point]:
        return iter(self.points)

    def __len__(self) -> int:
        return len(self.points)

    @property
    def schedules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(point.schedule for point in self))

    def series(self, schedule: str) -> tuple[list[Any], list[int]]:
        """The swept values at which a schedule was counted, in order, and its total traffic at each."""
        if schedule not in self.schedules:
            raise ValueError(f"the table has no schedule {schedule!r}; it has {', '.join(self.schedules)}")
        totals = {getattr(p, self.varies): p.total for p in self if p.schedule == schedule and p.total}
        values = [value for value in swept_values(self) if value in totals]
        return values, [totals[value] for value in values]

    def slope(self, schedule: str) -> float | None:
        """The fitted log-log slope of a schedule's traffic. None along blocks, or with fewer than two points."""
        low, high = fitted_range(self)
        inside = {value: traffic for value, traffic in zip(*self.series(schedule), strict=True) if low <= value <= high}
        if self.varies == "block_rule" or len(inside) < 2:
            return None
        return fit_exponents([list(inside)], list(inside.values()))[0]

    def _report(self) -> Report:
        cells = {(getattr(point, self.varies), point.schedule): _cell(point) for point in self}
        rows = [[AXES[self.varies], *self.schedules]]
        rows += [[number(x), *(cells.get((x, name), "") for name in self.schedules)] for x in swept_values(self)]
        symbol = AXES[self.varies]
        notes = [*point_notes(self, symbol), TERMS]
        slopes = [self.slope(name) for name in self.schedules]
        if any(slope is not None for slope in slopes):
            rows.append(["slope", *("" if slope is None else f"{slope:z.2f}" for slope in slopes)])
            notes.append(f"A slope of s means that traffic grows as {symbol}^s; {describe_fit(self)}.")
        if has_sloping_standard(self):
            notes.append(_STANDARD_SLOPE)
        notes += conclusion(self, symbol, [point for point in self if point.total and not overflows(point)])
        return Report(f"HBM reads + writes in {self.points[0].unit}; {describe_setting(self)}", rows, notes)


def scale_of(point: Point) -> int:
    """What one head's words are multiplied by, to give the amounts that are shown."""
    return point.batch * point.heads * (word_bytes(point.dtype) if point.unit == "bytes" else 1)


def swept_values(table: Table) -> list[Any]:
    """Numbers in rising order, or block rules in the order given."""
    values = dict.fromkeys(getattr(point, table.varies) for point in table)
    return list(values) if table.varies == "block_rule" else sorted(values)


def fitted_range(table: Table) -> tuple[float, float]:
    """The swept values between which slopes are fitted.

    For M this is where the law should hold, if three points lie there. At a smaller M the streamed rows take much of
    the SRAM, and at a larger one the Nd term takes much of the traffic.
    """
    values, first = swept_values(table), table.points[0]
    if table.varies == "sram":
        inputs = min(first.n, first.n_k) * first.d
        for low, high in ((8 * first.d**2, inputs / 16), (first.d**2, inputs)):
            if len(inside := [value for value in values if low <= value <= high]) >= 3:
                return inside[0], inside[-1]
    return values[0], values[-1]


def describe_fit(table: Table) -> str:
    low, high = fitted_range(table)
    return f"slopes fitted over {number(low)} <= {AXES[table.varies]} <= {number(high)}"


def describe_setting(table: Table) -> str:
    """What the sweep holds fixed."""
    first = table.points[0]
    parts = [f"{AXES[name]} = {getattr(first, name):,}" for name in ("n", "d", "sram") if name != table.varies]
    for name, usual in (("n_k", "n"), ("d_v", "d")):
        if any(getattr(point, name) != getattr(point, usual) for point in table):
            parts.append(f"{name} = {getattr(first, name):,}")
    details = {
        "causal": first.causal,
        f"window ({first.window_left}, {first.window_right})": (first.window_left, first.window_right) != (None, None),
        "block mask": first.has_block_mask,
        f"density {first.density:g}": first.density != 1 and table.varies != "density",
        f"{first.block_rule} blocks": first.block_rule != "fit" and table.varies != "block_rule",
        f"batch {first.batch}": first.batch != 1,
        f"{first.heads} heads": first.heads != 1,
        first.dtype: first.unit == "bytes",
    }
    return ", ".join(parts + [text for text, applies in details.items() if applies])


def overflows(point: Point) -> bool:
    return point.peak is not None and point.peak > point.sram


def _cell(point: Point) -> str:
    if point.traffic is None:
        return "too large" if point.least_sram is None else f"needs M>={point.least_sram:,}"
    overflow = f" (peak {(point.peak or 0) / point.sram:.2f} M)" if overflows(point) else ""
    return rounded_count(point.total or 0) + overflow
