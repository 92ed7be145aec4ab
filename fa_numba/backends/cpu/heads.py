"""The score pipeline and the walk over tiles, which both passes share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fa_numba.backends.cpu.cache import CachedTokens
from fa_numba.backends.cpu.memory import Memory
from fa_numba.backends.cpu.spans import Sequence, sequences_of
from fa_numba.backends.cpu.support import kept
from fa_numba.backends.planning.kernel_params import bias_floor
from fa_numba.problem import Problem
from fa_numba.runtime.tensor import Tensor

QUERY_TILE, KEY_TILE = 256, 512


class Tile(NamedTuple):
    """Scores have the axes (batch, head, query, key)."""

    columns: slice
    k: np.ndarray
    logits: np.ndarray
    cap_slope: np.ndarray | None  # the soft cap's derivative
    dropout: np.ndarray | None  # 0 or 1 / (1 - p)


class Heads:
    """Some heads of some sequences of equal length, taken at once so that short ones still make large NumPy calls."""

    def __init__(self, problem: Problem, memory: Memory, sequence: Sequence, kv_heads: range):
        self.problem, self.memory, self.sequence, self.real = problem, memory, sequence, problem.sum_dtype
        group = problem.heads // problem.kv_heads
        self.kv_heads = slice(kv_heads.start, kv_heads.stop)
        self.heads = slice(kv_heads.start * group, kv_heads.stop * group)
        self.q, self.k, self.v = self.of_queries(problem.q), self.of_keys(problem.k), self.of_keys(problem.v)
        self.bias, self.mask, self.blocks, self.slopes = (
            None if tensor is None else self.of_pairs(memory.view(tensor))
            for tensor in (problem.bias, problem.mask, problem.block_mask, problem.alibi_slopes)
        )

    def of_queries(self, tensor: Tensor) -> np.ndarray:
        return self.memory.view(tensor)[self.sequence.batch, self.heads, self.sequence.queries]

    def of_keys(self, tensor: Tensor) -> Any:
        if self.problem.cache is not None:
            return CachedTokens(self.memory, self.memory.view(tensor)[:, self.kv_heads], self.sequence)
        return self.memory.view(tensor)[self.sequence.batch, self.kv_heads, self.sequence.keys]

    def of_pairs(self, array: np.ndarray) -> np.ndarray:
        """These heads' part of an array that broadcasts over (sequence, head)."""
        numbers = self.sequence.numbers
        return _part(array, 0, slice(numbers.start, numbers.stop), self.heads)

    def load(self, array: np.ndarray, tokens: slice) -> np.ndarray:
        return np.ascontiguousarray(array[:, :, tokens], self.real)

    def times(self, by_query: np.ndarray, by_key: np.ndarray) -> np.ndarray:
        """The matrix product of each query head with its key head."""
        return (self._stacked(by_query) @ by_key).reshape(*by_query.shape[:3], -1)

    def summed_over_queries(self, scores: np.ndarray, by_query: np.ndarray) -> np.ndarray:
        """`scores.T @ by_query`, summed over the query heads of each key head."""
        return self._stacked(scores).mT @ self._stacked(by_query)

    def _stacked(self, by_query: np.ndarray) -> np.ndarray:
        return by_query.reshape(len(by_query), self.kv_heads.stop - self.kv_heads.start, -1, by_query.shape[3])

    def query_tiles(self) -> Iterator[slice]:
        return _tiles(0, self.sequence.n_q, QUERY_TILE)

    def key_tiles(self, q: np.ndarray, rows: slice) -> Iterator[Tile]:
        """Those in which these queries see something. No other is loaded."""
        i = np.arange(rows.start, rows.stop)[:, None]
        start, stop = self.sequence.visible_keys(i)
        for columns in _tiles(start[0, 0], stop[-1, 0], KEY_TILE):
            j = np.arange(columns.start, columns.stop)
            masks = [] if start[-1, 0] <= j[0] and j[-1] < stop[0, 0] else [(start <= j) & (j < stop)]
            if self.blocks is not None:
                masks.append(self.blocks[:, :, i // self.problem.block_size[0], j // self.problem.block_size[1]])
            if self.mask is not None:
                masks.append(scores_part(self.mask, rows, columns))
            if all(mask.any() for mask in masks):
                k = self.load(self.k, columns)
                logits, cap_slope = self._logits(self.times(q, k.mT), rows, columns, i, j)
                for mask in masks:
                    np.copyto(logits, -np.inf, where=~mask)
                yield Tile(columns, k, logits, cap_slope, self._dropout(i, j))

    def _logits(
        self, scores: np.ndarray, rows: slice, columns: slice, i: np.ndarray, j: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        scores *= self.problem.scale
        cap_slope = None
        if (softcap := self.problem.softcap) is not None:
            tanh = np.tanh(scores / softcap)
            scores, cap_slope = softcap * tanh, 1 - tanh * tanh
        if self.slopes is not None:
            distance = np.abs(i + self.sequence.shift - j).astype(self.real)
            scores -= self.slopes.astype(self.real)[:, :, None, None] * distance
        if self.bias is not None:
            bias = scores_part(self.bias, rows, columns).astype(self.real)
            scores += bias
            np.copyto(scores, -np.inf, where=bias <= bias_floor(self.bias.dtype))
        return scores, cap_slope

    def _dropout(self, i: np.ndarray, j: np.ndarray) -> np.ndarray | None:
        if self.problem.seed is None:
            return None
        rate, heads = self.problem.dropout_p, range(self.heads.start, self.heads.stop)
        keep = kept(self.memory.seed(self.problem.seed), rate, self.sequence.numbers, heads, i, j)
        return keep * self.real.type(1 / (1 - rate))


def heads_of(problem: Problem, memory: Memory) -> Iterator[Heads]:
    """Every head of every sequence that has a query, in bundles of about one full tile's size."""
    for sequence in sequences_of(problem, memory):
        if not (sequence.n_q and problem.heads):
            continue
        rows = min(sequence.n_q, QUERY_TILE) * problem.heads // problem.kv_heads
        columns = min(sequence.n_k, KEY_TILE)
        room = max(1, QUERY_TILE * KEY_TILE // (rows * columns + (rows + columns) * (problem.d + problem.d_v)))
        for entries in _tiles(0, len(sequence.numbers), max(1, room // problem.kv_heads)):
            batch = slice(sequence.batch.start + entries.start, sequence.batch.start + entries.stop)
            some = sequence._replace(numbers=sequence.numbers[entries], batch=batch)
            for kv_heads in _tiles(0, problem.kv_heads, room):
                yield Heads(problem, memory, some, range(kv_heads.start, kv_heads.stop))


def scores_part(array: np.ndarray, rows: slice, columns: slice) -> np.ndarray:
    return _part(array, 2, rows, columns)


def _part(array: np.ndarray, first_axis: int, *slices: slice) -> np.ndarray:
    """Slices consecutive axes, but leaves alone those that broadcast."""
    own = (slice(None) if array.shape[axis] == 1 else cut for axis, cut in enumerate(slices, first_axis))
    return array[(*[slice(None)] * first_axis, *own)]


def _tiles(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))
