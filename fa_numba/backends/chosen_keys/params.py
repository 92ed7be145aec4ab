"""What the backward kernels are compiled for, and their parameters. This file imports no Numba."""

from __future__ import annotations

from typing import NamedTuple

from fa_numba.algorithm.params import Array, Divisor, KeyLists, ProblemShape, Real, ScoreMods, Statistics, TileSchedule
from fa_numba.backends.planning.head_dims import HeadDims
from fa_numba.hardware.constants import WARP_ROWS, WARPGROUP_ROWS
from fa_numba.hardware.smem_layout import SmemLayout

COUNT, ALLOCATE, PLACE = range(3)  # the stages of `inverse_lists`


class BackwardConfig(NamedTuple):
    """A block has a warp for each 16 rows and each 16 keys."""

    element: str  # of 16 bits
    capability: tuple[int, int]
    head_dims: HeadDims  # in whole swizzle atoms
    is_latent: bool  # whether V is read from K's tiles
    keys: int
    rows: int
    stages: int  # 1 or 2
    resident_blocks: int = 1

    @property
    def warps(self) -> int:
        return self.rows * self.keys // WARP_ROWS**2

    def shared_memory(self) -> SmemLayout:
        (d, d_v), rows, keys = self.head_dims, self.rows, self.keys
        streamed = {"k": (keys, d, self.stages), "v": (keys, d_v, 0 if self.is_latent else self.stages)}
        return SmemLayout(2, 0, q=(rows, d), dout=(rows, d_v), **streamed, p=(rows, keys), ds=(rows, keys))


class ByKeysConfig(NamedTuple):
    """A block is a warpgroup, and its tiles have as many keys as rows."""

    element: str  # of 16 bits
    capability: tuple[int, int]
    head_dims: HeadDims  # in whole swizzle atoms
    resident_blocks: int = 1

    def shared_memory(self) -> SmemLayout:
        (d, d_v), size = self.head_dims, WARPGROUP_ROWS
        streamed = {"q": (size, d, 2), "dout": (size, d_v, 2), "p": (size, size), "ds": (size, size)}
        return SmemLayout(2, 0, k=(size, d), v=(size, d_v), **streamed)


class InverseLists(NamedTuple):
    """The queries that chose each block of keys."""

    blocks: int  # that a key head of a batch entry has room for
    spans: Array  # (block, 2): where its queries start and stop. A last row counts them all
    queries: Array


class ByKeys(NamedTuple):
    """There is a thread block for each key head, each split of the queries, and each tile of keys."""

    schedule: TileSchedule
    splits: Divisor
    inverse: InverseLists


class BackwardParams(NamedTuple):
    shape: ProblemShape
    mods: ScoreMods
    softmax_scale: Real
    scale: Real
    lists: KeyLists
    group: Divisor
    row_tiles: Divisor  # of a group. By queries, each list has a block for each
    statistics: Statistics
    q: Array
    k: Array
    v: Array
    dout: Array
    dq: Array  # by keys, its sums
    dk_sums: Array
    dv_sums: Array
