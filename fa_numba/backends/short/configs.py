"""Which passes gain from the short kernels, their tiles, and their blocks. The rules come from timings on an H100."""

from __future__ import annotations

from fa_numba.backends.decode.configs import FEW_QUERIES
from fa_numba.backends.planning.kernel_params import ceil_div
from fa_numba.backends.short.params import SLICE, Config
from fa_numba.hardware.constants import WARP
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

LEAST_PAIRS = 256  # of a sequence and a key head
TILES = (16, 32, 64, 80, 128)
WIDTHS = (16, 32, 64, 128)
FORWARD_WIDTHS = (*WIDTHS, 192, 256, 384, 512)

_PAIRS_FOR_COSTLY_BLOCKS = 1024
_LEAST_BACKWARD_PAIRS, _QUERIES_A_PAIR = 48, 24
_SPARE_REGISTERS = 48  # for addresses and the loop
_MOST_BLOCKS = 16
_REGISTERS = 2**16  # of a multiprocessor


def has_pairs_enough(problem: Problem, *, backward: bool) -> bool:
    """The backward pass saves two kernels, so it needs fewer pairs, unless a block would have many queries."""
    pairs, queries = problem.sequences * problem.kv_heads, problem.n_q * (problem.heads // problem.kv_heads)
    if pairs >= LEAST_PAIRS:
        return True
    return backward and bool(pairs >= _LEAST_BACKWARD_PAIRS and queries <= _QUERIES_A_PAIR * pairs)


def config_for(problem: Problem, card: Card, *, backward: bool) -> Config | None:
    """None if the keys or the heads fit no tile that the card has room for.

    Many queries over few keys get a larger tile, and so more warps.
    """
    tile = next((size for size in TILES if problem.n_k <= size and min(problem.n_q, 64) <= size), None)
    widths = WIDTHS if backward else FORWARD_WIDTHS
    width = next((size for size in widths if max(problem.d, problem.d_v) <= size), None)
    if tile is None or width is None:
        return None
    bias_element = None if problem.bias is None else problem.bias.dtype.name
    stages = 2 if backward or width < SLICE else 1  # wide heads gain more from room for other blocks
    config = Config(problem.dtype.name, bias_element, card.capability, backward, tile, width, stages)
    by_memory = card.resident_blocks(config.shared_memory().nbytes)
    by_registers = max(1, _REGISTERS // (_registers(config) * WARP * config.warps))
    return config._replace(resident_blocks=min(by_memory, by_registers, _MOST_BLOCKS)) if by_memory else None


def is_faster(problem: Problem, config: Config) -> bool:
    """Whether a pass beats `hopper`'s, whose forward pass is already bound by memory when its tiles are full."""
    has_more_pairs = bool(problem.sequences * problem.kv_heads >= _PAIRS_FOR_COSTLY_BLOCKS)
    if config.backward:  # with 256 pairs, adding up a bias's gradient made it the slower one
        return not config.bias_element or has_more_pairs
    if config.tile * config.width > 64 * SLICE and problem.heads > problem.kv_heads and not has_more_pairs:
        return False  # a group's heads run in turn, and so few blocks fit that the last wave would be long
    is_small = config.tile <= 64 or config.tile * config.width <= 80 * 64
    return bool(is_small and problem.n_q <= config.tile)


def decoding_is_faster(problem: Problem, config: Config) -> bool:
    """Whether the queries leave so much of a tile empty that the kernels for a few queries win, if they can run."""
    if config.backward:
        return config.tile >= 64 and bool(problem.n_q <= FEW_QUERIES)
    return config.tile >= 32 and bool(8 * problem.n_q <= config.tile and problem.heads > problem.kv_heads)


def sequences_per_block(problem: Problem, card: Card, config: Config) -> int:
    """Many short blocks are about 15% faster than one wave of long ones, unless a block is costly to start and end.

    It is with a bias, which a block loads and whose gradient it adds, and in the largest backward tiles.
    """
    blocks_for_a_head = max(1, card.multiprocessors * config.resident_blocks // problem.kv_heads)
    in_one_wave = ceil_div(problem.sequences, blocks_for_a_head)
    if config.bias_element or (config.backward and config.tile > 64):
        return in_one_wave
    return min(in_one_wave, 4) if config.backward or config.width <= 32 else 1


def _registers(config: Config) -> int:
    """About how many registers a thread needs. A float32 tile of 16 rows takes one for every two columns."""
    score_tiles = (1 + bool(config.bias_element)) * (1 + config.backward)
    features = 3 * config.width if config.backward else min(config.width, SLICE)
    return _SPARE_REGISTERS + (score_tiles * config.tile + features) // 2
