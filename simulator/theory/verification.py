"""Fits the counts to each claim, and gives a verdict."""

from dataclasses import dataclass
from itertools import groupby
from numbers import Real

from simulator.model.problem import pair
from simulator.running.block_rules import BlockRule, check_block_rule, rule_name
from simulator.running.runs import simulate
from simulator.schedules.catalogue import ScheduleLike, find_schedule, is_built_in
from simulator.storage.table import AXES, number
from simulator.theory.claims import CLAIMS, FLASH, TOLERANCE, Claim, Law
from simulator.theory.fits import fit_exponents
from simulator.theory.formulas import closed_form
from simulator.theory.limits import Limit, measure_limits


@dataclass(frozen=True)
class Check:
    """One schedule held to one law. `constant` is the least and greatest traffic / law over the grid."""

    schedule: str
    block_rule: str
    law: str
    exponents: dict[str, float]
    constant: tuple[float, float]
    band: tuple[float, float] | None
    objections: tuple[str, ...]
    is_control: bool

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
        sections = groupby(zip(self.checks, self._laws, strict=True), lambda both: (both[0].is_control, both[1]))
        for (is_control, law), section in sections:
            lines += [*_heading(law, is_control), *(_line(check) for check, _ in section), ""]
        if self._limits:
            lines.append("Where the law stops, at N = 65,536 and d = 64")
            lines += [f"  {limit.finding}{'' if limit.passed else '  FAILED'}" for limit in self._limits] + [""]
        return "\n".join([*lines, f"Verdict: {'PASS' if self.passed else 'FAIL'}"])


def verify(
    schedule: ScheduleLike | None = None, *, blocks: BlockRule = "fit", band: tuple[float, float] | None = None
) -> Verdict:
    """Tests the papers' claims, the negative controls and the law's limits.

    Given a schedule, tests only that it moves Theta(N^2 d^2 / M) words, with a constant inside `band` if there is one.
    """
    if schedule is None:
        if blocks != "fit" or band is not None:
            raise ValueError("blocks and band go with a schedule; the built-in claims fix their own")
        claims, limits = CLAIMS, measure_limits()
        return Verdict(tuple(map(judge, claims)), tuple(claim.law for claim in claims), limits)
    if band is not None:
        low, high = band = pair("band", band, "(lowest, highest)")
        if not (isinstance(low, Real) and isinstance(high, Real) and float(low) <= float(high)):
            raise ValueError(f"band must be two numbers, the lower first, got {band}")
    return Verdict((judge(Claim(schedule, FLASH, band, check_block_rule(blocks))),), (FLASH,), ())


def judge(claim: Claim) -> Check:
    schedule, law, settings = find_schedule(claim.schedule), claim.law, claim.law.grid.settings()
    runs = [simulate(schedule, **setting._asdict(), blocks=claim.blocks) for setting in settings]
    traffic = [run.traffic for run in runs]
    if not all(traffic):
        raise ValueError(f"{schedule.name} moves nothing, so there is nothing to fit")
    fitted = (
        fit_exponents([[getattr(at, axis) for at in settings] for axis in law.exponents], traffic)
        if law.exponents
        else ()
    )
    exponents = dict(zip(law.exponents, fitted, strict=True))
    constants = [words / law.term(setting) for words, setting in zip(traffic, settings, strict=True)]

    objections = [
        f"exponent of {AXES[axis]}" for axis, value in exponents.items() if abs(value - law.exponents[axis]) > TOLERANCE
    ]
    if claim.band is not None and not claim.band[0] <= min(constants) <= max(constants) <= claim.band[1]:
        objections.append("constant")
    if not claim.is_control:  # a control must fall to the fit itself
        if any(run.peak > setting.sram for run, setting in zip(runs, settings, strict=True)):
            objections.append("overflows SRAM")
        if is_built_in(schedule) and any(closed_form(run) != (run.reads, run.writes) for run in runs):
            objections.append("differs from its closed form")
    return Check(
        schedule=schedule.name,
        block_rule=rule_name(claim.blocks),
        law=law.formula,
        exponents=exponents,
        constant=(min(constants), max(constants)),
        band=claim.band,
        objections=tuple(objections),
        is_control=claim.is_control,
    )


def _heading(law: Law, is_control: bool) -> list[str]:
    expected = ", ".join(f"{AXES[axis]} {value:g}" for axis, value in law.exponents.items())
    axes = {AXES[axis]: values for axis, values in law.grid._asdict().items() if values != (1.0,)}
    return [
        f"{'Negative controls for' if is_control else 'Traffic is'} Theta({law.formula})"
        + (f": exponents {expected}, within {TOLERANCE}" if expected else ""),
        "  grid: " + "; ".join(f"{symbol} = {' '.join(map(number, values))}" for symbol, values in axes.items()),
    ]


def _line(check: Check) -> str:
    exponents = "".join(f"{AXES[axis]} {value:z6.3f}  " for axis, value in check.exponents.items())
    constant = "constant {:#.4g} to {:#.4g}".format(*check.constant) if check.band or not check.is_control else ""
    band = ", band {:.4g} to {:.4g}  ".format(*check.band) if check.band else "  " * bool(constant)
    if check.is_control:
        outcome = "rejected" if check.passed else "FAILED: not rejected"
    else:
        outcome = "ok" if check.passed else "FAILED"
    reasons = f": {', '.join(check.objections)}" if check.objections else ""
    return f"  {check.schedule:<21}{check.block_rule:<7}{exponents}{constant}{band}{outcome}{reasons}"
