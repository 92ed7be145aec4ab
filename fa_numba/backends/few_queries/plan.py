"""How the kernels for a few queries split their keys, and their launches."""

from __future__ import annotations

from typing import Any

import numpy as np

from fa_numba.backends.few_queries import configs
from fa_numba.backends.few_queries.params import (
    MOST_QUERIES,
    BackwardConfig,
    BackwardParams,
    Config,
    Params,
    SplitSchedule,
)
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.helpers.configs import Listing
from fa_numba.backends.helpers.merge_plan import partial_outputs, plan_merge_splits
from fa_numba.backends.helpers.sparse_plan import is_large, tile_rules
from fa_numba.backends.planning.kernel_params import (
    ceil_div,
    divisor_of,
    lse_or_placeholder,
    needs_score_pipeline,
    paged,
    problem_shape_of,
    tile_score_mods_of,
)
from fa_numba.backends.planning.main_kernel import Division, Kernels, MainKernel, Request, kernel_spec
from fa_numba.backends.planning.mma_traits import why_not_tf32, why_unsupported
from fa_numba.hardware.constants import AMPERE, WARP_ROWS
from fa_numba.problem import MAX_SPLITS, Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program
from fa_numba.runtime.symbolic import cast

_MOST_COST = 2**30  # of all sequences together, so that stream-K can add it up in 32 bits


def unsupported_reason(problem: Problem, card: Card, request: Request) -> str | None:
    if problem.dtype == np.float64 or problem.dropout_p or problem.block_mask:
        return "it takes no float64, dropout or block mask"
    if request.backward and (problem.cu_seqlens_q or needs_score_pipeline(problem)):
        return "its backward pass takes no packed sequences, and no option that changes scores"
    if request.backward and card.capability < AMPERE:
        return "its backward pass needs compute capability 8.0"
    return why_unsupported(problem, card) or why_not_tf32(problem, card)


def configure(problem: Problem, card: Card, request: Request) -> Kernels:
    """Of packed sequences, the forward kernel takes only those with few queries."""
    if request.backward and (backward := configs.backward_config(problem, card)):
        division = Division(splits=_backward_splits(problem, card, backward))
        return (MainKernel("few_queries.backward:build", backward, backward.rows, backward.keys, division),)
    if not request.backward and (config := configs.config_for(problem, card)):
        division = Division(decoded_up_to=_most_queries(problem, config))
        return (MainKernel("few_queries.forward:build", config, config.rows, config.keys, division),)
    return ()


def plan_forward(program: Program, problem: Problem, forward: Forward, kernels: Kernels, shared: Any = ()) -> None:
    """Given `SharedKeys`, the lengths that are left are known only on the GPU, so stream-K must divide them."""
    (kernel,), card = kernels, program.card
    lists = is_large(problem) or bool(problem.cache and problem.cache.splits)  # the batch must then not matter
    listing = Listing(MOST_QUERIES, kernel.keys, 0, problem.group)
    mods, scale, sparse_tiles = tile_rules(program, problem, listing, lists=lists)
    lists_by_head = bool(sparse_tiles and sparse_tiles.size and sparse_tiles.strides[1])
    splits = 0 if shared else (problem.cache and problem.cache.splits) or None
    schedule = _schedule(problem, card, kernel.config, kernel.division.decoded_up_to, splits, not lists_by_head)
    merges = schedule.splits.value != 1
    partials = partial_outputs(program, problem, schedule.most_queries, schedule.workers * merges)
    sequence_workers = program.scratch((problem.sequences * merges, 2), np.int32)
    rules = problem_shape_of(problem), mods, scale, schedule, sparse_tiles
    inputs = problem.q, paged(problem, problem.k), paged(problem, problem.v)
    results = forward.out, lse_or_placeholder(problem, forward), partials, sequence_workers, program.mistakes
    blocks = schedule.workers * schedule.kv_heads * schedule.row_tiles
    # Blocks that start early would pair up where the previous kernel has left room, and be up to 5% slower.
    one_block_per_sm = card.has_pdl and blocks <= card.multiprocessors
    spec = kernel_spec(kernel.name, configs.traits_of(problem, card), kernel.config)
    program.launch(spec, blocks, Params(*rules, *inputs, *results, shared), one_block_per_sm=one_block_per_sm)
    with program.only_if(merges):
        plan_merge_splits(
            program, problem, Division(schedule.splits.value), partials, forward, sequence_workers, shared
        )


