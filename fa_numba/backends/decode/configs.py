"""Every number that tunes decoding."""

from __future__ import annotations

from typing import NamedTuple

from fa_numba.backends.mma.configs import fits, row_bytes
from fa_numba.backends.planning.head_dims import head_dims_of
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

WARP_ROWS = 16
PART_SPARE = 8  # floats after each row of a part, which hold its reference and total and keep rows on whole sectors


class Shape(NamedTuple):
    """A block has a warp for each WARP_ROWS rows and each of the `key_warps` equal shares of a tile of keys."""

    rows: int
    keys: int
    key_warps: int
    stages: int  # all but one are in flight
    resident_blocks: int

    @property
    def warps(self) -> int:
        return self.rows // WARP_ROWS * self.key_warps


# Best first: a call takes the first that has rows enough and fits. At d=128 on an H100, more stages or 128 keys a tile
# were no faster than the first, and 32 keys or a third resident block were up to 12% slower.
_SHAPES = (
    *(Shape(rows, 64, 64 // rows, 3, blocks) for blocks in (2, 1) for rows in (16, 32, 64)),
    *(Shape(rows, 32, 2, stages, 1) for stages in (3, 2) for rows in (16, 32)),
    Shape(32, 16, 1, 2, 1),
)


class Tuning(NamedTuple):
    shapes: tuple[Shape, ...] = _SHAPES
    few_queries: int = 32  # with more, the prefill kernels' faster matmuls win
    many_keys: int = 512  # from which `attention` decodes
    packed_queries: int = 4  # that a packed sequence should have rows for
    least_split: int = 64  # keys
    least_cut: int = 384  # keys; a shorter sequence is done sooner whole than a second kernel could merge it
    small_job_bytes: int = 2**20  # up to here, an uneven batch loses less than finding out its lengths would cost
    start_cost: int = 2  # of a sequence, in tiles of keys
    lone_tile_bytes: int = 2**15  # with this much K and V a step for 16 rows, a block is as fast as its share of memory


TUNING = Tuning()


def shape_for(problem: Problem, card: Card) -> Shape | None:
    """None if the card has too little shared memory. It depends on nothing that differs between batches."""
    queries = problem.n_q if problem.cu_seqlens_q is None else TUNING.packed_queries
    least = WARP_ROWS if problem.cu_seqlens_q is None else 2 * WARP_ROWS
    wanted = max(least, queries * problem.heads // problem.kv_heads)
    q_bytes, v_bytes = (row_bytes(problem, width) for width in head_dims_of(problem))
    fitting = [
        config
        for config in TUNING.shapes
        if fits(card, config.resident_blocks, config.rows * q_bytes + config.stages * config.keys * (q_bytes + v_bytes))
    ]
    wanted = min(wanted, max((config.rows for config in fitting), default=0))
    return next((config for config in fitting if config.rows >= wanted), None)
