"""The grid of blocks by which the CPU skips tiles: the user's block mask, or one made from all the masks."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fa_numba.algorithm.params import BlockSparsity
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
    for numbers, n_q, n_k in _lengths_of(problem, memory):
        own = tile_states(problem, read, Span(numbers, n_q, n_k), size, ["mask"], real)
        states[numbers.start : numbers.stop, :, : own.shape[2], : own.shape[3]] = own
    return states


def _lengths_of(problem: Problem, memory: Memory) -> list[tuple[range, int, int]]:
    """Sequences' numbers, with their counts of queries and keys: all at once if they are alike, or else one by one."""

    def lengths(side: str, tokens: int) -> Any:
        offsets = memory.get(f"cu_seqlens_{side}")
        return memory.get(f"seqlens_{side}", tokens) if offsets is None else np.diff(offsets)

    everyone, n_q, n_k = range(problem.sequences), lengths("q", problem.n_q), lengths("k", problem.n_k)
    if problem.cache is not None:
        appended = n_q if problem.cache.appended and problem.cu_seqlens_q else problem.cache.appended
        n_k = np.asarray(memory.get("cache_seqlens", n_k)).astype(np.int64) + appended - memory.get("cache_leftpad", 0)
    n_q, n_k = (np.broadcast_to(each, len(everyone)).tolist() for each in (n_q, n_k))
    if len({*zip(n_q, n_k, strict=True)}) == 1 and n_q[0]:
        return [(everyone, n_q[0], n_k[0])]
    return [(everyone[n : n + 1], n_q[n], n_k[n]) for n in everyone if n_q[n]]  # an idle one's length may be anything
