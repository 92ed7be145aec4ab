"""Every number that tunes decoding."""

from __future__ import annotations

from fa_numba.backends.decode.params import Config
from fa_numba.backends.mma.configs import fits, traits_of
from fa_numba.hardware.constants import WARP_ROWS
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

FEW_QUERIES = 32  # with more, the prefill kernels' faster matmuls win
MANY_KEYS = 512  # from which `attention` decodes
PACKED_QUERIES = 4  # that a packed sequence should have rows for
LEAST_SPLIT = 64  # keys
LEAST_TO_SPLIT = 384  # keys; a shorter sequence is done sooner whole than a second kernel could merge it
SMALL_SPLIT_BYTES = 2**20  # up to here, an uneven batch loses less than reading its lengths would cost
START_COST = 2  # of a sequence, in tiles of keys
BUSY_TILE_BYTES = 2**15  # with this much K and V a step for 16 rows, one block uses a multiprocessor's bandwidth

# Best first: a call takes the first that has rows enough and fits. At d=128 on an H100, more stages or 128 keys a tile
# were no faster than the first, and 32 keys or a third resident block were up to 12% slower.
_CONFIGS = (
    *(Config(rows, 64, 64 // rows, 3, blocks) for blocks in (2, 1) for rows in (16, 32, 64)),
    *(Config(rows, 32, 2, stages, 1) for stages in (3, 2) for rows in (16, 32)),
    Config(32, 16, 1, 2, 1),
)


def config_for(problem: Problem, card: Card) -> Config | None:
    """The tile config, or None if the card has too little shared memory. The batch does not affect it."""
    queries = problem.n_q if problem.cu_seqlens_q is None else PACKED_QUERIES
    least = WARP_ROWS if problem.cu_seqlens_q is None else 2 * WARP_ROWS
    fitting = [config for config in _CONFIGS if fits(config, traits_of(problem, card), card)]
    most = max((config.rows for config in fitting), default=0)
    wanted = min(max(least, queries * problem.heads // problem.kv_heads), most)
    return next((config for config in fitting if config.rows >= wanted), None)
