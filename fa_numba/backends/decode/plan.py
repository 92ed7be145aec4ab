"""The forward pass for few queries and many keys. Read `forward.py` first; this file plans the launches."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fa_numba.algorithm.params import ScoreMods
from fa_numba.backends.decode import configs
from fa_numba.backends.decode.configs import PART_SPARE, WARP_ROWS, Shape, shape_for
from fa_numba.backends.decode.params import DecodingCall, Division
from fa_numba.backends.mma import plan as mma
from fa_numba.backends.mma.configs import variant_of
from fa_numba.backends.mma.plan import aligned_copies
from fa_numba.backends.planning.kernel_params import divisor_of, paged, problem_shape_of, tile_score_mods_of
from fa_numba.backends.planning.report import Report
from fa_numba.problem import MAX_SPLITS, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import KernelSpec, Program

_LONGEST_LINE = 2**30  # see `shares`


def suits(problem: Problem, card: Card) -> bool:
    """Whether the call has sequences that are better decoded. Packed ones are sorted on the device."""
    if mma.unsupported_reason(problem, card) or problem.dtype == np.float64:
        return False
    if problem.dropout_p or problem.block_mask or not shape_for(problem, card):
        return False
    tuning, is_packed = configs.TUNING, problem.cu_seqlens_q is not None
    if problem.cache is not None:
        return is_packed or problem.n_q <= tuning.few_queries
    count, few = (problem.sequences, tuning.packed_queries) if is_packed else (1, tuning.few_queries)
    return problem.n_q <= few * count and problem.n_k >= tuning.many_keys * count


def describe(problem: Problem, card: Card) -> Report:
    config = _shape(problem, card)
    return Report(config.rows, config.keys)


def plan_forward(
    program: Program, problem: Problem, forward: Forward, prefill: Callable[[Program, Problem, Forward], None]
) -> None:
    """`prefill` plans the packed sequences that have many queries."""
    card, arrays, config = program.card, aligned_copies(program, problem), _shape(problem, program.card)
    division, variant = _division(problem, card, config), variant_of(problem, card)
    q = arrays.readable("q", problem.q, keys=False)
    k, v = arrays.readable("k", problem.k, keys=True), arrays.readable("v", problem.v, keys=True)
    is_alone = division.most_queries == problem.n_q
    out = arrays.writable("out", forward.out, keys=False, clears_padding=is_alone)
    lse = arrays.lse(forward, clears_padding=is_alone)
    if not is_alone:
        prefill(program, replace(problem, q=q, k=k, v=v, skipped=division.most_queries), Forward(out, forward.lse))

    width, merges = variant.head_dims.d_v, division.splits.value != 1
    slots = (problem.sequences + division.teams) * merges
    parts = program.scratch((problem.heads, division.most_queries, slots, width + PART_SPARE), np.float32)
    crews = program.scratch((problem.sequences * merges, 2), np.int32)
    rules = problem_shape_of(problem), *tile_score_mods_of(problem), division
    call = DecodingCall(*rules, q, paged(problem, k), paged(problem, v), out, lse, parts, crews)
    blocks = division.teams * division.kv_heads * division.row_tiles
    # Blocks that start early would pair up where the previous kernel has left room, and be up to 5% slower.
    one_block_per_sm = card.has_pdl and blocks <= card.multiprocessors
    program.launch(
        KernelSpec(f"{__package__}.forward:build", (variant, config)), blocks, call, one_block_per_sm=one_block_per_sm
    )
    with program.only_if(merges):
        usual_queries = min(division.most_queries, math.ceil(problem.q.shape[0] * problem.n_q / problem.sequences))
        blocks = problem.sequences * usual_queries * problem.heads
        spec = KernelSpec(f"{__package__}.merge_splits:build", (width, card.has_pdl))
        program.launch(spec, blocks, _for_merge(call), usual_queries)
    arrays.finish()


def _for_merge(call: DecodingCall) -> DecodingCall:
    """Without what it does not read, so that one kernel serves more calls."""
    shape = call.shape._replace(keys=call.shape.keys._replace(offsets=None, lengths=None), cache=())
    mods = ScoreMods(scale=None, sinks=call.mods.sinks)
    return call._replace(shape=shape, mods=mods, q=None, k=None, v=None)


def _shape(problem: Problem, card: Card) -> Shape:
    config = shape_for(problem, card)
    assert config is not None  # see `suits`
    return config


def _division(problem: Problem, card: Card, config: Shape) -> Division:
    tuning, group, is_packed = configs.TUNING, problem.heads // problem.kv_heads, problem.cu_seqlens_q is not None
    queries = min(problem.n_q, max(1, config.rows // group)) if is_packed else problem.n_q
    row_tiles = math.ceil(queries * group / config.rows)
    spread = max(1, card.multiprocessors // (problem.kv_heads * row_tiles))  # teams, with a block on each
    # Fewer teams mean fewer parts to merge: up to 9% faster, where one block keeps a multiprocessor busy.
    is_enough = config.rows == WARP_ROWS and config.keys * _token_bytes(problem) >= tuning.lone_tile_bytes
    teams = spread if is_enough else spread * config.resident_blocks
    splits = (problem.cache and problem.cache.splits) or _splits(problem, config, queries, teams)
    if splits:
        teams = problem.sequences * splits
    elif problem.sequences >= spread:  # a block stalls between sequences, and another can fill the gap
        teams = spread * config.resident_blocks
    rows = row_tiles, divisor_of(group), queries
    least_share = math.ceil(tuning.least_split / config.keys) + tuning.start_cost
    return Division(teams, problem.kv_heads, *rows, divisor_of(splits), tuning.start_cost, least_share)


def _splits(problem: Problem, config: Shape, queries: int, teams: int) -> int:
    """Of each sequence, or 0 where the lengths could be so uneven that the kernel should balance them."""
    tuning, sequences = configs.TUNING, problem.sequences
    keys = problem.n_k if problem.left is None or not problem.bottom_right else min(problem.n_k, problem.left + queries)
    most = keys // tuning.least_split if keys >= tuning.least_cut else 1
    tiles = math.ceil(keys / config.keys)
    steps = math.ceil(tiles / max(1, min(teams // sequences, most, MAX_SPLITS)))
    is_small = steps * config.keys * _token_bytes(problem) <= tuning.small_job_bytes
    line = sequences * (problem.n_k // config.keys + 1 + tuning.start_cost)
    return math.ceil(tiles / steps) if sequences == 1 or is_small or line >= _LONGEST_LINE else 0


def _token_bytes(problem: Problem) -> int:
    return (problem.d + problem.d_v) * problem.dtype.itemsize
