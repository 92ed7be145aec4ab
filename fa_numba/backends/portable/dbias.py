"""The gradient of the bias. A block owns a tile of it, and visits every tile of scores that the tile was added to."""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.dropout import philox_state_of
from fa_numba.algorithm.params import Array, ProblemShape, ScoreMods
from fa_numba.algorithm.sequences import Head, head_of
from fa_numba.algorithm.tile_ranges import tile_at, tile_range_of
from fa_numba.backends.portable.configs import ACROSS, COLUMNS, TileConfig
from fa_numba.backends.portable.elements import keys_of, own_place, rows_of, softmax_gradient
from fa_numba.backends.portable.matmul import add_tile, clear_panels, products, store
from fa_numba.dsl.numbers import inline, int32, unravel
from fa_numba.runtime.program import Kernel


def build(config: TileConfig) -> Kernel:
    real, rows, scores_shape, slices_shape = config.real, config.rows, config.scores, config.slices
    lanes, down, sum_shape = config.threads // rows, config.threads // ACROSS, (1, *config.own)
    multiply, _ = products(config)

    @cuda.jit
    def portable_dbias(
        shape: ProblemShape,
        mods: ScoreMods,
        sparse_tiles: Array | None,
        q: Array,
        k: Array,
        v: Array,
        dout: Array,
        lse: Array,
        deltas: Array,
        sums: Array,
        grid: tuple[int, ...],
        repeats: tuple[int, ...],
    ) -> None:
        """`grid` counts the tiles of `sums` along each axis, and `repeats` how many tiles of scores fold onto one."""
        S = cuda.shared.array(scores_shape, real, alignment=16)
        dP = dS = cuda.shared.array(scores_shape, real, alignment=16)
        slices = cuda.shared.array(slices_shape, real, alignment=16)
        total = cuda.local.array(sum_shape, real)
        r, first_c = own_place(lanes)

        clear_panels(total)
        own = unravel(cuda.blockIdx.x, grid)
        for repeat in range(repeats[0] * repeats[1] * repeats[2] * repeats[3]):
            fold = unravel(repeat, repeats)
            head = head_of(shape, int32(own[0] + fold[0]), int32(own[1] + fold[1]))
            i, j = int32(int32(own[2] + fold[2]) * rows), int32(int32(own[3] + fold[3]) * COLUMNS)
            if i < head.queries.length and _is_visited(sparse_tiles, head, i, j, rows):
                Q, dO = rows_of(q, head.queries, head.number, i), rows_of(dout, head.queries, head.number, i)
                K, V = keys_of(k, head, j), keys_of(v, head, j)
                L, D = rows_of(lse, head.queries, head.number, 0), rows_of(deltas, head.queries, head.number, 0)
                rng = philox_state_of(mods.dropout, head)
                multiply(S, Q, K, slices)
                multiply(dP, dO, V, slices)
                for c in range(first_c, COLUMNS, lanes):
                    dS[r, c] = softmax_gradient(mods, head, rng, S[r, c], dP[r, c], L, D, i + r, j + c).dbias
                cuda.syncthreads()
                add_tile(total, dS, down)
        store(sums[own[0], own[1], int32(own[2]) * rows :, int32(own[3]) * COLUMNS :], total, real(1), down)

    return Kernel(portable_dbias, config.threads, resident_blocks=config.resident_blocks)


@inline
def _is_visited(sparse_tiles: Array | None, head: Head, i: int, j: int, rows: int) -> bool:
    """Whether the queries from `i` on meet the keys from `j` on in their tile range, which is in ascending order."""
    tile_range = tile_range_of(sparse_tiles, head, head.queries, head.window, i, rows, COLUMNS)
    low, high = 0, tile_range.steps
    while low < high:
        middle = (low + high) >> 1
        column = tile_at(sparse_tiles, head, tile_range, middle, COLUMNS)[0]
        if column == j:
            return True
        if column < j:
            low = middle + 1
        else:
            high = middle
    return False
