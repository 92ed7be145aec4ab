"""Bounds a `mask_mod` over a block of queries and any range of blocks of keys, in a time that no range lengthens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fa_numba.tracing.bounds import tile_bounds
from fa_numba.tracing.graph import Graph
from fa_numba.tracing.on_arrays import evaluate_on_arrays

_TOKENS_AT_ONCE = 2**16


class Blocks(NamedTuple):
    """The blocks of queries or of keys of several pairs of a sequence and a head, one pair after another."""

    first: np.ndarray  # each pair's first block. The other fields have an element for each block
    pair: np.ndarray
    number: np.ndarray  # within the pair
    b: np.ndarray
    h: np.ndarray
    low: np.ndarray  # the position of its first token
    high: np.ndarray  # and of its last


def blocks_of(b: np.ndarray, h: np.ndarray, shift: np.ndarray, tokens: np.ndarray, size: int) -> Blocks:
    """Cuts each pair's tokens, whose positions start at `shift`, into blocks."""
    counts = -(-tokens // size)
    first, pair = counts.cumsum() - counts, np.arange(len(counts)).repeat(counts)
    number = np.arange(len(pair)) - first[pair]
    low = shift[pair] + number * size
    return Blocks(first, pair, number, b[pair], h[pair], low, np.minimum(low + size, (shift + tokens)[pair]) - 1)


class MaskBounds:
    def __init__(self, graph: Graph, mod_args: Mapping[str, Any], real: Any, rows: Blocks, columns: Blocks):
        self._plan, self._mod_args, self._real = tile_bounds(graph), mod_args, real
        self._rows, self._columns = rows, columns
        self._of_rows = {label: ends for label, ends, _ in self._extremes(self._plan.queries, "p", rows)}
        levels = int(columns.number.max(initial=0) + 1).bit_length()
        self._of_columns = {
            label: (_sparse_table(ends, extreme, levels), extreme)
            for label, ends, extreme in self._extremes(self._plan.keys, "j", columns)
        }

    def states(self, row: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """The state, as in `tile_states`, of each of these rows over its range of blocks of keys."""
        rows, columns = self._rows, self._columns
        offset = columns.first[rows.pair[row]]
        first, last = offset + start, offset + stop - 1
        ends = {"p.low": rows.low[row], "p.high": rows.high[row], "j.low": columns.low[first]}
        ends |= {"j.high": columns.high[last], "b": rows.b[row], "h": rows.h[row]}
        inputs = {label: values.astype(np.int32) for label, values in ends.items()}
        inputs |= {label: values[row] for label, values in self._of_rows.items()}
        level = np.frexp(stop - start)[1] - 1
        for label, (table, extreme) in self._of_columns.items():
            inputs[label] = extreme(table[level, first], table[level, last + 1 - (1 << level)])
        is_full, is_live = evaluate_on_arrays(self._plan.bounds, inputs, self._mod_args, self._real)
        return np.zeros(len(row), np.uint8) + is_full + is_live

    def _extremes(self, side: Graph, name: str, blocks: Blocks) -> Iterator[tuple[str, np.ndarray, np.ufunc]]:
        """The least and the greatest value in each block, of each term that depends on the query or the key alone."""
        if not side.outputs or not len(blocks.pair):
            return
        steps, parts = np.arange((blocks.high - blocks.low).max() + 1), []
        count = max(_TOKENS_AT_ONCE // len(steps), 1)
        for first in range(0, len(blocks.pair), count):
            b, h, low, high = (each[first : first + count, None] for each in blocks[3:])
            tokens = np.minimum(low + steps, high)
            inputs = {label: each.astype(np.int32) for label, each in (("b", b), ("h", h), (name, tokens))}
            values = evaluate_on_arrays(side, inputs, self._mod_args, self._real)
            parts.append([(value.min(1), value.max(1)) for value in values])
        for n, term in enumerate(zip(*parts, strict=True)):
            lows, highs = map(np.concatenate, zip(*term, strict=True))
            yield f"{name}{n}.low", lows, np.minimum
            yield f"{name}{n}.high", highs, np.maximum


def _sparse_table(values: np.ndarray, extreme: np.ufunc, levels: int) -> np.ndarray:
    """`table[level, n]` is the extreme of `values[n : n + 2**level]`. Two entries cover any range."""
    table = np.tile(values, (levels, 1))
    for level in range(1, levels):
        half = 2 ** (level - 1)
        table[level, :-half] = extreme(table[level - 1, :-half], table[level - 1, half:])
    return table
