"""Closed forms for the built-in schedules' traffic. They share no code with the machine, so they can check it."""

from typing import NamedTuple

import numpy as np

from simulator.model.masks import Mask
from simulator.running.runs import Run, Traffic
from simulator.schedules.catalogue import is_built_in


class _Visited(NamedTuple):
    """Sums over the visited tiles."""

    key_rows: int
    query_rows: int
    scores: int


def closed_form(run: Run) -> Traffic:
    """Evaluates the formula for a built-in schedule's reads and writes, with the run's sizes and blocks."""
    if not isinstance(run, Run):
        raise TypeError(f"closed_form takes a result of simulator.simulate, got {run!r:.60}")
    schedule, problem, tiling = run._setup
    if not is_built_in(schedule):
        raise ValueError(f"only the built-in schedules have closed forms, and {schedule.name} is not one")
    n, n_k, d, d_v = problem.n, problem.n_k, problem.d, problem.d_v
    w, scores = d + d_v, n * n_k
    query_major = tiling.resident[0], tiling.streamed[1]
    key_major = tiling.streamed[0], tiling.resident[1]
    query_blocks, key_blocks = _ceil(n, query_major[0]), _ceil(n_k, key_major[1])
    # X sums key rows over the tiles of a loop with queries outside; Y sums query rows with keys outside.
    X, query_major_Y, Z = _visited(problem.mask, *query_major)
    Y = _visited(problem.mask, *key_major).query_rows

    match schedule.name:
        case "standard":
            softmax_reads = 1 if n_k + 2 <= problem.sram else 2
            return Traffic(n * d + query_blocks * n_k * w + (softmax_reads + 1) * scores, 2 * scores + n * d_v)
        case "standard-backward":
            softmax_reads = 2 if 2 * n_k + 1 <= problem.sram else 4
            reads = n * d_v + (query_blocks * n_k + key_blocks * n) * w + (softmax_reads + 3) * scores
            return Traffic(reads, 2 * scores + n_k * w + n * d)
        case "flash1":
            return Traffic(n_k * w + Y * (w + 2), (Y + n) * (d_v + 2))
        case "flash2" | "tall":
            return Traffic(n * d + X * w, n * (d_v + 1))
        case "split-kv":
            tiles = _ceil(n_k, query_major[1])
            splits = _ceil(tiles, _ceil(tiles, problem.splits))
            return Traffic(splits * n * (w + 1) + X * w, (splits + 1) * n * (d_v + 1))
        case "rabe-staats":
            return Traffic(query_major_Y * (w + 2) + X * w, query_major_Y * (d_v + 2) + n * d_v)
        case "small-cache":
            return Traffic(query_major_Y * d + X * w + n + _ceil(d_v, query_major[1]) * Z, Z + n + n * d_v)
        case "flash1-backward":
            return Traffic(n_k * w + Y * (2 * w + 2), (Y + n) * d + 2 * n_k * w)
        case "flash2-backward":
            return Traffic(2 * n * d_v + n_k * w + Y * (w + d + 2), n + (Y + n) * d + n_k * w)
        case "atomic-backward":
            return Traffic(2 * n * d_v + n_k * w + Y * (w + 2) + n * d, n + (Y + n) * d + n_k * w)
        case "two-pass-backward":
            return Traffic(2 * n * d_v + (n_k + X) * w + (n + Y) * (w + 2), n + n_k * w + n * d)
    raise AssertionError(f"{schedule.name} has no closed form")


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def _visited(mask: Mask, query_rows: int, key_rows: int) -> _Visited:
    n, n_k = mask.shape
    if mask.hides_nothing:
        return _Visited(_ceil(n, query_rows) * n_k, _ceil(n_k, key_rows) * n, n * n_k)
    first_key = np.arange(0, n_k, key_rows)
    last_key = np.minimum(first_key + key_rows, n_k) - 1
    grid = mask.grid_for((query_rows, key_rows))
    X = Y = Z = 0
    for first_query in range(0, n, query_rows):
        last_query = min(first_query + query_rows, n) - 1
        visited = np.ones(len(first_key), bool)
        if mask.lowest is not None:
            visited &= last_key - first_query >= mask.lowest
        if mask.highest is not None:
            visited &= first_key - last_query <= mask.highest
        if grid is not None:
            height, width = grid.block_size
            live_before = np.append(0, grid.live[first_query // height : last_query // height + 1].any(0).cumsum())
            visited &= live_before[last_key // width + 1] > live_before[first_key // width]
        rows, keys = last_query - first_query + 1, int((last_key - first_key + 1)[visited].sum())
        X, Y, Z = X + keys, Y + rows * int(visited.sum()), Z + rows * keys
    return _Visited(X, Y, Z)
