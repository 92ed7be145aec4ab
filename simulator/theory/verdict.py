"""The result of `verify`, and how it prints."""

from dataclasses import dataclass
from itertools import groupby

from simulator.display import Report, number, printable
from simulator.storage.table import AXES
from simulator.theory.claims import TOLERANCE, Law
from simulator.theory.limits import Limit


@dataclass(frozen=True)
class Check:
    """One schedule tested against one law. `constant` is the least and greatest traffic / law over the grid."""

    schedule: str
    block_rule: str
    law: str
    exponents: dict[str, float]
    constant: tuple[float, float]
    band: tuple[float, float] | None
    objections: tuple[str, ...]
    is_control: bool
    # At the user's own sizes: the least and greatest share of the traffic that the leading term does not explain.
    lower_order: tuple[float, float] | None = None

    @property
    def passed(self) -> bool:
        return bool(self.objections) == self.is_control


@dataclass(frozen=True)
class Verdict:
    """True if every check passed. Print it for the grids, fits and limits."""

    checks: tuple[Check, ...]
    _laws: tuple[Law, ...]
    _limits: tuple[Limit, ...]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks) and all(limit.passed for limit in self._limits)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = []
        for _, section in groupby(
            zip(self.checks, self._laws, strict=True), lambda both: (both[0].is_control, both[1])
        ):
            checks, laws = zip(*section, strict=True)
            lines += [_claim(checks[0], laws[0]), f"  grid: {_grid(laws[0])}", *map(_line, checks), ""]
        return "\n".join([*lines, *self._notes(), self._conclusion()])

    def _repr_html_(self) -> str:
        rows = [["claim", "grid", "schedule", "blocks", "exponents", "constant", "outcome"]]
        for check, law in zip(self.checks, self._laws, strict=True):
            measured = _exponents(check), _constant(check), _outcome(check)
            rows.append([_claim(check, law), _grid(law), check.schedule, check.block_rule, *measured])
        return Report(self._conclusion(), rows, self._notes()).html()

    def _notes(self) -> list[str]:
        notes = []
        if any(check.lower_order for check in self.checks):
            notes += [
                "Lower-order terms: inputs and results move once whatever M is, and a last, partly filled block still",
                "makes a whole pass. As M nears Nd, these pull the exponents towards N 1, d 1, M 0. Streamed rows also",
                "take SRAM. As M falls towards d^2, that makes the exponents of d and M steeper.",
                "",
            ]
        if self._limits:
            notes.append("Where the law stops, at N = 65,536 and d = 64")
            notes += [f"  {limit.finding}{'' if limit.passed else '  FAILED'}" for limit in self._limits] + [""]
        return notes

    def _conclusion(self) -> str:
        return f"Verdict: {'PASS' if self.passed else 'FAIL'}"


def _claim(check: Check, law: Law) -> str:
    if check.lower_order:
        return f"At your sizes, against {law.formula}: the exponents are shown, and not judged"
    expected = ", ".join(f"{AXES[axis]} {value:g}" for axis, value in law.exponents.items())
    claim = f"{'Negative controls for' if check.is_control else 'Traffic is'} Theta({law.formula})"
    return claim + (f": exponents {expected}, within {TOLERANCE}" if expected else "")


def _grid(law: Law) -> str:
    axes = {AXES[axis]: values for axis, values in law.grid._asdict().items() if (axis, values) != ("density", (1,))}
    return "; ".join(f"{symbol} = {' '.join(map(number, values))}" for symbol, values in axes.items())


def _exponents(check: Check) -> str:
    return "  ".join(f"{AXES[axis]} {value:z6.3f}" for axis, value in check.exponents.items())


def _constant(check: Check) -> str:
    if check.is_control and not check.band:
        return ""
    band = ", band {:.4g} to {:.4g}".format(*check.band) if check.band else ""
    lower_order = ", lower-order terms {:z.0%} to {:z.0%}".format(*check.lower_order) if check.lower_order else ""
    return "constant {:#.4g} to {:#.4g}".format(*check.constant) + band + lower_order


def _outcome(check: Check) -> str:
    passed, failed = ("rejected", "FAILED: not rejected") if check.is_control else ("ok", "FAILED")
    return (passed if check.passed else failed) + (f": {', '.join(check.objections)}" if check.objections else "")


def _line(check: Check) -> str:
    results = "  ".join(filter(None, (_exponents(check), _constant(check), _outcome(check))))
    return f"  {printable(check.schedule):<20} {check.block_rule:<6} {results}"
