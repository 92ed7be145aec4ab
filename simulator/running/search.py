"""Looks for the schedule that moves the fewest words."""

from collections.abc import Iterator
from typing import Any

from simulator.display import Displayed, Report
from simulator.errors import SramTooSmall, TooLarge
from simulator.model.problem import Window, flag, whole_number
from simulator.running.block_rules import BlockRule
from simulator.running.runs import Run, simulate
from simulator.schedules.catalogue import SCHEDULES, ScheduleLike
from simulator.schedules.families import backward_candidates, forward_candidates


class Ranking(Displayed, list[Run]):
    """A list of runs, least traffic first, that prints as a table."""

    def _report(self) -> Report:
        rows = [["schedule", "blocks", "words moved", "over the bound", "peak", "GFLOP"]]
        for run in self:
            blocks = "{} x {}".format(*run.blocks) if run.blocks else ""
            distance = f"{run.traffic / run.lower_bound:.3f}" if run.lower_bound else "-"
            rows.append([run.schedule, blocks, f"{run.traffic:,}", distance, f"{run.peak:,}", f"{run.flops / 1e9:.4g}"])
        bounds = [f"The lower bound is {run.lower_bound:,.0f} words." for run in self[:1] if run.lower_bound]
        return Report("Schedules for one head, least traffic first", rows, bounds, names_first=True)


def search(
    *,
    n: int,
    d: int,
    sram: int,
    n_k: int | None = None,
    d_v: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    backward: bool = False,
) -> Ranking:
    """Executes many schedules of one head, and returns the runs that fit in `sram` words, least traffic first."""
    options = {"n": n, "n_k": n_k, "causal": causal, "window": window}
    return ranked(flag("backward", backward), d=d, d_v=d if d_v is None else d_v, sram=sram, **options)


def ranked(backward: bool, **options: Any) -> Ranking:
    """`search`, with any of `simulate`'s options but `blocks`."""
    d, d_v, sram = (whole_number(name, options[name]) for name in ("d", "d_v", "sram"))
    runs: dict[tuple[str, int, int], Run] = {}
    too_small, too_large = [], []
    for schedule, blocks in _candidates(backward, d, d_v, sram):
        try:
            run = simulate(schedule, **options, blocks=blocks)
        except SramTooSmall as error:
            too_small.append(error.least)
        except TooLarge as error:
            too_large.append(error)
        else:
            if run.peak <= sram:  # the paper's blocks may overflow
                runs.setdefault((run.schedule, run.traffic, run.peak), run)
    if too_large and not runs:
        raise too_large[0]
    if not runs:
        least = min(too_small)
        raise SramTooSmall(f"sram is {sram:,} words, but no schedule fits in fewer than {least:,}", least)
    return Ranking(sorted(runs.values(), key=lambda run: (run.traffic, run.flops)))


def _candidates(backward: bool, d: int, d_v: int, sram: int) -> Iterator[tuple[ScheduleLike, BlockRule]]:
    for name in SCHEDULES:
        if name.endswith("backward") == backward:
            yield from ((name, "fit"), (name, "paper"))
    for schedule in (backward_candidates if backward else forward_candidates)(d, d_v, sram):
        yield schedule, "fit"
