"""Turns a problem into the parameters of `algorithm.params`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from fa_numba.algorithm.params import (
    KEYS,
    QUERIES,
    Bias,
    BlockSparsity,
    Divisor,
    Dropout,
    KeyLists,
    KvCache,
    PagedKv,
    ProblemShape,
    Real,
    ScoreMods,
    Sequences,
    TileSchedule,
    Traced,
    UserFunction,
    has_mods_besides,
)
from fa_numba.backends.planning.alibi import with_alibi_as_score_mod
from fa_numba.backends.planning.main_kernel import WHOLE, Division
from fa_numba.hardware.constants import WARPGROUP_ROWS
from fa_numba.problem import Cache, Forward, Problem
from fa_numba.runtime.constants import constant
from fa_numba.runtime.device import Card
from fa_numba.runtime.symbolic import cast
from fa_numba.runtime.tensor import NULL, Tensor
from fa_numba.tracing.dependence import blocks_of_positions, inputs_of
from fa_numba.tracing.derivatives import score_slope
from fa_numba.tracing.graph import Graph

_MASKING_BIAS = -1e9
_LEAST_FOLDED_SCALE = 1e-30
_DROPOUT_LEVELS = 2**16
_LEAST_SUMMARISED = 32  # tokens
# Shares of the L2 cache for the data that a group of heads streams, and that the last group does. A group's first work
# tiles read all of it from DRAM, so small groups spread that load.
_L2_SHARES = 0.16, 0.48


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def problem_shape_of(problem: Problem, division: Division = WHOLE) -> ProblemShape:
    widest = problem.n_q + problem.n_k
    left, right = (widest if side is None else min(side, widest) for side in (problem.left, problem.right))
    decoded, short = ((most,) * bool(most) for most in (division.decoded_up_to, division.short_up_to))
    queries = Sequences(problem.n_q, problem.cu_seqlens_q, problem.seqlens_q, decoded)
    keys = Sequences(problem.n_k, problem.cu_seqlens_k, problem.seqlens_k, short)
    group = problem.group // division.head_splits
    window = left, right, int(problem.bottom_right)
    shape = ProblemShape(problem.sequences, problem.heads, group, queries, keys, *window, divisor_of(division.splits))
    return shape if problem.cache is None else shape._replace(cache=_cached(problem, problem.cache))


def paged(problem: Problem, keys_or_values: Tensor) -> Tensor | PagedKv:
    if problem.page_table is None:
        return keys_or_values
    return PagedKv(keys_or_values, problem.page_table, divisor_of(keys_or_values.shape[2]))


def key_lists_of(problem: Problem) -> KeyLists:
    assert problem.chosen
    return KeyLists(problem.chosen.indices, divisor_of(problem.chosen.block), problem.chosen.slots)


def divisor_of(value: int) -> Divisor:
    """A divisor that is exact for dividends under 2**31. Dividing by zero gives zero."""
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, cast(np.uint32, value and 2**shift // value + 1), shift)


def placeholder(dtype: Any, ndim: int) -> Tensor:
    """An empty array in place of an optional one, so that one kernel serves calls with and without it."""
    return Tensor(NULL, np.dtype(dtype), (0,) * ndim, (0,) * ndim)


def lse_or_placeholder(problem: Problem, forward: Forward) -> Tensor:
    return forward.lse or placeholder(problem.sum_dtype, 3)


def _cached(problem: Problem, cache: Cache) -> KvCache:
    seqlens = cast(np.uint64, problem.n_k) if cache.seqlens is None else cache.seqlens
    appended = -1 if cache.appended and problem.cu_seqlens_q is not None else cache.appended
    batch_idx, leftpad = (tensor or placeholder(np.int32, 1) for tensor in (cache.batch_idx, cache.leftpad))
    scales = (cache.k_scale, cache.v_scale) * (cache.k_scale is not None)
    positions = 2**31 - 1 if cache.positions is None else min(cache.positions, 2**31 - 1)
    return KvCache(seqlens, appended, positions, batch_idx, (cache.page_table or problem.k).shape[0], leftpad, scales)


def score_mods_of(problem: Problem) -> ScoreMods:
    problem, real = with_alibi_as_score_mod(problem), partial(cast, problem.sum_dtype.type)
    scores = problem.scores_shape
    bias = mask = blocks = dropout = None
    if problem.bias is not None:
        bias = Bias(problem.bias.broadcast_to(scores), real(bias_floor(problem.bias.dtype)))
    if problem.mask is not None:
        mask = _as_bytes(problem.mask).broadcast_to(scores)
    if problem.block_mask is not None:
        live = _as_bytes(problem.block_mask).broadcast_to(scores[:2] + problem.block_mask.shape[2:])
        blocks = BlockSparsity(live, *map(divisor_of, problem.block_size))
    if problem.dropout_p:
        threshold, scale = dropout_threshold(problem.dropout_p), real(1 / (1 - problem.dropout_p))
        dropout = Dropout(problem.seed, threshold, scale, problem.dropout_origin)
    softcap = None if problem.softcap is None else real(problem.softcap)
    built_in = real(problem.scale), softcap, bias, mask, blocks, problem.sinks, dropout
    score_mod = _user_function(problem, problem.score_mod, "approximate" if problem.dtype.itemsize == 2 else "fused")
    return ScoreMods(*built_in, score_mod, _user_function(problem, problem.mask_mod, "exact"))


def _user_function(problem: Problem, graph: Graph | None, rounding: str) -> UserFunction | None:
    """A graph with the `mod_args` that it reads."""
    if graph is None:
        return None
    mod_args = dict(problem.mod_args)
    arguments = (_kernel_array(mod_args[name]) for name in graph.arguments)
    traced = Traced(
        graph, problem.sum_dtype.name, rounding, not problem.bottom_right and bool(blocks_of_positions(graph))
    )
    return UserFunction(constant(traced), tuple(arguments))


def _kernel_array(argument: Any) -> Any:
    """An array without axes gets one, and booleans become bytes."""
    if not isinstance(argument, Tensor):
        return argument
    argument = argument if argument.ndim else argument.expand_dims(0)
    return _as_bytes(argument) if argument.dtype == np.bool_ else argument


def tile_score_mods_of(problem: Problem) -> tuple[ScoreMods, Real]:
    """The mods for `score_tiles`, and the softmax scale, which its scores must still be multiplied by.

    A scale alone is left to the softmax, which folds it into its exponent. That needs it to keep the scores' order.
    """
    mods = score_mods_of(problem)
    if mods.bias:
        mods = mods._replace(bias=mods.bias._replace(axes=constant(bias_axes(problem))))
    changes_values = has_mods_besides(mods, "scale", "mask", "blocks", "sinks", "dropout", "mask_mod")
    if problem.scale >= _LEAST_FOLDED_SCALE and not changes_values:
        return mods._replace(scale=None), mods.scale
    return mods, problem.sum_dtype.type(1)


def bias_axes(problem: Problem) -> tuple[str, ...]:
    """Those of the queries and the keys along which the bias, or its gradient, may vary. One number counts by keys."""
    assert problem.bias
    axes = zip(problem.bias.shape[2:], problem.bias.strides[2:], strict=True)
    by_query, by_key = (extent > 1 and (stride != 0 or problem.learns_bias) for extent, stride in axes)
    return (KEYS,) if not by_query else (QUERIES, KEYS) if by_key or problem.n_k == 1 else (QUERIES,)


def has_bias_vector(problem: Problem) -> bool:
    return problem.bias is not None and len(bias_axes(problem)) == 1


def can_stage_bias(problem: Problem) -> bool:
    """Whether the bias is a matrix, and may be copied if it is not aligned."""
    bias = problem.bias
    return bias is not None and not has_bias_vector(problem) and all(bias.strides[2:]) and not overlaps_itself(bias)


def overlaps_itself(array: Tensor) -> bool:
    """Whether a view repeats elements other than by broadcasting. A copy of a sliding window takes quadratic memory."""
    span = sum((extent - 1) * abs(stride) for extent, stride in zip(array.shape, array.strides, strict=True))
    return bool(array.unbroadcast().nbytes > span + array.dtype.itemsize)


def lists_differ(problem: Problem) -> tuple[bool, bool]:
    """Whether the masks may leave other tiles in each sequence, and in each head."""
    arrays = [array for array in (problem.block_mask, problem.mask, problem.bias) if array]
    by_sequence, by_head = (any(array.shape[axis] > 1 and array.strides[axis] for array in arrays) for axis in (0, 1))
    inputs = inputs_of(problem.mask_mod) if problem.mask_mod else ()
    return by_sequence or "b" in inputs or problem.lengths_vary, by_head or "h" in inputs


def table_sides(problem: Problem) -> list[int]:
    """The sides of the blocks by which `mask_mod` reads tables. One that is not known is taken to be 64."""
    blocks = blocks_of_positions(problem.mask_mod).values() if problem.mask_mod else ()
    return [WARPGROUP_ROWS if side is None else side for _, side in blocks]


def summarised_tile(problem: Problem, tile: tuple[int, int]) -> tuple[int, int]:
    """The parts of a tile over which `mask_mod` is bounded. A table's bounds are exact only within one block."""
    side = math.gcd(*table_sides(problem))
    parts = math.gcd(side, tile[0]), math.gcd(side, tile[1])
    return parts if min(parts) >= _LEAST_SUMMARISED else tile


