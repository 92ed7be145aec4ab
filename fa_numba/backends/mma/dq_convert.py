"""dQ as unrounded sums in global memory: how a sweep by keys adds to them, and the kernel that turns them into rows.

Each step's tile is cut into one share for each warp, and the shares lie one after the other in register order.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda

from fa_numba.algorithm.mainloop import Route, Tokens, tile_on
from fa_numba.algorithm.params import Array, Geometry, Order, Real, Statistics
from fa_numba.algorithm.scheduler import granule_at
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
    def add_dq(call: BackwardCall, route: Route, step: int, ds: Matrix, k: Matrix, warp: int) -> None:
        down, across = _place(warp, d // features)
        dq = matmul(ds.column_block(down, queries).T, k.column_block(across, features))
        batch, head, first = first_statistic(call.statistics, call.geometry, route.head)
        row = int32(first + tile_on(route, step)[0])
        add_to_sums(call.dq_sums, (batch, head, row, int32(warp * queries * features)), dq, k)

    return add_dq


def build(variant: Variant, sweep: Sweep) -> Kernel:
    element, (d, _), capability = variant
    (queries, features), granule = dq_shares(sweep, d)[0], sweep.columns
    like = Shelf(element, capability).matrix(granule, d)

    @cuda.jit
    def mma_dq(geometry: Geometry, order: Order, statistics: Statistics, sums: Array, scale: Real, dq: Array) -> None:
        head, row = granule_at(order, geometry, cuda.blockIdx.x, granule)
        if row >= head.queries.length:
            return
        warp, (batch, number, first) = warp_number(), first_statistic(statistics, geometry, head)
        down, across = _place(warp, d // features)
        share = read_sums(sums, (batch, number, first + row, warp * queries * features), queries, features, like)
        tokens = Tokens(head.queries, number)
        store_tokens(like.rounded(share * scale), dq, tokens, row + down * queries, across * features)

    return Kernel(mma_dq, WARP * sweep.warps)


@inline
def _place(warp: int, abreast: int) -> tuple[int, int]:
    return int32(uint32(warp) // uint32(abreast)), int32(uint32(warp) % uint32(abreast))
