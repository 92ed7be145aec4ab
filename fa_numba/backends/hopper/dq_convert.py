"""The kernel after the fused one. It turns dq_accum, which is transposed and in register order, into rows of dQ."""

from __future__ import annotations

from typing import Any

from numba import cuda

from fa_numba.algorithm.mainloop import Tokens
from fa_numba.algorithm.params import Array, ProblemShape, Real, Statistics, TileSchedule
from fa_numba.algorithm.scheduler import first_tile, query_block_at
from fa_numba.algorithm.sequences import Head
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.backends.hopper.params import DQ_ROWS, TmaArray, dq_share
from fa_numba.backends.hopper.producer import corner_of
from fa_numba.dsl.numbers import clamp, inline, int32
from fa_numba.hardware.constants import ATOM_COLUMNS, WARPGROUP
from fa_numba.hardware.dq_accum import read_stage_sums
from fa_numba.hardware.elements import Element
from fa_numba.hardware.gmem import element_address
from fa_numba.hardware.pipeline import PipelineLayout
from fa_numba.hardware.tma import store_tile
from fa_numba.hardware.warps import grid_dependency_wait
from fa_numba.runtime.program import Kernel


@inline
def share_of_sums(
    shape: ProblemShape, statistics: Statistics, arrays: Any, head: Head, row: int, half: int, block: int, share: int
) -> tuple[int, int, int]:
    """For one consumer's `share` of a `block` of queries: the addresses of its sums and their state, and its floats.

    Packed sequences may be tiny, so their last block has sums only for the queries that exist.
    """
    (sums, states), (batch, number, first) = arrays, first_statistic(statistics, shape, head)
    start, ahead, queries = first, int32(half * (block // 2)), int32(share)
    if shape.queries.offsets is not None:
        start = int32(first_tile(shape.queries.offsets, head.queries, head.sequence, DQ_ROWS) * DQ_ROWS)
        rows = min(int32(head.queries.length - row + DQ_ROWS - 1 & -DQ_ROWS), int32(block))
        ahead = int32(half * (rows >> 1)) if share == block else ahead
        queries = rows if share == block else clamp(rows - ahead, 0, share)
    state = element_address(states, (batch, number, int32(first + row + half * (block // 2))))
    return element_address(sums, (batch, number, int32(start + row + ahead))), state, int32(queries * ATOM_COLUMNS)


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
        half, tile = cuda.threadIdx.x >> 7, dq_smem.stage()
        address, state, _ = share_of_sums(shape, statistics, (dq_accum, states), head, row, half, query_block, queries)
        sums = read_stage_sums(address, state, queries)
        share = tile.column_block(half, ATOM_COLUMNS) if splits_by_features else tile.row_block(half, queries)
        share.T.warp_rows().write((sums * scale).rounded(element))
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            store_tile(tile, dq.tensor_map, corner_of(dq, Tokens(head.queries, head.number), row))

    return Kernel(hopper_dq, 2 * WARPGROUP, layout.nbytes, resident_blocks=4, uses_pdl=True)
