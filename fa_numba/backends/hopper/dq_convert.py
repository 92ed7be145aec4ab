"""The kernel after the fused one. Each block takes one granule of queries."""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.mainloop import Tokens
from fa_numba.algorithm.params import Array, ProblemShape, Real, Statistics, TileSchedule
from fa_numba.algorithm.scheduler import query_block_at
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.backends.hopper.configs import dq_share
from fa_numba.backends.hopper.params import Source
from fa_numba.backends.hopper.producer import store_rows
from fa_numba.hardware.dq_accum import read_sums
from fa_numba.hardware.pipeline import Layout, SharedMemory
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tma import publish_writes
from fa_numba.hardware.warps import WARPGROUP, grid_dependency_wait
from fa_numba.runtime.program import Kernel

_THREADS = 2 * WARPGROUP


def build(element: str, d: int, query_block: int) -> Kernel:
    """Turn the fused kernel's sums, which are transposed and in register order, into rows of dQ."""
    queries = dq_share(d, query_block)
    by_features = queries == query_block
    memory = SharedMemory()
    layout = Layout(memory.tiles(SharedTile.of(element, query_block, d), 1))

    @cuda.jit
    def hopper_dq(
        shape: ProblemShape,
        schedule: TileSchedule,
        statistics: Statistics,
        sums: Array,
        states: Array,
        scale: Real,
        dq: Source,
    ) -> None:
        tile = layout.open().next()
        grid_dependency_wait()
        head, row = query_block_at(schedule, shape, cuda.blockIdx.x, query_block)
        if row >= head.queries.length:
            return
        batch, number, first = first_statistic(statistics, shape, head)
        group = cuda.threadIdx.x >> 7
        fragment = read_sums(sums, states, (batch, number, first + row + group * (query_block // 2)), queries)
        share = tile.panel(group) if by_features else tile.row_block(group, queries)
        share.T.write((fragment * scale).rounded(element))
        publish_writes()
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            store_rows(tile, dq, Tokens(head.queries, number), row)

    return Kernel(hopper_dq, _THREADS, memory.nbytes, resident_blocks=4, uses_pdl=True)
