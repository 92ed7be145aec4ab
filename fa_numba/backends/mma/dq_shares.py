"""How `backward_dkv` adds to dq_accum, and the kernel that then turns dq_accum into rows of dQ.

Each step's tile of dQ is cut into one share for each warp, and the shares lie one after the other.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import cuda

from fa_numba.algorithm.mainloop import Mainloop, Tokens, tile_on
from fa_numba.algorithm.params import Array, ProblemShape, Real, Statistics, TileSchedule
from fa_numba.algorithm.scheduler import query_block_at
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.backends.mma.params import BackwardConfig, BackwardParams, Traits
from fa_numba.backends.mma.tile_io import store_tokens
from fa_numba.dsl.numbers import inline, int32, uint32
from fa_numba.hardware.constants import WARP
from fa_numba.hardware.dq_accum import add_warp_tile, read_warp_sums
from fa_numba.hardware.elements import Element
from fa_numba.hardware.mma import matmul
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.warps import warp_number
from fa_numba.runtime.program import Kernel


def dq_adder(element: Element, config: BackwardConfig, d: int) -> Callable[..., None]:
    queries, features = config.dq_shares(d)[0]

    @inline
    def add_dq(params: BackwardParams, loop: Mainloop, step: int, ds: SharedTile, k: SharedTile, warp: int) -> None:
        down, across = _share_of(warp, d // features)
        dq = matmul(ds.column_block(down, queries).T, k.column_block(across, features), finite=True)
        batch, head, first = first_statistic(params.statistics, params.shape, loop.head)
        row = int32(first + tile_on(loop, step)[0])
        add_warp_tile(params.dq_accum, (batch, head, row, int32(warp * queries * features)), dq, element)

    return add_dq


def build(traits: Traits, config: BackwardConfig) -> Kernel:
    element, d = Element(traits.element, traits.capability), traits.head_dims.d
    (queries, features), query_block = config.dq_shares(d)[0], config.columns

    @cuda.jit
    def mma_dq(
        shape: ProblemShape, schedule: TileSchedule, statistics: Statistics, dq_accum: Array, scale: Real, dq: Array
    ) -> None:
        head, row = query_block_at(schedule, shape, cuda.blockIdx.x, query_block)
        if row >= head.queries.length:
            return
        warp, (batch, number, first) = warp_number(), first_statistic(statistics, shape, head)
        down, across = _share_of(warp, d // features)
        index, tokens = (batch, number, first + row, warp * queries * features), Tokens(head.queries, number)
        share = read_warp_sums(dq_accum, index, queries, features, element)
        store_tokens((share * scale).rounded(element), dq, tokens, row + down * queries, across * features)

    return Kernel(mma_dq, WARP * config.warps)


@inline
def _share_of(warp: int, abreast: int) -> tuple[int, int]:
    """The row and the column of a warp's share."""
    return int32(uint32(warp) // uint32(abreast)), int32(uint32(warp) % uint32(abreast))
