"""A forward pass whose output is too wide for one accumulator works on half of V's features at a time.

That computes the scores twice. In return a block keeps twice the queries that it could with all of their output, and so
reads a quarter less from the L2 cache, which is what limits such heads.
"""

from __future__ import annotations

from dataclasses import replace

from fa_numba.backends.planning.head_dims import MAX_ACCUMULATOR_COLUMNS, head_dims_of
from fa_numba.problem import Problem
from fa_numba.runtime.tensor import Tensor


def value_slices(problem: Problem) -> list[Problem]:
    """The problem of each slice. The first is the widest."""
    if problem.d_v <= MAX_ACCUMULATOR_COLUMNS:
        return [problem]
    return [replace(problem, v=half) for half in _halves(problem, problem.v)]


def output_slices(problem: Problem, out: Tensor) -> list[Tensor]:
    """The part of the output that each of `value_slices` makes."""
    return [out] if problem.d_v <= MAX_ACCUMULATOR_COLUMNS else _halves(problem, out)


def _halves(problem: Problem, tensor: Tensor) -> list[Tensor]:
    middle = head_dims_of(problem).d_v // 2
    return [tensor.slice(3, 0, middle), tensor.slice(3, middle, problem.d_v)]
