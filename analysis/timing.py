"""Time GPU work fairly."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import cupy
import torch

_REST = 0.04  # seconds
_TURN = 8.0  # milliseconds of work to aim for
_SUSTAINED_TURN = 250.0  # milliseconds
_MOST_REPEATS = 20
_CYCLES_TO_QUEUE_A_CALL = 2_000_000  # a millisecond; autograd can take most of one
_SLOW = 10.0  # a contender this many times slower than the fastest is timed only once


def _turn(run: Callable[[], Any], repeats: int) -> float:
    """On the default stream. The card spins while the host queues the calls, so no host time counts."""
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    torch.cuda._sleep(_CYCLES_TO_QUEUE_A_CALL * (repeats + 1))
    run()
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) / repeats


def milliseconds(
    contenders: Mapping[str, Callable[[], Any]], rounds: int = 3, time_turn: Callable[..., float] = _turn
) -> dict[str, float]:
    """The median time of each contender. `time_turn(run, repeats)` gives the time of one of its calls.

    The card slows by 10% or more as it draws power, so whoever ran second would lose. Each turn therefore starts from
    rest, and the order alternates.
    """
    estimates = {name: time_turn(run, 1) for name, run in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name, ms in estimates.items() if ms < _SLOW * min(estimates.values())}
    for turn in range(rounds):
        for name in [*times][:: 1 if turn % 2 else -1]:
            time.sleep(_REST)
            times[name].append(time_turn(contenders[name], min(max(2, round(_TURN / estimates[name])), _MOST_REPEATS)))
    return estimates | {name: statistics.median(own) for name, own in times.items()}


def sustained_milliseconds(contenders: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """The mean time of each contender at the card's power limit. Each has two long turns, with no rest between."""
    repeats = {name: round(_SUSTAINED_TURN / 2 / _turn(run, 1)) for name, run in contenders.items()}
    turns = []
    for name in [*contenders, *reversed([*contenders])]:
        marks = cupy.cuda.Event(), cupy.cuda.Event()
        for mark in marks:  # the first half of a turn lets the clock settle
            for _ in range(repeats[name]):
                contenders[name]()
            mark.record()
        turns.append((name, marks))
    cupy.cuda.Device().synchronize()
    return {
        name: statistics.mean(cupy.cuda.get_elapsed_time(*marks) for own, marks in turns if own == name) / count
        for name, count in repeats.items()
    }


def host_microseconds(run: Callable[[], Any], calls: int = 200, rounds: int = 9) -> float:
    """What a call costs the host. A round is short enough that the queue of launches never fills."""
    times = []
    for _ in range(rounds):
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)
