"""What the decoding kernels are compiled for, and their parameters. This file imports no Numba."""

from __future__ import annotations

from typing import Any, NamedTuple

from fa_numba.algorithm.params import Array, Divisor, ProblemShape, Real, ScoreMods, Statistics
from fa_numba.backends.planning.head_dims import HeadDims
from fa_numba.backends.planning.mma_traits import Traits
from fa_numba.hardware.constants import WARP_ROWS
from fa_numba.hardware.smem_layout import SmemLayout, reduction_bytes

MOST_QUERIES = 64  # that a decoded sequence can have


class Config(NamedTuple):
    """A block has a warp for each 16 rows, each slice of the features, and each of `key_warps` shares of the keys."""

    rows: int
    keys: int
    key_warps: int
    stages: int  # all but one are in flight
    resident_blocks: int
    slices: int = 1  # of both K's and V's features. With several, there is one key warp
    is_latent: bool = False  # whether V is read from K's tiles
    uses_wgmma: bool = False  # see `mainloops`
    held: int = 0  # columns of Q that a scorer's wgmma takes from registers

    @property
    def has_scorer(self) -> bool:
        """Whether one warpgroup computes the scores for all the slices."""
        return self.uses_wgmma and self.slices > 1

    @property
    def warps(self) -> int:
        return self.rows // WARP_ROWS * self.slices * self.key_warps

    def shared_memory(self, traits: Traits) -> SmemLayout:
        (d, d_v), keys, stages = traits.head_dims, self.keys, self.stages
        layout = SmemLayout(traits.element_bytes, q=(self.rows, d))
        if self.has_scorer:
            layout = layout.followed_by(traits.element_bytes, k=(keys, d, stages), weights=(self.rows, keys))
            layout = layout.followed_by(1, factors=(self.rows // WARP_ROWS, reduction_bytes(0)))
        else:
            v_stages = 0 if self.is_latent else stages
            layout = layout.followed_by(traits.kv_element_bytes, k=(keys, d, stages), v=(keys, d_v, v_stages))
            layout = layout.followed_by(4, scores=(WARP_ROWS, keys, self.warps if self.slices > 1 else 0))
        return layout.reuse(self.warps * reduction_bytes(d_v // self.slices))


class BackwardConfig(NamedTuple):
    element: str  # of 16 or 32 bits
    capability: tuple[int, int]
    head_dims: HeadDims  # in whole swizzle atoms
    rows: int
    resident_blocks: int = 1
    warps: int = 4  # two gain only under 64 keys, and eight rarely do

    @property
    def keys(self) -> int:
        return WARP_ROWS * self.warps

    def shared_memory(self) -> SmemLayout:
        (d, d_v), rows, keys = self.head_dims, self.rows, self.keys
        streamed = {"k": (keys, d, 2), "v": (keys, d_v, 2), "p": (rows, keys), "ds": (rows, keys)}
        return SmemLayout(4 if self.element == "float32" else 2, 0, q=(rows, d), dout=(rows, d_v), **streamed)


class SplitSchedule(NamedTuple):
    """How the keys are split among workers: see `split_kv`."""

    workers: int
    kv_heads: int  # a worker has a block for each of these and each tile of rows
    row_tiles: int
    group: Divisor  # rows for each query
    most_queries: int  # a sequence with more is left to a prefill kernel
    splits: Divisor  # of each sequence, or 0 for stream-K, which balances the workers by the sequences' lengths
    start_cost: int  # of a sequence, in tiles of keys
    least_range: int  # of a worker, likewise


class Params(NamedTuple):
    shape: ProblemShape
    mods: ScoreMods
    softmax_scale: Real  # the scale, or 1 if the score pipeline applies it
    schedule: SplitSchedule
    sparse_tiles: Array | None
    q: Array
    k: Any  # an array, or `PagedKv`
    v: Any
    out: Array
    lse: Array  # has no tokens if nobody wants it
    partials: Array
    sequence_workers: Array
    mistakes: Any  # the address of the host's word: see `runtime.mistakes`
    shared: Any = ()  # `SharedKeys`, if stacks have taken some sequences' first keys


class Stacks(NamedTuple):
    """The sequences that share pages, as `find_stacks` lists them."""

    work_count: Array  # of the rows of `work` that are in use
    work: Array  # rows of `find_stacks.Work`
    queries: Array  # rows of `pack_gqa.StackedQuery`


class BackwardParams(NamedTuple):
    """There is a block for each sequence, each split of its keys, and each key head."""

    shape: ProblemShape
    mods: ScoreMods
    softmax_scale: Real
    scale: Real
    kv_heads: Divisor
    group: Divisor
    splits: Divisor
    statistics: Statistics
    partials: Array  # of dQ; empty if there is one split
    q: Array
    k: Array
    v: Array
    dout: Array
    dq: Array
    dk: Array
    dv: Array