def needs_score_pipeline(problem: Problem) -> bool:
    """Whether scores need more than a scale and a window, and so more registers."""
    return has_mods_besides(score_mods_of(problem), "scale", "sinks")


def knows_row_sums(problem: Problem) -> bool:
    """Whether `algorithm.key_offsets` applies: dS is rounded to 16 bits, and no slope changes the sums of its rows."""
    has_slope = problem.softcap is not None or (problem.score_mod and score_slope(problem.score_mod) is not None)
    return problem.dtype.itemsize == 2 and not has_slope


def bias_floor(dtype: np.dtype) -> float:
    """The largest bias that masks, as the dtype holds it: bfloat16 rounds -1e9 upwards."""
    return float(dtype.type(np.finfo(dtype).min if dtype == np.float16 else _MASKING_BIAS))


def dropout_threshold(dropout_p: float) -> int:
    return min(round(dropout_p * _DROPOUT_LEVELS), _DROPOUT_LEVELS - 1)


def tile_count(seqs: Sequences, sequences: int, rows: int) -> int:
    """How many tiles of `rows` one head has room for. See `scheduler.first_tile`."""
    return ceil_div(seqs.tokens, rows) if seqs.offsets is None else seqs.tokens // rows + sequences


def schedule_of(problem: Problem, card: Card, rows: int, division: Division = WHOLE, *, by_keys: bool) -> TileSchedule:
    """Longest work tiles first, among as many heads as fit the L2 cache. A work tile is `rows` queries, or keys."""
    shape, (q_heads, kv_heads) = problem_shape_of(problem), division.heads_of(problem)
    (heads, seqs), group = (kv_heads, shape.keys) if by_keys else (q_heads, shape.queries), q_heads // kv_heads
    heads, batches, tiles = heads * division.splits, problem.q.shape[0], tile_count(seqs, problem.sequences, rows)
    # With a bias that the batch shares, each part of it is then read from memory once.
    batch_first = problem.bias is not None and problem.bias.shape[0] < batches and problem.bias.shape[2] > 1
    l2_group = last_size = batches if batch_first else 1
    if has_uneven_work(problem):
        streamed = 2 * problem.n_q * group if by_keys else problem.n_k / group
        nbytes = max(l2_group * streamed * (problem.d + problem.d_v) * problem.dtype.itemsize, 1)
        sizes = (l2_group * max(1, math.floor(share * card.l2_bytes / nbytes)) for share in _L2_SHARES)
        l2_group, last_size = sizes
        if by_keys:  # a work tile takes a whole group, so the last group's must fill the card
            last_size = max(last_size, ceil_div(card.multiprocessors, max(tiles, 1)))
        l2_group, last_size = (min(size, max(heads * batches, 1)) for size in (l2_group, last_size))
    is_causal = any(option is not None for option in (problem.right, problem.mask_mod, problem.mask))  # or often so
    backwards = is_causal != by_keys
    schedule = TileSchedule(heads * batches * tiles, heads, batches, tiles, 1, 0, int(backwards), int(batch_first))
    return in_l2_groups(schedule, l2_group, last_size)


