"""What a short kernel is compiled for, its shared memory, and its one argument. This file imports no Numba."""

from __future__ import annotations

from typing import NamedTuple

from fa_numba.algorithm.params import Array, Divisor, ProblemShape, Real, ScoreMods
from fa_numba.hardware.constants import WARP_ROWS
from fa_numba.hardware.smem_layout import SmemLayout

SLICE = 128  # the most features of the output that a warp computes at a time


class Config(NamedTuple):
    element: str
    bias_element: str | None
    capability: tuple[int, int]
    backward: bool
    tile: int  # queries, and keys
    width: int  # the head size of every array, as compiled
    stages: int
    resident_blocks: int = 1

    @property
    def warps(self) -> int:
        return self.tile // WARP_ROWS

    def shared_memory(self) -> SmemLayout:
        """Tiles lie side by side, since a region's rows take at least 128 bytes.

        `inputs` has Q, K and V, and in the backward pass also dO and O. `scores` has P and dS.
        """
        inputs = self.tile, (5 if self.backward else 3) * self.width, self.stages
        scores = self.tile, 2 * self.tile, int(self.backward)
        return SmemLayout(4 if self.element == "float32" else 2, inputs=inputs, scores=scores)


class Schedule(NamedTuple):
    """Each block takes one key head of some consecutive sequences."""

    kv_heads: Divisor
    sequences_per_block: int
    least_keys: int  # of a packed sequence. It skips those with fewer, or with more than its tile holds


class ForwardParams(NamedTuple):
    shape: ProblemShape
    mods: ScoreMods
    softmax_scale: Real  # the scale, or 1 if the score pipeline applies it
    schedule: Schedule
    q: Array
    k: Array
    v: Array
    out: Array
    lse: Array  # has no tokens if nobody wants it


class BackwardParams(NamedTuple):
    shape: ProblemShape
    mods: ScoreMods
    softmax_scale: Real
    schedule: Schedule
    scale: Real
    lse: Array
    dlse: Array | None
    dbias: Array | None
    q: Array
    k: Array
    v: Array
    out: Array
    dout: Array
    dq: Array
    dk: Array
    dv: Array
