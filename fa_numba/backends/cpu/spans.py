"""Where each sequence lies, and which keys its queries may see."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fa_numba.problem import Cache, Problem


class Sequence(NamedTuple):
    """One sequence, or several that differ only in their batch entry."""

    numbers: range
    batch: slice
    queries: slice
    keys: slice
    shift: int  # query i sits at key position i + shift
    left: int  # an open side of the window is wider than the sequence
    right: int

    @property
    def n_q(self) -> int:
        return self.queries.stop - self.queries.start

    @property
    def n_k(self) -> int:
        return self.keys.stop - self.keys.start

    def visible_keys(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and the stop for each query."""
        position = rows + self.shift
        return np.clip(position - self.left, 0, self.n_k), np.clip(position + self.right + 1, 0, self.n_k)


def sequences_of(problem: Problem, arrays: Mapping[str, Any]) -> Iterator[Sequence]:
    """`arrays` holds the problem's offsets or lengths by name."""
    packed = problem.cu_seqlens_q is not None
    ragged = packed or any(lengths is not None for lengths in (problem.seqlens_q, problem.seqlens_k, problem.cache))
    everyone = range(problem.sequences)
    for numbers in (everyone[n : n + 1] for n in everyone) if ragged else [everyone]:
        queries, keys = _span(arrays, "q", problem.n_q, numbers.start), _span(arrays, "k", problem.n_k, numbers.start)
        if problem.cache is not None:
            keys = _cached_span(problem, problem.cache, arrays, numbers.start, queries.stop - queries.start)
        n_q, n_k = queries.stop - queries.start, keys.stop - keys.start
        left, right = (n_q + n_k if side is None else min(side, n_q + n_k) for side in (problem.left, problem.right))
        batch = slice(0, 1) if packed else slice(numbers.start, numbers.stop)
        yield Sequence(numbers, batch, queries, keys, (n_k - n_q) * problem.bottom_right, left, right)


def cache_seqlen_of(problem: Problem, arrays: Mapping[str, Any], number: int) -> int:
    """The tokens that a sequence's cache held before the call."""
    return int(np.broadcast_to(arrays.get("cache_seqlens", problem.n_k), problem.sequences)[number])


def _cached_span(problem: Problem, cache: Cache, arrays: Mapping[str, Any], number: int, n_q: int) -> slice:
    appended = n_q if cache.appended and problem.cu_seqlens_q is not None else cache.appended
    start = 0 if cache.leftpad is None else int(arrays["cache_leftpad"][number])
    return slice(start, cache_seqlen_of(problem, arrays, number) + appended)


def _span(arrays: Mapping[str, Any], side: str, tokens: int, number: int) -> slice:
    if (offsets := arrays.get(f"cu_seqlens_{side}")) is not None:
        return slice(int(offsets[number]), int(offsets[number + 1]))
    lengths = arrays.get(f"seqlens_{side}")
    return slice(0, tokens if lengths is None else int(lengths[number]))
