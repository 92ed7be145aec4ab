"""Plans the portable kernels over chosen keys."""

from __future__ import annotations

import math

import numpy as np

from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.helpers.atomic_sums import atomic_sums
from fa_numba.backends.helpers.configs import WARPS
from fa_numba.backends.planning.head_dims import head_dims_of
from fa_numba.backends.planning.kernel_params import (
    ceil_div,
    key_lists_of,
    knows_row_sums,
    lse_or_placeholder,
    paged,
    problem_shape_of,
    score_mods_of,
)
from fa_numba.backends.planning.main_kernel import Kernels, MainKernel, Request, kernel_spec
from fa_numba.backends.portable.plan import unsupported_reason as unsupported_reason
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program


def configure(problem: Problem, card: Card, request: Request) -> Kernels:
    if request.backward:
        return (MainKernel("portable.chosen:build_backward", (*head_dims_of(problem), knows_row_sums(problem)), 1, 1),)
    return (MainKernel("portable.chosen:build_forward", head_dims_of(problem), 1, 1),)


def plan_forward(program: Program, problem: Problem, forward: Forward, kernels: Kernels) -> None:
    inputs = problem.q, paged(problem, problem.k), paged(problem, problem.v)
    results = forward.out, lse_or_placeholder(problem, forward)
    _launch(program, problem, kernels, score_mods_of(problem), *inputs, *results)


def plan_backward(program: Program, problem: Problem, backward: Backward, kernels: Kernels) -> None:
    deltas = helpers.row_deltas(program, problem, backward)
    inputs, saved = (problem.q, problem.k, problem.v), (backward.dout, backward.lse, backward.dlse, deltas)
    with (
        atomic_sums(program, backward.dk, np.float64, head_dims_of(problem).d) as dk,
        atomic_sums(program, backward.dv, np.float64, head_dims_of(problem).d_v) as dv,
        helpers.mod_gradients(program, backward, score_mods_of(problem)) as mods,
    ):
        _launch(program, problem, kernels, mods, inputs, saved, (backward.dq, dk, dv))
    helpers.sink_gradients(program, problem, backward, deltas)


def _launch(program: Program, problem: Problem, kernels: Kernels, mods: object, *arrays: object) -> None:
    (kernel,), blocks = kernels, ceil_div(math.prod(problem.q.shape[:3]), WARPS)
    rules = problem_shape_of(problem), mods, key_lists_of(problem)
    program.launch(kernel_spec(kernel.name, *kernel.config), blocks, *rules, *arrays)
