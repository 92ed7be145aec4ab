"""Every number that tunes these kernels. They were chosen for their registers and shared memory, and not by timing."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product

from fa_numba.backends.chosen_keys.params import BackwardConfig, ByKeysConfig
from fa_numba.backends.few_queries import configs as few_queries
from fa_numba.backends.few_queries.params import Config
from fa_numba.backends.planning.head_dims import HeadDims, head_dims_of
from fa_numba.hardware.constants import WARP, WARP_ROWS, WARPGROUP_ROWS, in_atoms
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

_ROWS = 32  # for a large group. With 64, a thread would have only 128 registers, and spill
_REGISTER_FILE, _OTHER_REGISTERS = 2**16, 144  # a thread needs the latter besides its accumulators
_WIDEST_BY_KEYS, _BLOCKS_BY_KEYS = 128, 2  # dK and dV then take half of a thread's registers
SPLIT_ROWS = 2048  # of a tile of keys, on average


def forward_config(problem: Problem, card: Card) -> Config | None:
    """That of decoding one query."""
    return few_queries.config_for(replace(problem, q=problem.q.slice(2, 0, 1), cu_seqlens_q=None), card)


def by_keys_config(problem: Problem, card: Card) -> ByKeysConfig | None:
    """None unless the blocks are whole tiles of keys, and all their rows can be counted in 32 bits."""
    assert problem.chosen
    config = ByKeysConfig(problem.dtype.name, card.capability, HeadDims(*map(in_atoms, head_dims_of(problem))))
    rows = math.prod(problem.chosen.indices.shape) * problem.group
    if problem.chosen.block % WARPGROUP_ROWS or max(config.head_dims) > _WIDEST_BY_KEYS or rows >= 2**31 - SPLIT_ROWS:
        return None
    blocks = min(card.resident_blocks(config.shared_memory().nbytes), _BLOCKS_BY_KEYS)
    return config._replace(resident_blocks=blocks) if blocks else None


def backward_config(problem: Problem, card: Card) -> BackwardConfig | None:
    """The first that fits. Rows count more than stages, since each tile of rows adds to dK and dV."""
    head_dims = HeadDims(*map(in_atoms, head_dims_of(problem)))
    row_counts = (_ROWS, WARP_ROWS) if problem.group > WARP_ROWS else (WARP_ROWS,)
    for keys, rows, stages in product((64, 32), row_counts, (2, 1)):
        config = BackwardConfig(problem.dtype.name, card.capability, head_dims, problem.is_latent, keys, rows, stages)
        accumulators = head_dims.d * WARP_ROWS // keys * WARP_ROWS // WARP  # a thread's share of dQ
        by_registers = _REGISTER_FILE // (WARP * config.warps * (accumulators + _OTHER_REGISTERS))
        if blocks := min(card.resident_blocks(config.shared_memory().nbytes), by_registers):
            return config._replace(resident_blocks=blocks)
    return None
