"""Looks for the schedule that moves the fewest words."""

from collections.abc import Iterator
from typing import Any

from simulator.display import Displayed, Report, rounded_count, times
from simulator.errors import SramTooSmall, TooLarge
from simulator.model.problem import Window, flag, whole_number
from simulator.running.block_rules import BlockRule
from simulator.running.runs import Run, simulate
from simulator.schedules.catalogue import SCHEDULES, ScheduleLike
from simulator.schedules.families import backward_candidates, forward_candidates
from simulator.storage.commentary import TERMS


class Ranking(Displayed, list[Run]):
    """A list of runs, least traffic first. It prints as a table, with the best blocks for each schedule."""

    def _report(self, top: int | None = None) -> Report:
        best: dict[str, Run] = {}
        for run in self:
            best.setdefault(run.schedule, run)
        rows = [["schedule", "blocks", "words moved", "over the bound", "peak", "GFLOP"]]
        for run in [*best.values()][:top]:
            blocks, moved = "{} x {}".format(*run.blocks) if run.blocks else "", rounded_count(run.traffic)
            distance = f"{run.traffic / run.lower_bound:.3f}" if run.lower_bound else "-"
            rows.append([run.schedule, blocks, moved, distance, f"{run.peak:,}", f"{run.flops / 1e9:.4g}"])
        if not self:
            return Report("No schedules", rows)
        first, at = self[0], self[0]._setup.problem
        sizes = f"N = {at.n:,}, d = {at.d}, M = {at.sram:,}" + f", n_k = {at.n_k:,}" * (at.n_k != at.n)
        sizes += f", d_v = {at.d_v}" * (at.d_v != at.d) + ", masked" * (not at.mask.hides_nothing)
        notes = [TERMS, "Blocks are query rows x key rows. A resident block stays in SRAM, and peak is the most held."]
        if first.lower_bound:
            notes.append(f"No schedule can move fewer than {rounded_count(first.lower_bound)} words: the lower bound.")
        standard = best.get("standard-backward" if first.is_backward else "standard")
        saving = f", {times(first.traffic, standard.traffic)} standard attention" if standard else ""
        notes.append(f'The best, "{first.schedule}", moves {rounded_count(first.traffic)} words{saving}.')
        return Report(f"Schedules for one head, least HBM traffic first; {sizes}", rows, notes, names_first=True)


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
