"""Turns a block mask into the lists of tiles that `tile_ranges` reads. A warp makes one list."""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.params import Array, BlockSparsity, ProblemShape
from fa_numba.algorithm.score_mods import element
from fa_numba.algorithm.sequences import Head, Window, head_of, transposed
from fa_numba.algorithm.tile_ranges import tiles_in_window
from fa_numba.backends.helpers.configs import THREADS
from fa_numba.backends.helpers.thread_indices import lane, own_row
from fa_numba.dsl.numbers import inline, int32, quotient, uint32
from fa_numba.hardware.constants import EVERY_LANE, WARP
from fa_numba.runtime.program import Kernel


def build() -> Kernel:
    @cuda.jit
    def list_tiles(
        sparse_tiles: Array, shape: ProblemShape, blocks: BlockSparsity, rows: int, columns: int, by_keys: int
    ) -> None:
        """With `by_keys`, `blocks` comes transposed."""
        exists, (sequence, number, row_tile) = own_row(sparse_tiles)
        if not exists:
            return
        head, row = head_of(shape, int32(sequence), int32(number)), int32(int32(row_tile) * rows)
        window = transposed(head.window) if by_keys else head.window
        tile_range, count = tiles_in_window(window, row, rows, columns), 0
        for first_step in range(0, tile_range.steps, WARP):
            tile, live, dead = tile_range.first + first_step + lane(), False, False
            if first_step + lane() < tile_range.steps:
                live, dead = _blocks_under(blocks, head, window, row, rows, tile * columns, columns)
            votes = uint32(cuda.ballot_sync(EVERY_LANE, live))
            if live:
                sparse_tiles[sequence, number, row_tile, 1 + count + cuda.popc(uint32(votes & (1 << lane()) - 1))] = (
                    2 * tile + dead
                )
            count += cuda.popc(votes)
        if lane() == 0:
            sparse_tiles[sequence, number, row_tile, 0] = count

    return Kernel(list_tiles, THREADS)


@inline
def _blocks_under(
    blocks: BlockSparsity, head: Head, window: Window, row: int, rows: int, column: int, columns: int
) -> tuple[bool, bool]:
    """Whether a tile touches a live block, and whether it touches a dead one, within the sequence's lengths."""
    last_row, last_column = min(row + rows, window.rows) - 1, min(column + columns, window.columns) - 1
    live = dead = False
    for i in range(quotient(row, blocks.queries), quotient(last_row, blocks.queries) + 1):
        for j in range(quotient(column, blocks.keys), quotient(last_column, blocks.keys) + 1):
            flag = element(blocks.live, head, int32(i), int32(j)) != 0
            live, dead = live | flag, dead | (not flag)
    return live, dead
