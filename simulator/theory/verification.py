"""Tests each claim: the schedule must compute attention, and its counts must fit the law."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from numbers import Real
from typing import Any

from simulator.errors import TooLarge
from simulator.model.problem import pair, whole_number
from simulator.running.block_rules import BlockRule, check_block_rule, rule_name
from simulator.running.runs import Run, simulate
from simulator.schedules.catalogue import Schedule, ScheduleLike, find_schedule, is_built_in
from simulator.storage.table import AXES
from simulator.theory.claims import CLAIMS, FLASH, TOLERANCE, Claim, Grid
from simulator.theory.correctness import wrong_results
from simulator.theory.fits import fit_exponents
from simulator.theory.formulas import closed_form
from simulator.theory.limits import measure_limits
from simulator.theory.verdict import Check, Verdict

MAX_GRID_POINTS = 1000
_USUAL_SIZES = {"n": 8192, "d": 128, "sram": 116_736}  # for those that the user leaves out; M is an H100's

Sizes = int | Iterable[int] | None


def verify(
    schedule: ScheduleLike | None = None,
    *,
    blocks: BlockRule = "fit",
    band: tuple[float, float] | None = None,
    n: Sizes = None,
    d: Sizes = None,
    sram: Sizes = None,
    progress: Callable[[int, int], object] | None = None,
) -> Verdict:
    """Tests the papers' claims, the negative controls and the law's limits.

    Given a schedule, tests only that it computes attention and moves Theta(N^2 d^2 / M) words, with a constant inside
    `band` if there is one. Given any of `n`, `d` and `sram`, tests only that law, and then measures it at those sizes.
    """
    given = {name: sizes for name, sizes in (("n", n), ("d", d), ("sram", sram)) if sizes is not None}
    own_law = replace(FLASH, grid=_own_grid(_USUAL_SIZES | given)) if given else None
    if schedule is not None:
        claims = [Claim(schedule, FLASH, _check_band(band), check_block_rule(blocks))]
    elif blocks != "fit" or band is not None:
        raise ValueError("blocks and band go with a schedule; the built-in claims fix their own")
    elif own_law:
        claims = [claim for claim in CLAIMS if claim.law is FLASH and claim.blocks == "fit" and not claim.is_control]
    else:
        claims = list(CLAIMS)

    checks, own_checks = [], []
    for claim in claims:
        checks.append(judge(claim))
        if own_law:
            own_checks.append(_at_own_sizes(replace(claim, law=own_law, band=None), min(checks[-1].constant)))
        if progress is not None:
            progress(len(checks), len(claims))
    laws = [claim.law for claim in claims] + ([own_law] * len(claims) if own_law else [])
    return Verdict((*checks, *own_checks), tuple(laws), measure_limits() if schedule is None and not given else ())


def judge(claim: Claim) -> Check:
    """Tests one claim. A control must be rejected by its exponents or its constant, so nothing else counts for it."""
    schedule = find_schedule(claim.schedule)
    wrong = () if claim.is_control else _wrong_results(schedule, claim.blocks)
    check = _measure(claim)
    misfits = [
        f"exponent of {AXES[axis]}"
        for axis, value in check.exponents.items()
        if abs(value - claim.law.exponents[axis]) > TOLERANCE
    ]
    if claim.band is not None and not claim.band[0] <= check.constant[0] <= check.constant[1] <= claim.band[1]:
        misfits.append("constant")
    return replace(check, objections=(*wrong, *misfits, *check.objections))


def _at_own_sizes(claim: Claim, leading_constant: float) -> Check:
    check = _measure(claim)
    least, greatest = (1 - leading_constant / constant for constant in check.constant)
    return replace(check, lower_order=(least, greatest))


def _measure(claim: Claim) -> Check:
    """Counts the schedule at every point of the grid and fits its exponents. Objects only to impossible counts."""
    schedule, law, settings = find_schedule(claim.schedule), claim.law, claim.law.grid.settings()
    runs = [simulate(schedule, **setting._asdict(), blocks=claim.blocks) for setting in settings]
    traffic = [run.traffic for run in runs]
    if not all(traffic):
        raise ValueError(f"{schedule.name} moves nothing, so there is nothing to fit")
    axes = [[getattr(at, axis) for at in settings] for axis in law.exponents]
    constants = [words / law.term(setting) for words, setting in zip(traffic, settings, strict=True)]
    return Check(
        schedule=schedule.name,
        block_rule=rule_name(claim.blocks),
        law=law.formula,
        exponents=dict(zip(law.exponents, fit_exponents(axes, traffic) if axes else (), strict=True)),
        constant=(min(constants), max(constants)),
        band=claim.band,
        objections=() if claim.is_control else tuple(dict.fromkeys(each for run in runs for each in _faults(run))),
        is_control=claim.is_control,
    )


def _faults(run: Run) -> Iterator[str]:
    schedule, problem, _ = run._setup
    if run.peak > problem.sram:
        yield "overflows SRAM"
    elif run.lower_bound and run.traffic < run.lower_bound:
        yield "under the lower bound"
    if problem.mask.hides_nothing and run.flops < (8 if run.is_backward else 4) * problem.n**2 * problem.d:
        yield "too few FLOPs"
    if is_built_in(schedule) and closed_form(run) != (run.reads, run.writes):
        yield "differs from its closed form"


def _wrong_results(schedule: Schedule, rule: BlockRule) -> tuple[str, ...]:
    return _wrong_built_in(schedule, rule) if is_built_in(schedule) else tuple(wrong_results(schedule, rule))


@lru_cache  # several claims share a schedule
def _wrong_built_in(schedule: Schedule, rule: BlockRule) -> tuple[str, ...]:
    return tuple(wrong_results(schedule, rule))


def _check_band(band: Any) -> tuple[float, float] | None:
    if band is None:
        return None
    low, high = pair("band", band, "(lowest, highest)")
    if not (isinstance(low, Real) and isinstance(high, Real) and float(low) <= float(high)):
        raise ValueError(f"band must be two numbers, the lower first, got {band}")
    return float(low), float(high)


def _own_grid(sizes: dict[str, Any]) -> Grid:
    """An exponent needs several values, so a single one is joined by its half and its double."""
    axes = {}
    for name, given in sizes.items():
        listed = (
            islice(given, MAX_GRID_POINTS) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        values = sorted({whole_number(name, value) for value in listed})
        if not values:
            raise ValueError(f"{name} is an empty list")
        axes[name] = tuple(values if len(values) > 1 else sorted({max(1, values[0] // 2), values[0], 2 * values[0]}))
    if len(axes["n"]) * len(axes["d"]) * len(axes["sram"]) > MAX_GRID_POINTS:
        raise TooLarge(f"the grid has too many points: the limit is {MAX_GRID_POINTS:,}")
    return Grid(**axes)
