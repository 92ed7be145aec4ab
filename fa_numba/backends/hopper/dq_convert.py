"""The kernel after the fused one. Each block takes one granule of queries."""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.mainloop import Tokens
from fa_numba.algorithm.params import Array, Geometry, Order, Real, Statistics
from fa_numba.algorithm.scheduler import granule_at
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.backends.hopper.configs import dq_share
from fa_numba.backends.hopper.params import Source
from fa_numba.backends.hopper.producer import store_rows
from fa_numba.hardware.dq_accum import read_sums
from fa_numba.hardware.pipeline import Layout, SharedMemory
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tma import publish_writes
from fa_numba.hardware.warps import WARPGROUP, await_earlier_kernels
from fa_numba.runtime.program import Kernel

_THREADS = 2 * WARPGROUP


def build(element: str, d: int, granule: int) -> Kernel:
    """Turn the fused kernel's sums, which are transposed and in register order, into rows of dQ."""
    queries = dq_share(d, granule)
    by_features = queries == granule
    memory = SharedMemory()
    layout = Layout(memory.tiles(SharedTile.of(element, granule, d), 1))

    @cuda.jit
    def hopper_dq(
        geometry: Geometry, order: Order, statistics: Statistics, sums: Array, states: Array, scale: Real, dq: Source
    ) -> None:
        tile = layout.open().next()
        await_earlier_kernels()
        head, row = granule_at(order, geometry, cuda.blockIdx.x, granule)
        if row >= head.queries.length:
            return
        batch, number, first = first_statistic(statistics, geometry, head)
        group = cuda.threadIdx.x >> 7
        fragment = read_sums(sums, states, (batch, number, first + row + group * (granule // 2)), queries)
        share = tile.panel(group) if by_features else tile.row_block(group, queries)
        share.T.write((fragment * scale).rounded(element))
        publish_writes()
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            store_rows(tile, dq, Tokens(head.queries, number), row)

    return Kernel(hopper_dq, _THREADS, memory.nbytes, resident_blocks=4, starts_early=True)
