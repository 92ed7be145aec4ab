"""The tile and the head size that a call is compiled for, and how many blocks share a multiprocessor."""

from __future__ import annotations

from fa_numba.backends.planning.kernel_params import ceil_div
from fa_numba.backends.short.params import Config
from fa_numba.hardware.constants import WARP
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

LEAST_PAIRS = 256  # of a sequence and a key head
TILES = (16, 32, 48, 64, 80, 96, 128)
WIDTHS = (16, 32, 64, 128)
SEQUENCES_PER_BLOCK = 8
SPARE_REGISTERS = 48

_MOST_BLOCKS = 16
_REGISTERS = 2**16  # of a multiprocessor
_RESERVED_BYTES = 1024  # of shared memory for each block


def config_for(problem: Problem, card: Card, *, backward: bool) -> Config | None:
    """None if the keys or the heads fit no tile that the card has room for."""
    tile = next((size for size in TILES if problem.n_k <= size and min(problem.n_q, 64) <= size), None)
    width = next((size for size in WIDTHS if max(problem.d, problem.d_v) <= size), None)
    if tile is None or width is None:
        return None
    bias_element = None if problem.bias is None else problem.bias.dtype.name
    config = Config(problem.dtype.name, bias_element, card.capability, backward, tile, width)
    by_memory = (card.shared_bytes + _RESERVED_BYTES) // (config.shared_memory().nbytes + _RESERVED_BYTES)
    by_registers = max(1, _REGISTERS // (_registers(config) * WARP * config.warps))
    return config._replace(resident_blocks=min(by_memory, by_registers, _MOST_BLOCKS)) if by_memory else None


def sequences_per_block(problem: Problem, card: Card, config: Config) -> int:
    blocks_for_a_head = max(1, card.multiprocessors * config.resident_blocks // problem.kv_heads)
    return min(ceil_div(problem.sequences, blocks_for_a_head), SEQUENCES_PER_BLOCK)


def _registers(config: Config) -> int:
    """About how many a thread needs. A float32 tile of 16 rows takes one for every two columns."""
    score_tiles = (1 + bool(config.bias_element)) * (1 + config.backward)
    return SPARE_REGISTERS + (score_tiles * config.tile + (3 if config.backward else 1) * config.width) // 2
