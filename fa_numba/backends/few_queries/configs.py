"""Every number that tunes decoding."""

from __future__ import annotations

from fa_numba.backends.few_queries.params import MOST_QUERIES, BackwardConfig, Config
from fa_numba.backends.planning import mma_traits
from fa_numba.backends.planning.head_dims import MAX_ACCUMULATOR_COLUMNS, HeadDims, head_dims_of
from fa_numba.backends.planning.kernel_params import is_language_model
from fa_numba.backends.planning.mma_traits import Traits
from fa_numba.hardware.constants import HOPPER, WARP_ROWS, WARPGROUP_ROWS, in_atoms
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

PACKED_QUERIES = 16  # that a packed sequence should have rows for
_FLOAT32_ATOM = 32  # features
LEAST_SPLIT = 64  # keys
LEAST_TO_SPLIT = 384  # keys; a shorter sequence is done sooner whole than a second kernel could merge it
SMALL_SPLIT_BYTES = 2**20  # up to here, an uneven batch loses less than reading its lengths would cost
START_COST = 2  # of a sequence, in tiles of keys
BUSY_BYTES = 2**16  # with this much K and V in flight for 16 rows, one block uses a multiprocessor's bandwidth

# Shared pages
MOST_SHARING = 1024  # sequences, since one block compares them
MOST_SHARED_OUTPUT = 2**23  # numbers. Each level has room for them all, so the workspace is then about 200 MiB
RUN_UNIT = 128  # keys, a multiple of every config's. A shared run is cut to a multiple of it
LEAST_SHARED = 256  # keys in a run, and in a split of one

# The backward pass
STATISTICS_BLOCK = 32  # queries
SUM_COST = 2  # of adding up dQ's parts, in tiles of keys
WAVES = (1, 2, 3)  # more are up to a quarter slower
_MOST_BLOCKS = {16: 4, 32: 4, 64: 3}  # on a multiprocessor, for each number of rows; more would spill registers
_FLOAT32_BLOCKS, _FLOAT32_WARPS = {16: 6, 32: 4}, 2

# Best first: a call takes the first that has rows enough and fits. At d=128 on an H100, more stages or 128 keys a tile
# were no faster than the first, and 32 keys or a third resident block were up to 12% slower.
_CONFIGS = (
    *(Config(rows, 64, 64 // rows, 3, blocks) for blocks in (2, 1) for rows in (16, 32, 64)),
    *(Config(rows, 32, 2, stages, 1) for stages in (3, 2) for rows in (16, 32)),
    Config(32, 16, 1, 2, 1),
)
# FP8 takes twice the keys for the same bytes in flight.
_FLOAT8_CONFIGS = tuple(Config(rows, 128, 64 // rows, 3, blocks) for blocks in (2, 1) for rows in (16, 32))
# For values too wide for one warp's accumulator.
_SLICED_CONFIGS = tuple(
    Config(rows, keys, 1, stages, blocks, slices=4)
    for rows, keys, stages, blocks in (
        *((16, keys, 2, 2) for keys in (64, 32)),
        *((32, keys, stages, 1) for keys, stages in ((64, 3), (32, 4))),
        *((16, keys, stages, 1) for keys, stages in ((32, 3), (32, 2), (16, 2))),
    )
)
_WGMMA_CONFIG = Config(64, 64, 1, 2, 1, slices=2, uses_wgmma=True, held=128)


def traits_of(problem: Problem, card: Card) -> Traits:
    """The traits of `mma`, with a head size that the slices divide. Narrow float32 keys take only one swizzle atom."""
    traits = mma_traits.traits_of(problem, card)
    d, d_v = traits.head_dims
    d = 128 if d == 96 and d_v > MAX_ACCUMULATOR_COLUMNS else d
    is_narrow = problem.dtype.name == "float32" and max(problem.d, problem.d_v) <= _FLOAT32_ATOM
    return traits._replace(head_dims=HeadDims(_FLOAT32_ATOM if is_narrow else d, d_v))


def config_for(problem: Problem, card: Card, *, stacks: bool = False) -> Config | None:
    """The tile config, or None if the card has too little shared memory. The batch does not affect it."""
    queries = MOST_QUERIES if stacks else problem.n_q if problem.cu_seqlens_q is None else PACKED_QUERIES
    least = WARP_ROWS if problem.cu_seqlens_q is None else 2 * WARP_ROWS
    candidates = (config._replace(is_latent=problem.is_latent) for config in _table(problem, card))
    fitting = [config for config in candidates if mma_traits.fits(config, traits_of(problem, card), card)]
    most = max((config.rows for config in fitting), default=0)
    wanted = max(least, queries * problem.group)
    if wanted > least == WARP_ROWS and problem.d <= 128 and not problem.is_float8:  # 32 rows would gain under a tenth
        wanted = most
    wanted = min(wanted, most)
    return next((config for config in fitting if config.rows >= wanted), None)


def backward_config(problem: Problem, card: Card) -> BackwardConfig | None:
    """None unless a group's queries fit one tile, and the card has room for it."""
    is_float32, head_dims = problem.dtype.name == "float32", HeadDims(*map(in_atoms, head_dims_of(problem)))
    most_blocks = _FLOAT32_BLOCKS if is_float32 else _MOST_BLOCKS
    least = max(most_blocks) if is_language_model(problem) else 0
    rows = next((size for size in most_blocks if max(problem.n_q * problem.group, least) <= size), None)
    if rows is None or head_dims.needs_slices:
        return None
    config = BackwardConfig(problem.dtype.name, card.capability, head_dims, rows)
    if is_float32:  # whose atoms are half as wide, and whose tiles are twice as large
        d, d_v = traits_of(problem, card).head_dims
        head_dims = HeadDims(d, d if d == _FLOAT32_ATOM else d_v)
        config = config._replace(head_dims=head_dims, warps=_FLOAT32_WARPS)
    blocks = min(card.resident_blocks(config.shared_memory().nbytes), most_blocks[rows])
    return config._replace(resident_blocks=blocks) if blocks else None


def _table(problem: Problem, card: Card) -> tuple[Config, ...]:
    if problem.d_v <= MAX_ACCUMULATOR_COLUMNS:
        has_wgmma = card.capability == HOPPER and problem.k.dtype.itemsize == 2
        configs = (config._replace(uses_wgmma=has_wgmma and config.rows >= WARPGROUP_ROWS) for config in _CONFIGS)
        return (*_FLOAT8_CONFIGS * problem.is_float8, *configs)
    if problem.is_latent and card.capability == HOPPER and problem.dtype.itemsize == 2:
        return (*(config for config in _SLICED_CONFIGS if config.rows == WARP_ROWS), _WGMMA_CONFIG)
    return _SLICED_CONFIGS
