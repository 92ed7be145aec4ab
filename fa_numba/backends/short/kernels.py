"""Both passes for many short sequences, each in one kernel.

A step takes one tile of queries, in one head, against all of its sequence's keys. A block's steps cover the tiles of a
head, then the heads of a group, then its sequences. With two stages, a step's inputs are loaded during the one before.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numba import cuda

from fa_numba.algorithm import score_tiles
from fa_numba.algorithm.mainloop import Mainloop, Tokens
from fa_numba.algorithm.params import Array, ProblemShape, Real
from fa_numba.algorithm.scalar_softmax import missing_ds
from fa_numba.algorithm.score_mods import bias_at, sink_of
from fa_numba.algorithm.score_tiles import (
    SavedScores,
    ScoreContext,
    ScoreLayout,
    dropout_scaled,
    dropped,
    inside_window,
    kept_by_dropout,
    modified_scores,
    probabilities_for,
    score_context,
    score_gradients,
    step_at,
)
from fa_numba.algorithm.sequences import cuts, head_of, seq_info_of
from fa_numba.algorithm.softmax import finish_softmax, online_softmax, start_softmax
from fa_numba.algorithm.tile_io import load_tokens, store_tokens
from fa_numba.algorithm.tile_ranges import TileRange
from fa_numba.backends.helpers.backward_preprocess import HUGE_LSE, gradient_at, rounded_up_if_huge
from fa_numba.backends.short.params import SLICE, BackwardParams, Config, ForwardParams
from fa_numba.dsl.numbers import LOG2_E, divided, float32, inline, int32, uint32
from fa_numba.dsl.structs import intrinsic
from fa_numba.hardware.atomic_add import add_tile
from fa_numba.hardware.constants import HOPPER, WARP, WARP_ROWS
from fa_numba.hardware.cp_async import commit_group, wait_for_groups
from fa_numba.hardware.elements import Element
from fa_numba.hardware.gmem import element_address, store_column_vector
from fa_numba.hardware.mma import matmul, row_sums
from fa_numba.hardware.smem import Buffer, SharedTile, buffers
from fa_numba.hardware.tiles import Tile, apply, zeros
from fa_numba.hardware.unaligned_store import store_tile
from fa_numba.hardware.warps import any_in_block, sum_over_lanes, warp_number
from fa_numba.runtime.program import Kernel

Q, K, V, DOUT, OUT = range(5)  # the order of the tiles in a stage of `inputs`
_HUGE_LSE = HUGE_LSE[32]
_LEAST_SHARE = float32(0.75)


class Step(NamedTuple):
    sequence: int
    kv_head: int
    head: int
    row: int  # its first query
    stage: int  # of its queries' tiles
    key_stage: int  # of K and V, which a sequence's steps share


@inline
def first_step(params: Any, tile: int) -> tuple[Step, int]:
    """This block's first step, and the sequence at which it stops. Neighbouring blocks read neighbouring heads."""
    number, kv_head = divided(cuda.blockIdx.x, params.schedule.kv_heads)
    first = int32(number * params.schedule.sequences_per_block)
    stop = int32(min(first + params.schedule.sequences_per_block, params.shape.sequences))
    sequence = _next_own(params, params.shape.keys.offsets, first, stop, tile)
    return Step(sequence, kv_head, int32(kv_head * params.shape.group), int32(0), int32(0), int32(0)), stop


@inline
def step_after(step: Step, params: Any, stop: int, tile: int) -> Step:
    shape, sequence, head, key_stage = params.shape, step.sequence, step.head, step.key_stage
    row = int32(step.row + tile)
    if row >= seq_info_of(shape.queries, sequence).length:
        head, row = int32(head + 1), int32(0)
        if head == int32((step.kv_head + 1) * shape.group):
            sequence = _next_own(params, shape.keys.offsets, int32(sequence + 1), stop, tile)
            head, key_stage = int32(step.kv_head * shape.group), int32(key_stage ^ 1)
    return Step(sequence, step.kv_head, head, row, int32(step.stage ^ 1), key_stage)


@inline
def _next_own(params: Any, offsets: Array | None, sequence: int, stop: int, tile: int) -> int:
    """The first sequence from this one on that the kernel takes."""
    if offsets is None:
        return sequence
    while sequence < stop and not params.schedule.least_keys <= seq_info_of(params.shape.keys, sequence).length <= tile:
        sequence = int32(sequence + 1)
    return sequence


