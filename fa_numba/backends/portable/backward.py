"""The backward pass: Algorithm 2 of FlashAttention-2, as two kernels that need no atomics.

Both recompute P = exp(S - L) from the forward's LSE, L, and then dS = P ∘ (dP - D), where dP = dO Vᵀ.
"""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.dropout import philox_state_of
from fa_numba.algorithm.key_offsets import start_sums
from fa_numba.algorithm.mod_gradients import no_pending_sums
from fa_numba.algorithm.params import Array, KeyOffsets, ProblemShape, ScoreMods, TileSchedule
from fa_numba.algorithm.scheduler import work_tile_at
from fa_numba.algorithm.score_mods import sink_of
from fa_numba.algorithm.sequences import head_of, seq_info_of, transposed
from fa_numba.algorithm.tile_ranges import tile_at, tile_range_of
from fa_numba.backends.helpers.backward_preprocess import gradient_at
from fa_numba.backends.portable.configs import ACROSS, COLUMNS, TileConfig
from fa_numba.backends.portable.elements import keys_of, own_place, row_sum, rows_of, softmax_gradient
from fa_numba.backends.portable.matmul import clear_panels, products, store
from fa_numba.runtime.program import Kernel


def build_dq(config: TileConfig, panels: int) -> Kernel:
    """A block owns a tile of queries, and visits the keys that they see."""
    real, rows, scores_shape, slices_shape = config.real, config.rows, config.scores, config.slices
    lanes, down, dq_shape = config.threads // rows, config.threads // ACROSS, (panels, *config.own)
    multiply, add_product = products(config)

    @cuda.jit
    def portable_dq(
        shape: ProblemShape,
        mods: ScoreMods,
        schedule: TileSchedule,
        sparse_tiles: Array | None,
        q: Array,
        k: Array,
        v: Array,
        dout: Array,
        lse: Array,
        deltas: Array,
        dq: Array,
        dlse: Array | None,
        offsets: KeyOffsets | None,
    ) -> None:
        sequence, number, i = work_tile_at(schedule, shape.queries, shape.sequences, cuda.blockIdx.x, rows)
        head = head_of(shape, sequence, number)
        if i >= head.queries.length:
            return
        S = cuda.shared.array(scores_shape, real, alignment=16)
        dP = dS = cuda.shared.array(scores_shape, real, alignment=16)
        slices = cuda.shared.array(slices_shape, real, alignment=16)
        dQ = cuda.local.array(dq_shape, real)
        Q, dO = rows_of(q, head.queries, number, i), rows_of(dout, head.queries, number, i)
        L, D = rows_of(lse, head.queries, number, 0), rows_of(deltas, head.queries, number, 0)
        rng = philox_state_of(mods.dropout, head)
        r, first_c = own_place(lanes)

        clear_panels(dQ)
        dmod_args, ds_sum, p_sum = no_pending_sums(mods), real(0), real(0)
        tile_range = tile_range_of(sparse_tiles, head, head.queries, head.window, i, rows, COLUMNS)
        for step in range(tile_range.steps):
            j, _ = tile_at(sparse_tiles, head, tile_range, step, COLUMNS)
            K, V = keys_of(k, head, j), keys_of(v, head, j)
            multiply(S, Q, K, slices)  # S = Q Kᵀ
            multiply(dP, dO, V, slices)  # dP = dO Vᵀ
            for c in range(first_c, COLUMNS, lanes):
                gradient = softmax_gradient(mods, head, rng, S[r, c], dP[r, c], L, D, i + r, j + c)
                dS[r, c], ds_sum, p_sum = gradient.dscore, ds_sum + gradient.dscore, p_sum + gradient.probability
                dmod_args = dmod_args.plus(mods, gradient.dlogit, gradient.biased, gradient.inputs)
            add_product(dQ, dS, K, slices)  # dQ += dS K
        dmod_args.flush()
        store(rows_of(dq, head.queries, number, i), dQ, mods.scale, down)
        if offsets is not None:  # in 16 bits, for the correction of `key_offsets`
            token, sums = (
                (head.queries.batch, number, head.queries.start + i + r),
                (row_sum(ds_sum, lanes), row_sum(p_sum, lanes)),
            )
            if first_c == 0 and r < Q.shape[0]:
                sink = sink_of(mods.sinks, head, real(0))
                start_sums(offsets, token, lse[token], deltas[token], gradient_at(dlse, token), sink, sums)

    return Kernel(portable_dq, config.threads, resident_blocks=config.resident_blocks)


def build_dkv(config: TileConfig, key_panels: int, value_panels: int) -> Kernel:
    """A block owns a tile of keys, and visits the queries that see them, in each head of their group.

    Its tiles have a row for each key: they are Sᵀ, Pᵀ, dPᵀ and dSᵀ.
    """
    real, rows, scores_shape, slices_shape = config.real, config.rows, config.scores, config.slices
    lanes, down = config.threads // rows, config.threads // ACROSS
    dk_shape, dv_shape = (key_panels, *config.own), (value_panels, *config.own)
    multiply, add_product = products(config)

    @cuda.jit
    def portable_dkv(
        shape: ProblemShape,
        mods: ScoreMods,
        schedule: TileSchedule,
        sparse_tiles: Array | None,
        q: Array,
        k: Array,
        v: Array,
        dout: Array,
        lse: Array,
        deltas: Array,
        dk: Array,
        dv: Array,
    ) -> None:
        sequence, kv_number, j = work_tile_at(schedule, shape.keys, shape.sequences, cuda.blockIdx.x, rows)
        keys = seq_info_of(shape.keys, sequence)
        if j >= keys.length:
            return
        S = P = cuda.shared.array(scores_shape, real, alignment=16)
        dP = dS = cuda.shared.array(scores_shape, real, alignment=16)
        slices = cuda.shared.array(slices_shape, real, alignment=16)
        dK, dV = cuda.local.array(dk_shape, real), cuda.local.array(dv_shape, real)
        K, V = rows_of(k, keys, kv_number, j), rows_of(v, keys, kv_number, j)
        r, first_c = own_place(lanes)

        clear_panels(dK)
        clear_panels(dV)
        for head_in_group in range(shape.group):
            head = head_of(shape, sequence, kv_number * shape.group + head_in_group)
            L, D = rows_of(lse, head.queries, head.number, 0), rows_of(deltas, head.queries, head.number, 0)
            rng = philox_state_of(mods.dropout, head)
            tile_range = tile_range_of(sparse_tiles, head, keys, transposed(head.window), j, rows, COLUMNS)
            for step in range(tile_range.steps):
                i, _ = tile_at(sparse_tiles, head, tile_range, step, COLUMNS)
                Q, dO = rows_of(q, head.queries, head.number, i), rows_of(dout, head.queries, head.number, i)
                multiply(S, K, Q, slices)  # Sᵀ = K Qᵀ
                multiply(dP, V, dO, slices)  # dPᵀ = V dOᵀ
                for c in range(first_c, COLUMNS, lanes):
                    gradient = softmax_gradient(mods, head, rng, S[r, c], dP[r, c], L, D, i + c, j + r)
                    P[r, c], dS[r, c] = gradient.weight, gradient.dscore
                add_product(dV, P, dO, slices)  # dV += Pᵀ dO
                add_product(dK, dS, Q, slices)  # dK += dSᵀ Q
        store(rows_of(dk, keys, kv_number, j), dK, mods.scale, down)
        store(rows_of(dv, keys, kv_number, j), dV, real(1), down)

    return Kernel(portable_dkv, config.threads, resident_blocks=config.resident_blocks)
