"""Which portable kernels a problem takes, and with what arguments."""

from __future__ import annotations

import math
from typing import Any

from fa_numba.algorithm.params import ScoreMods
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.helpers.sparse_plan import sparse_tile_lists
from fa_numba.backends.planning.head_dims import why_too_wide
from fa_numba.backends.planning.kernel_params import ceil_div, paged, problem_shape_of, schedule_of, score_mods_of
from fa_numba.backends.planning.kernel_specs import kernel_spec
from fa_numba.backends.planning.report import Report
from fa_numba.backends.portable.configs import COLUMNS, config_for, panels
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor


def unsupported_reason(problem: Problem, card: Card) -> str | None:
    return why_too_wide(problem)


def describe(problem: Problem, card: Card, *, backward: bool, deterministic: bool) -> Report:
    if backward:
        return Report(COLUMNS, config_for(problem.sum_dtype, problem.d, problem.d_v).rows)
    return Report(config_for(problem.sum_dtype, problem.d_v).rows, COLUMNS)


def plan_forward(program: Program, problem: Problem, forward: Forward) -> None:
    builder = "forward:build" if problem.page_table is None else "forward:build_paged"
    _launch(program, problem, score_mods_of(problem), builder, (problem.d_v,), forward.out, forward.lse, by_keys=False)


def plan_backward(program: Program, problem: Problem, backward: Backward) -> None:
    """Launches one kernel for dQ and one for dK and dV, so that no two blocks add to the same result."""
    deltas = helpers.row_deltas(program, problem, backward)
    saved, mods = (backward.dout, backward.lse, deltas), score_mods_of(problem)
    offsets = helpers.key_offsets(program, problem, backward, flagged=False)
    for_dq = backward.dq, offsets and backward.dlse, offsets
    with helpers.mod_gradients(program, backward, mods) as summing:
        _launch(program, problem, summing, "backward:build_dq", (problem.d,), *saved, *for_dq, by_keys=False)
    features = (problem.d, problem.d_v)
    _launch(program, problem, mods, "backward:build_dkv", features, *saved, backward.dk, backward.dv, by_keys=True)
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

    grid, whole = in_tiles(*sums.shape), in_tiles(problem.sequences, problem.heads, problem.n_q, problem.n_k)
    repeats = tuple(every // own for every, own in zip(whole, grid, strict=True))
    saved = (backward.dout, backward.lse, deltas or helpers.row_deltas(program, problem, backward))
    sparse_tiles = sparse_tile_lists(program, problem, config.rows, COLUMNS, by_keys=False)
    rules = (problem_shape_of(problem), score_mods_of(problem), sparse_tiles)
    spec = kernel_spec("portable.dbias:build", config)
    program.launch(spec, math.prod(grid), *rules, problem.q, problem.k, problem.v, *saved, sums, grid, repeats)
    if sums is not dbias:
        helpers.sum_to(program, sums, dbias)


def _launch(
    program: Program,
    problem: Problem,
    mods: ScoreMods,
    builder: str,
    features: tuple[int, ...],
    *tensors: Any,
    by_keys: bool,
) -> None:
    """Launches a block for each tile of queries, or of keys, to sum results of these numbers of `features`."""
    config = config_for(problem.sum_dtype, *features)
    schedule = schedule_of(problem, config.rows, by_keys=by_keys)
    sparse_tiles = sparse_tile_lists(program, problem, config.rows, COLUMNS, by_keys=by_keys)
    rules = (problem_shape_of(problem), mods, schedule, sparse_tiles)
    spec = kernel_spec(f"portable.{builder}", config, *map(panels, features))
    program.launch(
        spec, schedule.work_tiles, *rules, problem.q, paged(problem, problem.k), paged(problem, problem.v), *tensors
    )
