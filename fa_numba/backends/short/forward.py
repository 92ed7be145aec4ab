"""The forward pass. Each warp has 16 queries, and sees all their keys at once."""

from __future__ import annotations

import math

from numba import cuda

from fa_numba.algorithm.score_mods import sink_of
from fa_numba.algorithm.score_tiles import ScoreLayout, dropout_scaled, dropped, kept_by_dropout, score_context
from fa_numba.algorithm.softmax import finish_softmax, online_softmax, start_softmax
from fa_numba.backends.mma.tile_io import load_tokens, store_tokens
from fa_numba.backends.short.params import SLICE, Config, ForwardParams
from fa_numba.backends.short.scores import load_bias, logits
from fa_numba.backends.short.steps import K, Q, Step, V, first_step, input_tile, mainloop_at, same_part, step_after
from fa_numba.dsl.numbers import inline
from fa_numba.hardware.constants import WARP, WARP_ROWS
from fa_numba.hardware.cp_async import commit_group, wait_for_groups
from fa_numba.hardware.elements import Element
from fa_numba.hardware.gmem import store_column_vector
from fa_numba.hardware.mma import matmul
from fa_numba.hardware.smem import buffers
from fa_numba.hardware.tiles import zeros
from fa_numba.hardware.warps import warp_number
from fa_numba.runtime.program import Kernel


def build(config: Config) -> Kernel:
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
        (step, stop), warp, scale = first_step(params.schedule, params.shape), warp_number(), params.softmax_scale
        load(params, step, True)
        bias, holds_bias = zeros(WARP_ROWS, tile).rounded(bias_element) if has_bias else None, False

        while step.sequence < stop:
            loop, following = mainloop_at(step, params.shape, tile), step_after(step, params.shape, tile)
            context = score_context(params.mods, loop, score_layout, step.row + WARP_ROWS * warp)
            if has_bias:
                if not holds_bias:
                    bias = load_bias(context).rounded(bias_element)
                holds_bias = same_part(params.mods.bias.values, step, following)  # type: ignore[union-attr]
            wait_for_groups(element, 0)
            if prefetches and following.sequence < stop:
                load(params, following, following.sequence != step.sequence)

            seq = loop.rows.seq
            if context.row < seq.length:
                q = input_tile(inputs, step, Q, width).row_block(warp, WARP_ROWS)
                s, _ = logits(context, matmul(q, input_tile(inputs, step, K, width).T), bias)
                softmax, weights, _, _ = online_softmax(start_softmax(s), s, scale)
                p = dropped(weights, kept_by_dropout(context, 0)).rounded(element)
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
