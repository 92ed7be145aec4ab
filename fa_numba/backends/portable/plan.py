"""Which portable kernels a problem takes, and with what arguments."""

from __future__ import annotations

import math
from typing import Any

from fa_numba.algorithm.params import ScoreMods
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.helpers.sparse_plan import sparse_tile_lists
from fa_numba.backends.planning.head_dims import why_too_wide
from fa_numba.backends.planning.kernel_params import ceil_div, paged, problem_shape_of, schedule_of, score_mods_of
from fa_numba.backends.planning.main_kernel import Kernels, MainKernel, Request, kernel_spec
from fa_numba.backends.portable.configs import COLUMNS, config_for, panels
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor


def unsupported_reason(problem: Problem, card: Card, request: Request) -> str | None:
    return why_too_wide(problem)


def configure(problem: Problem, card: Card, request: Request) -> Kernels:
    """The backward pass has one kernel for dK and dV and one for dQ, so that no two blocks add to the same result."""

    def kernel(builder: str, *features: int, by_keys: bool = False) -> MainKernel:
        config = config_for(problem.sum_dtype, *features)
        tile = (COLUMNS, config.rows) if by_keys else (config.rows, COLUMNS)
        return MainKernel(f"portable.{builder}", (config, *map(panels, features)), *tile)

    if request.backward:
        return kernel("backward:build_dkv", problem.d, problem.d_v, by_keys=True), kernel(
            "backward:build_dq", problem.d
        )
    return (kernel("forward:build" if problem.page_table is None else "forward:build_paged", problem.d_v),)


def plan_forward(program: Program, problem: Problem, forward: Forward, kernels: Kernels) -> None:
    _launch(program, problem, score_mods_of(problem), kernels[0], forward.out, forward.lse, by_keys=False)


def plan_backward(program: Program, problem: Problem, backward: Backward, kernels: Kernels) -> None:
    deltas = helpers.row_deltas(program, problem, backward)
    saved, mods = (backward.dout, backward.lse, deltas), score_mods_of(problem)
    offsets = helpers.key_offsets(program, problem, backward, flagged=False)
    for_dq = backward.dq, offsets and backward.dlse, offsets
    with helpers.mod_gradients(program, backward, mods) as summing:
        _launch(program, problem, summing, kernels[1], *saved, *for_dq, by_keys=False)
    _launch(program, problem, mods, kernels[0], *saved, backward.dk, backward.dv, by_keys=True)
    helpers.subtract_key_mean(program, problem, backward, offsets, COLUMNS)
    helpers.sink_gradients(program, problem, backward, deltas)
    bias_gradient(program, problem, backward, deltas)


def bias_gradient(program: Program, problem: Problem, backward: Backward, deltas: Tensor | None = None) -> None:
    """Writes `backward.dbias`, if it is asked for. Any back end may call this, with its `row_deltas` if it has them."""
    if (dbias := backward.dbias) is None:
        return
    config = config_for(problem.sum_dtype, COLUMNS)
    # A bias that lacks a token axis has too few tiles to fill a GPU. So each head keeps its own sums, with that axis
    # folded onto one tile, and a second kernel adds these up.
    sums = dbias
    if dbias.shape[2] < problem.n_q:
        sums = program.scratch((*backward.lse.shape[:2], min(config.rows, problem.n_q), problem.n_k), problem.sum_dtype)
    elif dbias.shape[3] < problem.n_k:
        sums = program.scratch((*backward.lse.shape, min(COLUMNS, problem.n_k)), problem.sum_dtype)

    def in_tiles(batches: int, heads: int, queries: int, keys: int) -> tuple[int, ...]:
        return batches, heads, ceil_div(queries, config.rows), ceil_div(keys, COLUMNS)

    grid, whole = in_tiles(*sums.shape), in_tiles(*problem.scores_shape)
    repeats = tuple(every // own for every, own in zip(whole, grid, strict=True))
    saved = (backward.dout, backward.lse, deltas or helpers.row_deltas(program, problem, backward))
    sparse_tiles = sparse_tile_lists(program, problem, config.rows, COLUMNS, by_keys=False)
    rules = (problem_shape_of(problem), score_mods_of(problem), sparse_tiles)
    spec = kernel_spec("portable.dbias:build", config)
    program.launch(spec, math.prod(grid), *rules, problem.q, problem.k, problem.v, *saved, sums, grid, repeats)
    if sums is not dbias:
        helpers.sum_to(program, sums, dbias)


def _launch(
    program: Program, problem: Problem, mods: ScoreMods, kernel: MainKernel, *tensors: Any, by_keys: bool
) -> None:
    """Launches a block for each tile of queries, or of keys."""
    rows = kernel.keys if by_keys else kernel.queries
    schedule = schedule_of(problem, rows, by_keys=by_keys)
    rules = (
        problem_shape_of(problem),
        mods,
        schedule,
        sparse_tile_lists(program, problem, rows, COLUMNS, by_keys=by_keys),
    )
    inputs = problem.q, paged(problem, problem.k), paged(problem, problem.v)
    program.launch(kernel_spec(kernel.name, *kernel.config), schedule.work_tiles, *rules, *inputs, *tensors)
