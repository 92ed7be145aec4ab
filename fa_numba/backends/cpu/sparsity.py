"""The grid of blocks by which the CPU skips tiles: the user's block mask, or one made from all the masks."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fa_numba.algorithm.params import BlockSparsity
from fa_numba.backends.cpu.spans import sequences_of
from fa_numba.backends.cpu.steps import Memory, Steps
from fa_numba.backends.cpu.tiling import KEY_TILE
from fa_numba.backends.planning.kernel_params import ceil_div
from fa_numba.backends.planning.tile_states import Span, tile_states
from fa_numba.problem import Problem
from fa_numba.runtime.tensor import Tensor

_QUERY_BLOCK = 64
_MOST_BLOCKS = 2**28  # each packed sequence has room for all the tokens, though only its own part is touched
_SCANNED_FROM = 2**20  # scores. Under this, a pass over a dense mask costs more than it can save


def scans(problem: Problem, name: str) -> bool:
    """Whether the call has a dense "mask" that is worth a pass over it. A "bias" never is."""
    scores = problem.sequences * problem.heads * problem.n_q * problem.n_k
    return name == "mask" and problem.mask is not None and scores >= _SCANNED_FROM


def block_states(steps: Steps, problem: Problem, real: np.dtype) -> BlockSparsity | None:
    """A block is nonzero if it may be live, and `tile_states.FULL` if no mask needs evaluating in it."""
    pairs = problem.sequences, problem.heads
    if problem.mask_mod is None and not scans(problem, "mask"):
        live = problem.block_mask and problem.block_mask.view(np.dtype(np.uint8))
        return BlockSparsity(live.broadcast_to(pairs + live.shape[2:]), *problem.block_size) if live else None
    size = problem.block_size if problem.block_mask else (_QUERY_BLOCK, KEY_TILE)
    while (
        not problem.block_mask
        and np.prod(pairs + _grid(problem, size), dtype=float) > _MOST_BLOCKS
        and size[0] < problem.n_q
    ):
        size = 2 * size[0], 2 * size[1]
    shape = pairs + _grid(problem, size)
    name = steps.bind(partial(_find_states, problem, shape, size, real))
    return BlockSparsity(Tensor.compact(name, np.dtype(np.uint8), shape), *size)


def _grid(problem: Problem, size: tuple[int, int]) -> tuple[int, int]:
    return ceil_div(problem.n_q, size[0]), ceil_div(problem.n_k, size[1])


def _find_states(problem: Problem, shape: Any, size: tuple[int, int], real: np.dtype, memory: Memory) -> np.ndarray:
    def read(argument: Any) -> Any:
        return memory.view(argument) if isinstance(argument, Tensor) else memory[argument.name]

    states = np.zeros(shape, np.uint8)
    for sequence in sequences_of(problem, memory):
        own = tile_states(problem, read, Span(sequence.numbers, sequence.n_q, sequence.n_k), size, ["mask"], real)
        states[sequence.numbers.start : sequence.numbers.stop, :, : own.shape[2], : own.shape[3]] = own
    return states
