"""dQ as unrounded sums in global memory: how a sweep by keys adds to them, and the kernel that turns them into rows.

Each step's tile is cut into one share for each warp, and the shares lie one after the other in register order.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda

from fa_numba.algorithm.mainloop import Mainloop, Tokens, tile_on
from fa_numba.algorithm.params import Array, ProblemShape, Real, Statistics, TileSchedule
from fa_numba.algorithm.scheduler import query_block_at
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.backends.mma.configs import Sweep, Variant, dq_shares
from fa_numba.backends.mma.params import BackwardCall
from fa_numba.backends.mma.tile_io import store_tokens
from fa_numba.dsl.numbers import inline, int32, uint32
from fa_numba.hardware.cp_async import add_to_sums, read_sums
from fa_numba.hardware.matrices import Matrix, Shelf
from fa_numba.hardware.mma import matmul
from fa_numba.hardware.warps import WARP, warp_number
from fa_numba.runtime.program import Kernel


def adder(sweep: Sweep, d: int) -> Callable[..., None]:
    queries, features = dq_shares(sweep, d)[0]

    @inline
    def add_dq(call: BackwardCall, loop: Mainloop, step: int, ds: Matrix, k: Matrix, warp: int) -> None:
        down, across = _place(warp, d // features)
        dq = matmul(ds.column_block(down, queries).T, k.column_block(across, features))
        batch, head, first = first_statistic(call.statistics, call.shape, loop.head)
        row = int32(first + tile_on(loop, step)[0])
        add_to_sums(call.dq_accum, (batch, head, row, int32(warp * queries * features)), dq, k)

    return add_dq


def build(variant: Variant, sweep: Sweep) -> Kernel:
    element, (d, _), capability = variant
    (queries, features), query_block = dq_shares(sweep, d)[0], sweep.columns
    cast_like = Shelf(element, capability).matrix(query_block, d)

    @cuda.jit
    def mma_dq(
        shape: ProblemShape, schedule: TileSchedule, statistics: Statistics, sums: Array, scale: Real, dq: Array
    ) -> None:
        head, row = query_block_at(schedule, shape, cuda.blockIdx.x, query_block)
        if row >= head.queries.length:
            return
        warp, (batch, number, first) = warp_number(), first_statistic(statistics, shape, head)
        down, across = _place(warp, d // features)
        share = read_sums(sums, (batch, number, first + row, warp * queries * features), queries, features, cast_like)
        tokens = Tokens(head.queries, number)
        store_tokens(cast_like.rounded(share * scale), dq, tokens, row + down * queries, across * features)

    return Kernel(mma_dq, WARP * sweep.warps)


@inline
def _place(warp: int, abreast: int) -> tuple[int, int]:
    return int32(uint32(warp) // uint32(abreast)), int32(uint32(warp) % uint32(abreast))
