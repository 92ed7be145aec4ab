"""FlashAttention's tiling in NumPy, for arrays on the host. Memory is linear in the length."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fa_numba.backends.cpu.backward import run_backward
from fa_numba.backends.cpu.cache import rotate_queries, run_append
from fa_numba.backends.cpu.forward import run_forward
from fa_numba.backends.cpu.heads import KEY_TILE, QUERY_TILE
from fa_numba.backends.cpu.memory import Memory
from fa_numba.backends.cpu.support import copy_array, draw_seed, merge, write_dropout_mask
from fa_numba.backends.planning.report import Report
from fa_numba.problem import Append, Problem
from fa_numba.runtime.tensor import Tensor


class Steps:
    """The host's `Program` and `Executable` in one. It is called with an array or a seed for each of `names`."""

    def __init__(self, names: tuple[str, ...]):
        self.names = names
        self.functions: list[Callable[[Memory], None]] = []

    def __call__(self, values: tuple[Any, ...]) -> None:
        memory = Memory(zip(self.names, values, strict=True))
        with np.errstate(all="ignore"):  # as on a GPU: the log of an empty sum is -inf, and a NaN stays a NaN
            for function in self.functions:
                function(memory)


def _planner(function: Callable[..., None]) -> Callable[..., None]:
    return lambda steps, *arguments: steps.functions.append(functools.partial(function, *arguments))


plan_forward = _planner(run_forward)
plan_backward = _planner(run_backward)
plan_merge = _planner(merge)
plan_dropout_mask = _planner(write_dropout_mask)
plan_seed = _planner(draw_seed)
copy = _planner(copy_array)


def plan_append(steps: Steps, problem: Problem, append: Append) -> Tensor:
    """Returns the queries to attend with."""
    _planner(run_append)(steps, problem, append)
    if append.rotary is None:
        return problem.q
    rotated = Tensor.compact("rotated q", problem.dtype, problem.q.shape)
    _planner(rotate_queries)(steps, problem, append.rotary, rotated)
    return rotated


def describe(problem: Problem, card: None, *, backward: bool, deterministic: bool) -> Report:
    return Report(QUERY_TILE, KEY_TILE)