def plan_backward(program: Program, problem: Problem, backward: Backward, kernels: Kernels) -> None:
    (kernel,), splits = kernels, kernels[0].division.splits
    statistics, _ = helpers.row_statistics(program, problem, backward, configs.STATISTICS_BLOCK, None)
    partials = helpers.gradient_parts(program, "dq", backward.dq, splits)
    scores = *tile_score_mods_of(problem), cast(np.float32, problem.scale)
    grid = divisor_of(problem.kv_heads), divisor_of(problem.group), divisor_of(splits)
    operands = problem.q, problem.k, problem.v, backward.dout, backward.dq, backward.dk, backward.dv
    params = BackwardParams(problem_shape_of(problem), *scores, *grid, statistics, partials, *operands)
    program.launch(kernel_spec(kernel.name, kernel.config), problem.sequences * splits * problem.kv_heads, params)
    with program.only_if(splits > 1):
        helpers.add_heads(program, partials, backward.dq)
    helpers.subtract_key_mean(program, problem, backward, statistics.offsets, statistics.query_block)


def _schedule(
    problem: Problem, card: Card, config: Config, queries: int, splits: int | None, may_balance: bool
) -> SplitSchedule:
    """Stream-K `may_balance` the workers only if all the key heads of a sequence have the same tiles."""
    row_tiles = ceil_div(queries * problem.group, config.rows)
    spread = max(1, card.multiprocessors // (problem.kv_heads * row_tiles))  # workers, with a block on each
    # Fewer workers mean fewer partial outputs: up to 9% faster, where one block keeps a multiprocessor busy.
    in_flight = (config.stages - 1) * config.keys * _token_bytes(problem)
    is_enough = config.rows == WARP_ROWS and in_flight >= configs.BUSY_BYTES
    workers = spread if is_enough else spread * config.resident_blocks
    if splits is None:
        splits = _splits(problem, config, queries, workers, may_balance and can_balance(problem, config))
    if splits:
        workers = problem.sequences * splits
    elif problem.sequences >= spread:  # a block stalls between sequences, and another can fill the gap
        workers = spread * config.resident_blocks
    rows = row_tiles, divisor_of(problem.group), queries
    least_range = ceil_div(configs.LEAST_SPLIT, config.keys) + configs.START_COST
    return SplitSchedule(workers, problem.kv_heads, *rows, divisor_of(splits), configs.START_COST, least_range)


def _most_queries(problem: Problem, config: Config) -> int:
    """The most queries of a sequence that this kernel takes.

    For packed sequences that is one tile of rows, or their mean length if that is longer and still only a few queries.
    """
    if problem.cu_seqlens_q is None:
        return problem.n_q
    most = max(1, config.rows // problem.group)
    if most < configs.PACKED_QUERIES and not (problem.cache and problem.cache.splits):  # else the batch must not matter
        mean = ceil_div(problem.n_q, problem.sequences)
        most = max(most, mean) if mean <= configs.PACKED_QUERIES else most
    return min(problem.n_q, most)


def _splits(problem: Problem, config: Config, queries: int, workers: int, may_balance: bool) -> int:
    """The splits of each sequence, or 0 for stream-K where the lengths could be very uneven."""
    sequences = problem.sequences
    keys = problem.n_k if problem.left is None or not problem.bottom_right else min(problem.n_k, problem.left + queries)
    most = keys // configs.LEAST_SPLIT if keys >= configs.LEAST_TO_SPLIT else 1
    tiles = ceil_div(keys, config.keys)
    steps = ceil_div(tiles, max(1, min(workers // sequences, most, MAX_SPLITS)))
    is_small = steps * config.keys * _token_bytes(problem) <= configs.SMALL_SPLIT_BYTES
    return ceil_div(tiles, steps) if sequences == 1 or is_small or not may_balance else 0


def can_balance(problem: Problem, config: Config) -> bool:
    return bool(problem.sequences * (problem.n_k // config.keys + 1 + configs.START_COST) < _MOST_COST)


def _token_bytes(problem: Problem) -> int:
    return (problem.d + (0 if problem.is_latent else problem.d_v)) * problem.k.dtype.itemsize


def _backward_splits(problem: Problem, card: Card, config: BackwardConfig) -> int:
    """The number that should end soonest, of those that just fill a few waves. Costs are in tiles of keys."""
    pairs, tiles = problem.sequences * problem.kv_heads, ceil_div(problem.n_k, config.keys)
    wave = card.multiprocessors * config.resident_blocks

    def cost(splits: int) -> int:
        steps = ceil_div(pairs * splits, wave) * (ceil_div(tiles, splits) + configs.START_COST)
        return steps + configs.SUM_COST * (splits > 1)

    return min((1, *(max(1, min(waves * wave // pairs, tiles, MAX_SPLITS)) for waves in configs.WAVES)), key=cost)