@inline
def mainloop_at(step: Step, shape: ProblemShape, tile: int) -> Mainloop:
    """A step as `score_tiles` sees it: a mainloop over one tile of keys."""
    head = head_of(shape, step.sequence, step.head)
    queries, keys = Tokens(head.queries, step.head), Tokens(head.keys, step.kv_head)
    return Mainloop(head, queries, keys, head.window, TileRange(int32(0), int32(1), int32(0)), None, tile)


@intrinsic
def input_tile(inputs: Buffer, step: Any, which: int, width: int) -> SharedTile:
    count = step.key_stage if which in (K, V) else step.stage
    return inputs.stage(count & inputs.region.stages - 1).column_block(which, width)


@inline
def same_part(array: Array, step: Step, other: Step) -> bool:
    """Whether two steps have the same tile of an array with the scores' axes, as when the batch shares it."""
    first, second = (step.sequence, step.head), (other.sequence, other.head)
    return (element_address(array, first) == element_address(array, second)) & (step.row == other.row)


@inline
def load_bias(context: ScoreContext) -> Tile:
    i, j = context.layout.positions(context.row, 0)
    return apply(bias_at, context.mods.bias, context.loop.head, i, j)


@inline
def logits(context: ScoreContext, step: score_tiles.Step, products: Tile) -> tuple[Tile, SavedScores]:
    """Like `score_tiles.logits`, but queries past the sequence's end always see nothing."""
    head, layout, row = context.loop.head, context.layout, context.row
    (i, j), corners = layout.positions(row, 0), layout.corners(row, 0)
    s, saved = modified_scores(context.mods, head, head.number, i, j, corners, products, step)
    if row + s.rows > head.window.rows or cuts(head.window, row, s.rows, 0, s.columns):
        s = inside_window(s, head.window, i, 0)
    return s, saved


