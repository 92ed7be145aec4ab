"""The kernel after the fused one. It turns dq_accum, which is transposed and in register order, into rows of dQ."""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.mainloop import Tokens
from fa_numba.algorithm.params import Array, ProblemShape, Real, Statistics, TileSchedule
from fa_numba.algorithm.scheduler import query_block_at
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.backends.hopper.params import TmaArray, dq_share
from fa_numba.backends.hopper.producer import corner_of
from fa_numba.hardware.constants import ATOM_COLUMNS, WARPGROUP
from fa_numba.hardware.dq_accum import read_stage_sums
from fa_numba.hardware.elements import Element
from fa_numba.hardware.pipeline import PipelineLayout
from fa_numba.hardware.tma import store_tile
from fa_numba.hardware.warps import grid_dependency_wait
from fa_numba.runtime.program import Kernel


def build(element_name: str, d: int, query_block: int) -> Kernel:
    element, queries = Element(element_name), dq_share(d, query_block)
    splits_by_features, layout = queries == query_block, PipelineLayout(element)
    dq_smem = layout.buffer(query_block, d)

    @cuda.jit
    def hopper_dq(
        shape: ProblemShape,
        schedule: TileSchedule,
        statistics: Statistics,
        dq_accum: Array,
        states: Array,
        scale: Real,
        dq: TmaArray,
    ) -> None:
        grid_dependency_wait()
        head, row = query_block_at(schedule, shape, cuda.blockIdx.x, query_block)
        if row >= head.queries.length:
            return
        batch, number, first = first_statistic(statistics, shape, head)
        half, tile = cuda.threadIdx.x >> 7, dq_smem.stage()
        sums = read_stage_sums(dq_accum, states, (batch, number, first + row + half * (query_block // 2)), queries)
        share = tile.column_block(half, ATOM_COLUMNS) if splits_by_features else tile.row_block(half, queries)
        share.T.warp_rows().write((sums * scale).rounded(element))
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            store_tile(tile, dq.tensor_map, corner_of(dq, Tokens(head.queries, number), row))

    return Kernel(hopper_dq, 2 * WARPGROUP, layout.nbytes, resident_blocks=4, uses_pdl=True)