def in_l2_groups(schedule: TileSchedule, heads: int, last_heads: int) -> TileSchedule:
    """The schedule with the work tiles of this many `heads` alternating, and of at most `last_heads` at the end."""
    last = ceil_div(schedule.heads * schedule.batches - last_heads, heads) * heads
    return schedule._replace(l2_group=heads, last_l2_group=last)


def plain_schedule(problem: Problem, rows: int) -> TileSchedule:
    """A schedule for short kernels, whose work tiles of `rows` queries all cost the same."""
    tiles = tile_count(problem_shape_of(problem).queries, problem.sequences, rows)
    return even_schedule(problem.q.shape[0], problem.heads, tiles)


def even_schedule(batches: int, heads: int, tiles: int) -> TileSchedule:
    pairs = batches * heads
    return TileSchedule(pairs * tiles, heads, batches, tiles, heads, pairs - heads, 0, 0)


def mean_lengths(problem: Problem) -> tuple[int, int]:
    """The queries and the keys of a sequence, on average if they are packed."""
    count = 1 if problem.cu_seqlens_q is None else problem.sequences
    return ceil_div(problem.n_q, count), ceil_div(problem.n_k, 1 if problem.cache else count)


def is_language_model(problem: Problem) -> bool:
    """Whether a call is causal with grouped heads. Such a model's rare tiny batches would not repay more kernels."""
    return problem.group > 1 and problem.right == 0


def has_many_heads(problem: Problem, least: int) -> bool:
    """Whether all the sequences have so many query heads. Tuning for short sequences then repays a compile."""
    return bool(problem.sequences * problem.heads >= least)


def has_uneven_work(problem: Problem) -> bool:
    """Whether work tiles can differ in their number of steps."""
    uneven = problem.left, problem.right, problem.block_mask, problem.mask_mod, problem.mask
    return problem.lengths_vary or any(option is not None for option in uneven)


def _as_bytes(booleans: Tensor) -> Tensor:
    return booleans.view(np.dtype(np.uint8))
