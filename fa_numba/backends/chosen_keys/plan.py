"""Which calls over chosen keys the tensor cores take, and their launches."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fa_numba.backends.chosen_keys import configs
from fa_numba.backends.chosen_keys.params import (
    ALLOCATE,
    COUNT,
    PLACE,
    BackwardParams,
    ByKeys,
    ByKeysConfig,
    InverseLists,
)
from fa_numba.backends.few_queries.configs import LEAST_SPLIT, LEAST_TO_SPLIT, STATISTICS_BLOCK, traits_of
from fa_numba.backends.few_queries.params import Config, Params, SplitSchedule
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.helpers.atomic_sums import atomic_sums
from fa_numba.backends.helpers.configs import THREADS, WARPS
from fa_numba.backends.helpers.merge_plan import partial_outputs, plan_merge_splits
from fa_numba.backends.planning.kernel_params import (
    ceil_div,
    divisor_of,
    even_schedule,
    key_lists_of,
    lse_or_placeholder,
    paged,
    placeholder,
    problem_shape_of,
    tile_count,
    tile_score_mods_of,
)
from fa_numba.backends.planning.main_kernel import Division, Kernels, MainKernel, Request, kernel_spec
from fa_numba.backends.planning.mma_traits import why_unsupported
from fa_numba.hardware.constants import WARPGROUP_ROWS
from fa_numba.problem import MAX_SPLITS, Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program
from fa_numba.runtime.symbolic import cast


def unsupported_reason(problem: Problem, card: Card, request: Request) -> str | None:
    if problem.dtype.itemsize != 2:
        return f"it takes key_indices with float16 or bfloat16, not {problem.dtype.name}"
    if reason := why_unsupported(problem, card):
        return reason
    if not (configs.backward_config if request.backward else configs.forward_config)(problem, card):
        return f"the {card.name} has too little shared memory for head sizes of {problem.d} and {problem.d_v}"
    return None


def configure(problem: Problem, card: Card, request: Request) -> Kernels:
    if request.backward and (by_keys := configs.by_keys_config(problem, card)):
        return (MainKernel("chosen_keys.backward_by_keys:build", by_keys, WARPGROUP_ROWS, WARPGROUP_ROWS),)
    if request.backward and (backward := configs.backward_config(problem, card)):
        return (MainKernel("chosen_keys.backward:build", backward, backward.rows, backward.keys),)
    if not request.backward and (config := configs.forward_config(problem, card)):
        division = Division(splits=_splits(problem, card, config))
        return (MainKernel("chosen_keys.forward:build", config, config.rows, config.keys, division),)
    return ()


def plan_forward(program: Program, problem: Problem, forward: Forward, kernels: Kernels) -> None:
    (kernel,), splits = kernels, kernels[0].division.splits
    unpacked, merges = replace(problem, cu_seqlens_q=None), splits > 1  # packed sequences share one batch entry
    partials = partial_outputs(program, unpacked, problem.n_q, unpacked.sequences * splits * merges)
    row_tiles = ceil_div(problem.group, kernel.config.rows)
    schedule = SplitSchedule(0, 0, row_tiles, divisor_of(problem.group), 1, divisor_of(splits), 0, 0)
    rules = problem_shape_of(problem), *tile_score_mods_of(problem), schedule, None
    inputs = problem.q, paged(problem, problem.k), paged(problem, problem.v)
    results = forward.out, lse_or_placeholder(problem, forward), partials, placeholder(np.int32, 2), program.mistakes
    spec = kernel_spec(kernel.name, traits_of(problem, program.card), kernel.config)
    blocks = _work_tiles(problem, kernel.config.rows) * splits
    program.launch(spec, blocks, Params(*rules, *inputs, *results), key_lists_of(problem))
    with program.only_if(merges):
        plan_merge_splits(program, unpacked, kernel.division, partials, forward)


def plan_backward(program: Program, problem: Problem, backward: Backward, kernels: Kernels) -> None:
    (kernel,), (mods, softmax_scale) = kernels, tile_score_mods_of(problem)
    statistics, _ = helpers.row_statistics(program, problem, backward, STATISTICS_BLOCK, None)
    scale, (d, d_v) = cast(np.float32, problem.scale), kernel.config.head_dims
    grid = key_lists_of(problem), divisor_of(problem.group), divisor_of(ceil_div(problem.group, kernel.queries))
    inputs, spec = (problem.q, problem.k, problem.v, backward.dout), kernel_spec(kernel.name, kernel.config)
    with (
        atomic_sums(program, backward.dk, np.float32, d) as dk,
        atomic_sums(program, backward.dv, np.float32, d_v) as dv,
        helpers.mod_gradients(program, backward, mods) as summing,
    ):
        rules = problem_shape_of(problem), summing, softmax_scale, scale
        params = BackwardParams(*rules, *grid, statistics, *inputs, backward.dq, dk, dv)
        if isinstance(kernel.config, ByKeysConfig):
            with atomic_sums(program, backward.dq, np.float32, d) as dq:
                by_keys = _by_keys(program, problem)
                program.launch(spec, by_keys.schedule.work_tiles, params._replace(dq=dq), by_keys)
        else:
            program.launch(spec, _work_tiles(problem, kernel.queries), params)
    helpers.subtract_key_mean(program, problem, backward, statistics.offsets, statistics.query_block)


def _by_keys(program: Program, problem: Problem) -> ByKeys:
    """Inverts the lists."""
    shape, lists, batches = problem_shape_of(problem), key_lists_of(problem), problem.q.shape[0]
    blocks, tiles = (tile_count(shape.keys, problem.sequences, keys) for keys in (lists.block.value, WARPGROUP_ROWS))
    spans = program.scratch((batches * problem.kv_heads * blocks + 1, 2), np.int32)
    inverse = InverseLists(blocks, spans, program.scratch((lists.entries.size,), np.int32))
    helpers.fill(program, spans, 0)
    by_lists = ceil_div(math.prod(lists.entries.shape[:3]), WARPS)
    for stage, grid in (COUNT, by_lists), (ALLOCATE, ceil_div(spans.shape[0], THREADS)), (PLACE, by_lists):
        program.launch(kernel_spec("chosen_keys.inverse_lists:build"), grid, shape, lists, inverse, stage)
    splits = ceil_div(lists.entries.size * problem.group, (spans.shape[0] - 1) * configs.SPLIT_ROWS)
    schedule = even_schedule(batches, problem.kv_heads * splits, tiles)
    by_splits = schedule._replace(l2_group=1, last_l2_group=batches * schedule.heads - 1)  # one split after another
    return ByKeys(by_splits, divisor_of(splits), inverse)


def _work_tiles(problem: Problem, rows: int) -> int:
    """One for each list and each tile of its group's heads."""
    return math.prod(key_lists_of(problem).entries.shape[:3]) * ceil_div(problem.group, rows)


def _splits(problem: Problem, card: Card, config: Config) -> int:
    """The splits of each list: those that the call asks for, or as many as fill one wave of blocks."""
    if problem.cache and problem.cache.splits:
        return problem.cache.splits
    slots, wave = key_lists_of(problem).slots, card.multiprocessors * config.resident_blocks
    most = min(slots // max(LEAST_SPLIT, config.keys), MAX_SPLITS) if slots >= LEAST_TO_SPLIT else 1
    return max(1, min(wave // _work_tiles(problem, config.rows), most))