def build_forward(config: Config) -> Kernel:
    """Each warp has 16 queries, and sees all their keys at once."""
    element, tile, width = Element(config.element, config.capability), config.tile, config.width
    has_bias, bias_element = bool(config.bias_element), Element(config.bias_element or config.element)
    threads, layout, score_layout = WARP * config.warps, config.shared_memory(), ScoreLayout(False, WARP_ROWS, tile)
    (inputs,) = buffers(element, layout, "inputs")
    prefetches, slice_width = config.stages > 1, math.gcd(width, SLICE)

    @inline
    def load(params: ForwardParams, step: Step, with_keys: bool) -> None:
        loop = mainloop_at(step, params.shape, tile)
        load_tokens(input_tile(inputs, step, Q, width), params.q, loop.rows, step.row, threads)
        if with_keys:
            load_tokens(input_tile(inputs, step, K, width), params.k, loop.columns, 0, threads)
            load_tokens(input_tile(inputs, step, V, width), params.v, loop.columns, 0, threads)
        commit_group(element)

    @cuda.jit
    def short_forward(params: ForwardParams) -> None:
        (step, stop), warp, scale = first_step(params, tile), warp_number(), params.softmax_scale
        if step.sequence >= stop:
            return
        load(params, step, True)
        bias, holds_bias = zeros(WARP_ROWS, tile).rounded(bias_element) if has_bias else None, False

        while step.sequence < stop:
            loop, following = mainloop_at(step, params.shape, tile), step_after(step, params, stop, tile)
            context = score_context(params.mods, loop, score_layout, step.row + WARP_ROWS * warp)
            if has_bias:
                if not holds_bias:
                    bias = load_bias(context).rounded(bias_element)
                holds_bias = same_part(params.mods.bias.values, step, following)  # type: ignore[union-attr]
            arrays = step_at(context, 0, True, bias)
            wait_for_groups(element, 0)
            if prefetches and following.sequence < stop:
                load(params, following, following.sequence != step.sequence)

            seq = loop.rows.seq
            if context.row < seq.length:
                q = input_tile(inputs, step, Q, width).row_block(warp, WARP_ROWS)
                s, _ = logits(context, arrays, matmul(q, input_tile(inputs, step, K, width).T))
                softmax, weights, _, _ = online_softmax(start_softmax(s), s, scale)
                p = dropped(weights, kept_by_dropout(context, arrays)).rounded(element)
                factor, lse = finish_softmax(softmax, scale, sink_of(params.mods.sinks, loop.head, scale))
                for part in range(width // slice_width):
                    o = matmul(p, input_tile(inputs, step, V, width).column_block(part, slice_width))
                    out = (o * dropout_scaled(factor, params.mods)).rounded(element)
                    store_tokens(out, params.out, loop.rows, context.row, part * slice_width)
                if params.lse.size:
                    store_column_vector(params.lse, (seq.batch, step.head, seq.start), lse, context.row, seq.length)
            if not prefetches and following.sequence < stop:
                cuda.syncthreads()
                load(params, following, following.sequence != step.sequence)
            step = following

    return Kernel(short_forward, threads, layout.nbytes, config.resident_blocks)


def build_backward(config: Config, adds_dbias: bool, stores_dbias: bool, knows_row_sums: bool) -> Kernel:
    """A block has all of a sequence's keys, so dQ needs no sums in global memory.

    In each step, a warp first takes 16 queries: it leaves their P and dS in shared memory, and writes their dQ. It then
    takes 16 keys, and adds to their dK and dV. A bias's gradient is added to float32 sums if the bias broadcasts, and
    is otherwise stored.

    D is computed from O. rowsum(P * dP) would save reading O, but is wrong when `out` and `lse` were merged over more
    keys than this call has. As in `key_offsets`, dQ is corrected by the error in each row's sum of dS, times the keys'
    mean. Here that is P K.
    """
    element, tile, width, warps = Element(config.element, config.capability), config.tile, config.width, config.warps
    has_bias, bias_element = bool(config.bias_element), Element(config.bias_element or config.element)
    threads, layout, score_layout = WARP * warps, config.shared_memory(), ScoreLayout(False, WARP_ROWS, tile)
    inputs, scores = buffers(element, layout, "inputs", "scores")
    adds_pairs, probabilities = config.capability >= HOPPER, probabilities_for(element)
    lse_factor = float32(1 if element.is_wide else LOG2_E)  # see `Statistics`

    @inline
    def load(params: BackwardParams, step: Step, with_keys: bool, warp: int) -> Tile:
        """Starts to load a step's tiles, and returns the LSE of this warp's queries."""
        loop = mainloop_at(step, params.shape, tile)
        load_tokens(input_tile(inputs, step, Q, width), params.q, loop.rows, step.row, threads)
        load_tokens(input_tile(inputs, step, DOUT, width), params.dout, loop.rows, step.row, threads)
        load_tokens(input_tile(inputs, step, OUT, width), params.out, loop.rows, step.row, threads)
        if with_keys:
            load_tokens(input_tile(inputs, step, K, width), params.k, loop.columns, 0, threads)
            load_tokens(input_tile(inputs, step, V, width), params.v, loop.columns, 0, threads)
        commit_group(element)
        queries, _ = score_layout.positions(step.row + WARP_ROWS * warp, 0)
        return apply(_lse_of, params.lse, loop.rows, queries)

    @inline
    def without_key_mean(
        k: SharedTile, own_scores: SharedTile, weights: Tile, lse: Tile, delta: Tile, dlse: Tile, sink: Real
    ) -> Tile:
        """A warp's dS K, from its P and dS in shared memory. `weights` are the sums of P before dropout."""
        kept, ds = own_scores.column_block(0, tile), own_scores.column_block(1, tile)
        missing = apply(missing_ds, row_sums(ds), weights, lse, delta, dlse, sink)
        return matmul(ds, k, plus=matmul(kept, k) * apply(_for_each_kept, missing, weights, row_sums(kept)))

    @cuda.jit
    def short_backward(params: BackwardParams) -> None:
        (step, stop), warp = first_step(params, tile), warp_number()
        if step.sequence >= stop:
            return
        next_lse = load(params, step, True, warp)
        bias, holds_bias = zeros(WARP_ROWS, tile).rounded(bias_element) if has_bias else None, False
        dk, dv, dbias = zeros(WARP_ROWS, width), zeros(WARP_ROWS, width), zeros(WARP_ROWS, tile)

        while step.sequence < stop:
            loop, following = mainloop_at(step, params.shape, tile), step_after(step, params, stop, tile)
            context = score_context(params.mods, loop, score_layout, step.row + WARP_ROWS * warp)
            ends_sequence, natural_lse = following.sequence != step.sequence, next_lse
            if has_bias:
                if not holds_bias:
                    bias = load_bias(context).rounded(bias_element)
                holds_bias = same_part(params.mods.bias.values, step, following)  # type: ignore[union-attr]
            arrays = step_at(context, 0, True, bias)
            wait_for_groups(element, 0)
            if following.sequence < stop:
                next_lse = load(params, following, ends_sequence, warp)

            q, dout = input_tile(inputs, step, Q, width), input_tile(inputs, step, DOUT, width)
            k, v = input_tile(inputs, step, K, width), input_tile(inputs, step, V, width)
            own_keys, keys = k.row_block(warp, WARP_ROWS), int32(loop.columns.seq.length - WARP_ROWS * warp)
            has_offset = _share_an_offset(matmul(own_keys, own_keys.T), keys) if knows_row_sums else False
            own_dout = dout.row_block(warp, WARP_ROWS).read()
            own_out = input_tile(inputs, step, OUT, width).row_block(warp, WARP_ROWS).read()
            dot = (own_dout.widened() * own_out.widened()).row_sum()
            queries = dot.numbered_rows(context.row)
            lse, delta = apply(_statistics, natural_lse, lse_factor, dot, params.dlse, loop.rows, queries)
            s, saved = logits(context, arrays, matmul(q.row_block(warp, WARP_ROWS), k.T))  # S = Q K'
            p, kept = probabilities(s, params.softmax_scale, lse), kept_by_dropout(context, arrays)
            own_scores = scores.stage().row_block(warp, WARP_ROWS)
            own_scores.column_block(0, tile).write(dropped(p, kept).rounded(element))
            dp = dropped(matmul(own_dout, v.T), kept)  # dP = dO V'
            ds = score_gradients(context, arrays, p, dp, delta, saved, None).rounded(element)
            own_scores.column_block(1, tile).write(ds)
            dlogits = p * (dropout_scaled(dp, params.mods) - delta)
            if adds_dbias:
                dbias = dbias + dlogits
            if stores_dbias:
                store_tile(params.dbias, (step.sequence, step.head), dlogits.rounded(bias_element), context.row)
            weights = p.lane_sum()

            if not knows_row_sums:
                cuda.syncthreads()
                dq = matmul(ds, k)
            elif any_in_block(has_offset):
                sink = sink_of(params.mods.sinks, loop.head, params.scale)
                dq = without_key_mean(k, own_scores, weights.row_sum(), natural_lse, delta, dot - delta, sink)
            else:
                dq = matmul(ds, k)
            store_tokens((dq * params.scale).rounded(element), params.dq, loop.rows, context.row)
            dv = matmul(scores.stage().column_block(warp, WARP_ROWS).T, dout, plus=dv)  # dV += P' dO
            dk = matmul(scores.stage().column_block(warps + warp, WARP_ROWS).T, q, plus=dk)  # dK += dS' Q
            if ends_sequence:
                store_tokens((dk * params.scale).rounded(element), params.dk, loop.columns, WARP_ROWS * warp)
                store_tokens(
                    dropout_scaled(dv, params.mods).rounded(element), params.dv, loop.columns, WARP_ROWS * warp
                )
                dk, dv = zeros(WARP_ROWS, width), zeros(WARP_ROWS, width)
            if adds_dbias:  # noqa: SIM102 - Numba drops only a branch on a constant
                if following.sequence >= stop or not same_part(params.dbias, step, following):
                    limits = params.shape.queries.tokens, params.shape.keys.tokens
                    add_tile(
                        params.dbias, (step.sequence, step.head), dbias, (context.row, 0), limits, False, adds_pairs
                    )
                    dbias = zeros(WARP_ROWS, tile)
            step = following

    return Kernel(short_backward, threads, layout.nbytes, config.resident_blocks)


@inline
def _share_an_offset(products: Tile, keys: int) -> bool:
    """Whether the mean of up to 16 keys is most of their length, from their products with each other."""
    diagonal = -_LEAST_SHARE * float32(min(keys, WARP_ROWS) - 1)
    terms = apply(_times_on_diagonal, products, products.numbered_rows(0), products.numbered_columns(0), diagonal)
    return (sum_over_lanes(terms.lane_total(), WARP) > 0) & (keys > 1)


@inline
def _times_on_diagonal(value: Real, row: int, column: int, factor: Real) -> Real:
    return value * factor if row == column else value


@inline
def _for_each_kept(missing: Real, weights: Real, kept: Real) -> Real:
    return missing * weights / kept if kept > 0 else float32(0)


@inline
def _lse_of(lse: Array, queries: Tokens, i: int) -> Real:
    return lse[_index_of(queries, i)] if i < queries.seq.length else float32(-math.inf)


@inline
def _statistics(lse: Real, factor: Real, dot: Real, dlse: Array | None, queries: Tokens, i: int) -> tuple[Real, Real]:
    """A query's LSE and D, as `Statistics` has them."""
    if lse == float32(-math.inf):
        return float32(math.inf), float32(0)
    return rounded_up_if_huge(lse * factor, _HUGE_LSE), dot - gradient_at(dlse, _index_of(queries, i))


@inline
def _index_of(queries: Tokens, i: int) -> tuple[int, int, int]:
    return uint32(queries.seq.batch), uint32(queries.head), uint32(queries.seq.start + i)
