"""Chooses block sizes. "fit" tries sizes on the machine, so it works for any schedule."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from simulator.errors import SramTooSmall
from simulator.model.loops import ExecutionMode
from simulator.model.machine import Machine, Tiling
from simulator.model.masks import Mask
from simulator.model.problem import Problem, pair, whole_number
from simulator.schedules.catalogue import Schedule

BlockRule = str | tuple[int, int]

_FORMS = "'fit', 'paper' or (query rows, key rows)"


def check_block_rule(blocks: Any) -> BlockRule:
    if isinstance(blocks, str):
        if blocks not in ("fit", "paper"):
            raise ValueError(f"blocks must be {_FORMS}, got {blocks!r}")
        return blocks
    query_rows, key_rows = pair("blocks", blocks, _FORMS)
    return whole_number("blocks' query rows", query_rows), whole_number("blocks' key rows", key_rows)


def rule_name(rule: BlockRule) -> str:
    return rule if isinstance(rule, str) else f"{rule[0]}x{rule[1]}"


def rule_from_name(name: str) -> BlockRule:
    if rows := re.fullmatch(r"(\d+)\s*x\s*(\d+)", name):
        return check_block_rule((int(rows[1]), int(rows[2])))
    if name not in ("fit", "paper"):
        raise ValueError(f"blocks must be fit, paper, or query rows x key rows such as 128x64, got {name!r}")
    return name


def choose_tiling(schedule: Schedule, problem: Problem, rule: BlockRule) -> Tiling:
    if rule == "fit":
        # Sized without the mask, so that masking changes which tiles are visited and nothing else.
        return _fit(schedule, replace(problem, mask=Mask(problem.mask.shape)))
    rows = schedule.paper_blocks(problem.sram, problem.d) if isinstance(rule, str) else rule
    return Tiling(rows, rows)


def too_small(schedule: Schedule, problem: Problem, least: int, rule: BlockRule) -> SramTooSmall:
    blocks = "" if isinstance(rule, str) else f" in blocks of {rule[0]} x {rule[1]}"
    return SramTooSmall(
        f"sram is {problem.sram:,} words, but {schedule.name} at d = {problem.d}{blocks} needs at least {least:,}",
        least,
    )


def _fit(schedule: Schedule, problem: Problem) -> Tiling:
    def tiling(query_rows: int, key_rows: int) -> Tiling:
        if schedule.keys_per_query:
            rows = min(query_rows, problem.n), schedule.keys_per_query * query_rows
            return Tiling(rows, rows)
        streamed = schedule.streamed_rows or max(1, problem.d // 8)
        return Tiling((query_rows, key_rows), (streamed, streamed))

    def peak(query_rows: int = 1, key_rows: int = 1, sram: int = problem.sram) -> int:
        machine = Machine(replace(problem, sram=sram), tiling(query_rows, key_rows), ExecutionMode.PROBE, enforce=False)
        schedule.program(machine)
        return machine._memory.sram.peak

    smallest = peak()
    if smallest > problem.sram:
        # With more room a schedule may take a path that holds less, so its peak here is only an upper bound.
        sizes = range(problem.sram + 1, smallest)
        least = sizes.start + bisect_left(sizes, True, key=lambda sram: peak(sram=sram) <= sram)
        raise too_small(schedule, problem, least, "fit")
    if schedule.keys_per_query:
        return tiling(_largest(peak, problem.sram, max(problem.n, problem.n_k, problem.d, problem.d_v)), 1)
    query_rows = _largest(peak, problem.sram, problem.n)
    key_rows = _largest(lambda rows: peak(1, rows), problem.sram, problem.n_k)
    if peak(query_rows, key_rows) > problem.sram:  # the schedule holds a resident block of each side at once
        query_rows = key_rows = _largest(lambda rows: peak(rows, rows), problem.sram, max(query_rows, key_rows))
    return tiling(query_rows, key_rows)


def _largest(peak: Callable[[int], int], sram: int, most: int) -> int:
    """The most rows whose peak is within `sram`, given that one row's is."""
    at_most = peak(most)
    if at_most <= sram:
        return most
    # A peak is nearly always linear in the rows, so two probes of the slope usually save the bisection.
    slope = at_most - peak(most - 1)
    if slope > 0:
        guess = max(1, most + (sram - at_most) // slope)
        if peak(guess) <= sram < peak(guess + 1):
            return guess
    return bisect_left(range(1, most), True, key=lambda rows: peak(rows) > sram)
