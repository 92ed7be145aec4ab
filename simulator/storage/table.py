"""The result of a sweep."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from simulator.running.runs import Traffic
from simulator.theory.fits import fit_exponents

AXES = {"sram": "M", "n": "N", "d": "d", "density": "density"}  # what can vary, and its symbol


@dataclass(frozen=True, kw_only=True)
class Point:
    """One schedule at one setting. If it could not be counted, `note` says why and the counts are None."""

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

    @property
    def traffic(self) -> int | None:
        return None if self.reads is None or self.writes is None else self.reads + self.writes


@dataclass(frozen=True)
class Table:
    """The points of a sweep along `varies`, which is "sram", "n", "d" or "density". Print it, or iterate over it."""

    varies: str
    points: tuple[Point, ...]

    def __iter__(self) -> Iterator[Point]:
        return iter(self.points)

    def __len__(self) -> int:
        return len(self.points)

    @property
    def schedules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(point.schedule for point in self))

    def series(self, schedule: str) -> tuple[list[float], list[int]]:
        """The swept values at which a schedule was counted, in rising order, and its traffic at each."""
        if schedule not in self.schedules:
            raise ValueError(f"the table has no schedule {schedule!r}; it has {', '.join(self.schedules)}")
        counted = sorted((getattr(p, self.varies), p.traffic) for p in self if p.schedule == schedule and p.traffic)
        return [value for value, _ in counted], [traffic for _, traffic in counted]

    def slope(self, schedule: str) -> float | None:
        """The fitted log-log slope of a schedule's traffic, or None with fewer than two points to fit."""
        low, high = fitted_range(self)
        inside = {value: traffic for value, traffic in zip(*self.series(schedule), strict=True) if low <= value <= high}
        return fit_exponents([list(inside)], list(inside.values()))[0] if len(inside) > 1 else None

    def __str__(self) -> str:
        cells = {(getattr(point, self.varies), point.schedule): _cell(point) for point in self}
        rows = [[AXES[self.varies], *self.schedules]]
        rows += [[number(x), *(cells.get((x, name), "") for name in self.schedules)] for x in swept_values(self)]
        notes = []
        slopes = [self.slope(name) for name in self.schedules]
        if any(slope is not None for slope in slopes):
            rows.append(["slope", *("" if slope is None else f"{slope:z.2f}" for slope in slopes)])
            notes.append(describe_fit(self))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join([f"HBM reads + writes in words; {describe_setting(self)}", *lines, *notes])


def swept_values(table: Table) -> list[float]:
    return sorted({getattr(point, table.varies) for point in table})


def fitted_range(table: Table) -> tuple[float, float]:
    """For M, where the law should hold, if three points lie there: lower, the streamed rows matter; higher, Nd does."""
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
        f"{first.block_rule} blocks": first.block_rule != "fit",
    }
    return ", ".join(parts + [text for text, applies in details.items() if applies])


def number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def overflows(point: Point) -> bool:
    return point.peak is not None and point.peak > point.sram


def _cell(point: Point) -> str:
    if point.traffic is None:
        return "too large" if point.least_sram is None else f"needs M>={point.least_sram:,}"
    return f"{point.traffic:,}" + (f" (peak {(point.peak or 0) / point.sram:.2f} M)" if overflows(point) else "")
