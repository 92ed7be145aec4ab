"""A forward pass whose output is too wide for one accumulator works on half of V's features at a time.

That computes the scores twice. In return a block keeps twice the queries that it could with all of their output, and so
reads a quarter less from the L2 cache, which is what limits such heads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fa_numba.backends.planning.head_dims import MAX_ACCUMULATOR_COLUMNS, head_dims_of
from fa_numba.problem import Forward, Problem
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor


def value_slices(problem: Problem) -> list[Problem]:
    """The problem of each slice. The first is the widest."""
    if problem.d_v <= MAX_ACCUMULATOR_COLUMNS:
        return [problem]
    return [replace(problem, v=half) for half in _halves(problem, problem.v)]


def for_each_value_slice(plan_forward: Callable[..., None]) -> Callable[..., None]:
    """Extends a back end's `plan_forward` to wide values, with a launch for each slice. Both write the same LSE."""

    @functools.wraps(plan_forward)
    def plan(program: Program, problem: Problem, forward: Forward, *others: Any) -> None:
        slices = value_slices(problem)
        outs = _halves(problem, forward.out) if len(slices) > 1 else [forward.out]
        for sliced, out in zip(slices, outs, strict=True):
            plan_forward(program, sliced, Forward(out, forward.lse), *others)

    return plan


def _halves(problem: Problem, tensor: Tensor) -> list[Tensor]:
    middle = head_dims_of(problem).d_v // 2
    return [tensor.slice(3, 0, middle), tensor.slice(3, middle, problem.d_v)]
