"""The forward pass: Algorithm 1 of FlashAttention-2 (Dao, 2023), in its symbols.

A block owns a tile of queries, from query i on. It visits each tile of keys that they may see, and keeps for each row
the largest logit so far, m, the sum l of exp(logit - m), and the output O before its division by l. So the scores S
and their weights P never leave the chip. They share one array, as P replaces S.
"""

# ruff: noqa: E741 (O and l are the paper's names)
from __future__ import annotations

import math
from collections.abc import Callable

from numba import cuda

from fa_numba.algorithm.dropout import philox_state_of
from fa_numba.algorithm.kv_scales import times_k_scale, times_v_scale
from fa_numba.algorithm.params import Array, ProblemShape, ScoreMods, TileSchedule
from fa_numba.algorithm.scalar_softmax import reciprocal, weight
from fa_numba.algorithm.scheduler import work_tile_at
from fa_numba.algorithm.score_mods import sink_of
from fa_numba.algorithm.sequences import head_of
from fa_numba.algorithm.tile_ranges import tile_at, tile_range_of
from fa_numba.backends.portable.configs import ACROSS, COLUMNS, TileConfig
from fa_numba.backends.portable.elements import (
    after_dropout,
    keys_of,
    own_place,
    paged_keys_of,
    row_max,
    row_sum,
    rows_of,
    visible_logit,
)
from fa_numba.backends.portable.matmul import clear_panels, products, scale_rows, store
from fa_numba.runtime.program import Kernel


def build_paged(config: TileConfig, panels: int) -> Kernel:
    return build(config, panels, paged_keys_of)


def build(config: TileConfig, panels: int, keys_of: Callable[..., Array] = keys_of) -> Kernel:
    real, rows, scores_shape, slices_shape = config.real, config.rows, config.scores, config.slices
    lanes, down, output_shape = config.threads // rows, config.threads // ACROSS, (panels, *config.own)
    multiply, add_product = products(config)

    @cuda.jit
    def portable_forward(
        shape: ProblemShape,
        mods: ScoreMods,
        schedule: TileSchedule,
        sparse_tiles: Array | None,
        q: Array,
        k: Array,
        v: Array,
        out: Array,
        lse: Array | None,
    ) -> None:
        sequence, number, i = work_tile_at(schedule, shape.queries, shape.sequences, cuda.blockIdx.x, rows)
        head = head_of(shape, sequence, number)
        if i >= head.queries.length:
            return
        S = P = cuda.shared.array(scores_shape, real, alignment=16)
        slices = cuda.shared.array(slices_shape, real, alignment=16)
        factors = cuda.shared.array(rows, real)
        O = cuda.local.array(output_shape, real)
        Q, rng = rows_of(q, head.queries, number, i), philox_state_of(mods.dropout, head)
        r, first_c = own_place(lanes)

        clear_panels(O)
        m, l = sink_of(mods.sinks, head, real(0)), real(1)  # a sink is a key that has been visited already
        tile_range = tile_range_of(sparse_tiles, head, head.queries, head.window, i, rows, COLUMNS)
        for step in range(tile_range.steps):
            j, _ = tile_at(sparse_tiles, head, tile_range, step, COLUMNS)
            K, V = keys_of(k, head, j), keys_of(v, head, j)
            multiply(S, Q, K, slices)  # S = Q Kᵀ

            m_new = m
            for c in range(first_c, COLUMNS, lanes):
                S[r, c] = visible_logit(mods, head, times_k_scale(S[r, c], shape.cache, head.kv_number), i + r, j + c)
                m_new = max(m_new, S[r, c])
            m_new = row_max(m_new, lanes)

            l_tile = real(0)
            for c in range(first_c, COLUMNS, lanes):
                p = weight(S[r, c], m_new)  # exp(S - m)
                l_tile += p
                P[r, c] = after_dropout(p, mods.dropout, rng, i + r, j + c)
            alpha = weight(m, m_new)  # what was summed against the old maximum shrinks by this much
            m, l = m_new, alpha * l + row_sum(l_tile, lanes)

            if first_c == 0:
                factors[r] = alpha
            cuda.syncthreads()
            scale_rows(O, factors)
            add_product(O, P, V, slices)  # O = alpha O + P V

        if first_c == 0:
            factors[r] = reciprocal(l)
            if lse is not None and r < Q.shape[0]:
                rows_of(lse, head.queries, number, i)[r] = m + math.log(l)
        cuda.syncthreads()
        scale_rows(O, factors)
        store(rows_of(out, head.queries, number, i), O, times_v_scale(real(1), shape.cache, head.kv_number), down)

    return Kernel(portable_forward, config.threads, resident_blocks=config.resident_blocks)
