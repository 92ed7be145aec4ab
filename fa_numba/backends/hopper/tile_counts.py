"""Counts the tiles that a kernel visits, from which `traffic` predicts its bytes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fa_numba.backends.planning.kernel_params import problem_shape_of
from fa_numba.problem import Problem
from fa_numba.runtime.tensor import Tensor


class Visits(NamedTuple):
    """The counts for one query head. A ragged tile counts only its real rows."""

    work_tiles: int  # tiles of rows that have a step
    steps: int  # tiles of scores
    resident: int  # rows, in those work tiles
    streamed: int  # columns, over all steps


def is_predictable(problem: Problem) -> bool:
    """Whether no option is an array. Some arrays decide which tiles are visited, and reading any is not modelled."""
    if problem.mask_mod or problem.mod_args:
        return False
    return not any(isinstance(value, Tensor) for name, value in vars(problem).items() if name not in ("q", "k", "v"))


def visits_of(problem: Problem, rows: int, columns: int, *, by_keys: bool) -> Visits:
    """What `tile_ranges.tiles_in_window` gives a kernel, for all tiles of rows at once."""
    shape = problem_shape_of(problem)
    shift = (problem.n_k - problem.n_q) * shape.bottom_right
    n_rows, n_columns, lowest, highest = problem.n_q, problem.n_k, shift - shape.left, shift + shape.right
    if by_keys:
        n_rows, n_columns, lowest, highest = n_columns, n_rows, -highest, -lowest
    top = np.arange(0, n_rows, rows, dtype=np.int64)
    bottom = np.minimum(top + rows, n_rows)
    start, stop = np.maximum(top + lowest, 0), np.minimum(bottom + highest, n_columns)
    first, end = start // columns, -(-stop // columns)
    steps = np.maximum(end - first, 1)
    splits = -(-steps // -(-steps // problem.splits))  # that have a step
    each = (splits, steps, splits * (bottom - top), np.minimum(end * columns, n_columns) - first * columns)
    return Visits(*(int(counts[start < stop].sum()) for counts in each))
