"""Which calls are decoded, how their keys are split, and the launches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fa_numba.backends.decode import configs
from fa_numba.backends.decode.backward_plan import plan_backward as plan_backward
from fa_numba.backends.decode.configs import config_for, traits_of
from fa_numba.backends.decode.merge_plan import partial_outputs, plan_merge_splits
from fa_numba.backends.decode.params import Config, Params, SplitSchedule
from fa_numba.backends.mma import plan as mma
from fa_numba.backends.mma.plan import aligned_copies
from fa_numba.backends.planning.kernel_params import (
    ceil_div,
    divisor_of,
    has_many_heads,
    has_score_mods,
    paged,
    problem_shape_of,
    tile_score_mods_of,
)
from fa_numba.backends.planning.kernel_specs import kernel_spec
from fa_numba.backends.planning.report import Report
from fa_numba.hardware.constants import WARP_ROWS
from fa_numba.problem import MAX_SPLITS, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program

_MOST_COST = 2**30  # of all sequences together, so that stream-K can add it up in 32 bits


def suits(problem: Problem, card: Card, *, backward: bool) -> bool:
    """Whether this back end should take the call. Of packed sequences, it takes those with few queries."""
    if problem.skipped:  # the prefill that `plan_forward` hands on
        return False
    if mma.unsupported_reason(problem, card) or problem.dtype == np.float64:
        return False
    return _suits_backward(problem, card) if backward else _suits_forward(problem, card)


def _suits_forward(problem: Problem, card: Card) -> bool:
    if problem.dropout_p or problem.block_mask or not config_for(problem, card):
        return False
    is_packed = problem.cu_seqlens_q is not None
    if problem.cache is not None:
        return is_packed or problem.n_q <= configs.FEW_QUERIES
    count, few = (problem.sequences, configs.PACKED_QUERIES) if is_packed else (1, configs.FEW_QUERIES)
    if problem.n_q > few * count:
        return False
    return problem.n_k >= configs.MANY_KEYS * count or (not is_packed and has_many_heads(problem, configs.MANY_HEADS))


def _suits_backward(problem: Problem, card: Card) -> bool:
    if problem.cu_seqlens_q is not None or problem.cache is not None or has_score_mods(problem):
        return False
    keys = next((keys for queries, keys in configs.BACKWARD_KEYS.items() if problem.n_q <= queries), None)
    if keys is None or not (problem.n_k >= keys or has_many_heads(problem, configs.MANY_HEADS)):
        return False
    return configs.backward_config(problem, card) is not None


def describe(problem: Problem, card: Card, *, backward: bool, deterministic: bool) -> Report:
    config = configs.backward_config(problem, card) if backward else config_for(problem, card)
    assert config is not None  # see `suits`
    return Report(config.rows, config.keys)


def plan_forward(
    program: Program, problem: Problem, forward: Forward, prefill: Callable[[Program, Problem, Forward], None]
) -> None:
    """Adds the launches. `prefill` plans the packed sequences that have many queries."""
    card, arrays, config = program.card, aligned_copies(program, problem), _config(problem, program.card)
    schedule, traits = _schedule(problem, card, config), traits_of(problem, card)
    q = arrays.readable("q", problem.q, keys=False)
    k, v = arrays.readable("k", problem.k, keys=True), arrays.readable("v", problem.v, keys=True)
    out, lse = arrays.writable("out", forward.out, keys=False), arrays.lse(forward)
    if schedule.most_queries < problem.n_q:
        prefill(program, replace(problem, q=q, k=k, v=v, skipped=schedule.most_queries), Forward(out, forward.lse))

    merges = schedule.splits.value != 1
    partials = partial_outputs(program, problem, schedule.most_queries, schedule.workers * merges)
    sequence_workers = program.scratch((problem.sequences * merges, 2), np.int32)
    rules = problem_shape_of(problem), *tile_score_mods_of(problem), schedule
    arguments = q, paged(problem, k), paged(problem, v), out, lse, partials, sequence_workers, program.mistakes
    params = Params(*rules, *arguments)
    blocks = schedule.workers * schedule.kv_heads * schedule.row_tiles
    # Blocks that start early would pair up where the previous kernel has left room, and be up to 5% slower.
    one_block_per_sm = card.has_pdl and blocks <= card.multiprocessors
    program.launch(
        kernel_spec("decode.forward:build", traits, config), blocks, params, one_block_per_sm=one_block_per_sm
    )
    with program.only_if(merges):
        plan_merge_splits(program, problem, schedule.splits.value, partials, Forward(out, lse), sequence_workers)
    arrays.finish()


def _config(problem: Problem, card: Card) -> Config:
    config = config_for(problem, card)
    assert config is not None  # see `suits`
    return config


def _schedule(problem: Problem, card: Card, config: Config) -> SplitSchedule:
    group, queries = problem.heads // problem.kv_heads, _most_queries(problem, config)
    row_tiles = ceil_div(queries * group, config.rows)
    spread = max(1, card.multiprocessors // (problem.kv_heads * row_tiles))  # workers, with a block on each
    # Fewer workers mean fewer partial outputs: up to 9% faster, where one block keeps a multiprocessor busy.
    in_flight = (config.stages - 1) * config.keys * _token_bytes(problem)
    is_enough = config.rows == WARP_ROWS and in_flight >= configs.BUSY_BYTES
    workers = spread if is_enough else spread * config.resident_blocks
    splits = (problem.cache and problem.cache.splits) or _splits(problem, config, queries, workers)
    if splits:
        workers = problem.sequences * splits
    elif problem.sequences >= spread:  # a block stalls between sequences, and another can fill the gap
        workers = spread * config.resident_blocks
    rows = row_tiles, divisor_of(group), queries
    least_range = ceil_div(configs.LEAST_SPLIT, config.keys) + configs.START_COST
    return SplitSchedule(workers, problem.kv_heads, *rows, divisor_of(splits), configs.START_COST, least_range)


def _most_queries(problem: Problem, config: Config) -> int:
    """The most queries of a sequence that this kernel takes.

    For packed sequences that is one tile of rows, or their mean length if that is longer and still only a few queries.
    """
    if problem.cu_seqlens_q is None:
        return problem.n_q
    most = max(1, config.rows // (problem.heads // problem.kv_heads))
    if most < configs.PACKED_QUERIES and not (problem.cache and problem.cache.splits):  # else the batch must not matter
        mean = ceil_div(problem.n_q, problem.sequences)
        most = max(most, mean) if mean <= configs.PACKED_QUERIES else most
    return min(problem.n_q, most)


def _splits(problem: Problem, config: Config, queries: int, workers: int) -> int:
    """The splits of each sequence, or 0 for stream-K where the lengths could be very uneven."""
    sequences = problem.sequences
    keys = problem.n_k if problem.left is None or not problem.bottom_right else min(problem.n_k, problem.left + queries)
    most = keys // configs.LEAST_SPLIT if keys >= configs.LEAST_TO_SPLIT else 1
    tiles = ceil_div(keys, config.keys)
    steps = ceil_div(tiles, max(1, min(workers // sequences, most, MAX_SPLITS)))
    is_small = steps * config.keys * _token_bytes(problem) <= configs.SMALL_SPLIT_BYTES
    cost = sequences * (problem.n_k // config.keys + 1 + configs.START_COST)
    return ceil_div(tiles, steps) if sequences == 1 or is_small or cost >= _MOST_COST else 0


def _token_bytes(problem: Problem) -> int:
    return (problem.d + (0 if problem.is_latent else problem.d_v)) * problem.k.dtype.itemsize
