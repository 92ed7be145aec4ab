"""Reading and appending to a KV cache on the host, where every index has been checked."""

from __future__ import annotations

from typing import Any

import numpy as np

from fa_numba.backends.cpu.spans import Sequence, cache_seqlen_of, sequences_of
from fa_numba.backends.cpu.steps import Memory
from fa_numba.problem import Append, Problem, Rotary, sum_dtype_of
from fa_numba.runtime.tensor import Tensor


class CachedTokens:
    """One sequence's part of a cache. `[:, :, tokens]` reads as from a (1, head, token, feature) array."""

    def __init__(self, memory: Memory, cache: np.ndarray, sequence: Sequence):
        self._memory, self._cache, self._sequence = memory, cache, sequence

    def __getitem__(self, index: tuple[slice, slice, slice]) -> np.ndarray:
        first = self._sequence.keys.start
        return self._cache[self._places(first + index[2].start, first + index[2].stop)].swapaxes(0, 1)[None]

    def append(self, tokens: np.ndarray) -> None:
        stop = self._sequence.keys.stop
        self._cache[self._places(stop - tokens.shape[2], stop)] = tokens[0].swapaxes(0, 1)

    def _places(self, start: int, stop: int) -> tuple[Any, ...]:
        """An index that gives (token, head, feature)."""
        number, positions = self._sequence.numbers.start, np.arange(start, stop)
        if (pages := self._memory.get("page_table")) is not None:
            page, row = np.divmod(positions, self._cache.shape[2])
            return pages[number, page], slice(None), row
        slots = self._memory.get("cache_batch_idx")
        return number if slots is None else slots[number], slice(None), positions


def run_append(problem: Problem, append: Append, memory: Memory) -> None:
    for sequence in sequences_of(problem, memory):
        tokens = slice(None) if problem.cu_seqlens_q is None else sequence.queries
        k, v = (memory.view(new)[sequence.batch, :, tokens] for new in (append.k, append.v))
        if not k.size:
            continue
        if append.rotary is not None:
            k = _rotated(k, cache_seqlen_of(problem, memory, sequence.numbers.start), append.rotary, memory)
        for cache, new in ((problem.k, k), (problem.v, v)):
            CachedTokens(memory, memory.view(cache), sequence).append(new)


def rotate_queries(problem: Problem, rotary: Rotary, rotated: Tensor, memory: Memory) -> None:
    memory[rotated.buffer] = target = np.empty(rotated.shape, rotated.dtype)
    for sequence in sequences_of(problem, memory):
        own, level = (
            (sequence.batch, slice(None), sequence.queries),
            cache_seqlen_of(problem, memory, sequence.numbers.start),
        )
        target[own] = _rotated(memory.view(problem.q)[own], level, rotary, memory)


def _rotated(tokens: np.ndarray, first: int, rotary: Rotary, memory: Memory) -> np.ndarray:
    real, pairs = sum_dtype_of(tokens.dtype), rotary.cos.shape[1]
    cos, sin = (memory.view(table)[first : first + tokens.shape[2]].astype(real) for table in (rotary.cos, rotary.sin))
    result, step = tokens.astype(real), 2 if rotary.interleaved else 1
    a, b = (result[..., start::step][..., :pairs] for start in (0, 1 if rotary.interleaved else pairs))
    a[...], b[...] = a * cos - b * sin, a * sin + b * cos
    return result
