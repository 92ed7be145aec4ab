"""Which tokens belong to a sequence, and which keys each of its queries may see."""

from __future__ import annotations

from typing import Any, NamedTuple

from fa_numba.algorithm.paged_kv import tokens_held
from fa_numba.algorithm.params import Array, Geometry, Sequences
from fa_numba.dsl.numbers import by_type, clamp, inline, int32, quotient, uint32


class Span(NamedTuple):
    """A sequence's tokens are `array[batch, :, start : start + length]`."""

    batch: int
    start: int
    length: int


class Band(NamedTuple):
    """The part of a rows x columns score matrix where `lowest <= column - row <= highest`."""

    rows: int
    columns: int
    lowest: int
    highest: int


class Head(NamedTuple):
    """One query head of one sequence. Positions count from the sequence's start."""

    sequence: int
    number: int
    kv_number: int
    queries: Span
    keys: Span
    shift: int  # query i sits at key position i + shift
    band: Band  # a row is a query


@inline
def span_of(side: Sequences, sequence: int) -> Span:
    """Inside the array, whatever the offsets or lengths hold: nobody has checked those that live on the device."""
    return _unless_skipped(_span(side.tokens, side.offsets, side.lengths, int32(sequence)), side.skipped)


@inline
def _span(tokens: int, offsets: Array | None, lengths: Array | None, sequence: int) -> Span:
    if offsets is not None:
        start = clamp(offsets[uint32(sequence)], 0, tokens)
        return Span(int32(0), start, int32(clamp(offsets[uint32(sequence + 1)], start, tokens) - start))
    if lengths is not None:
        return Span(sequence, int32(0), clamp(lengths[uint32(sequence)], 0, tokens))
    return Span(sequence, int32(0), tokens)


@by_type
def _keys_of(side: Any, cache: Any, sequence: Any, queries: Any) -> Any:
    if len(cache) == 0:
        return lambda side, cache, sequence, queries: span_of(side, sequence)
    return lambda side, cache, sequence, queries: Span(*tokens_held(cache, side.tokens, sequence, queries.length))


@by_type
def _unless_skipped(span: Any, skipped: Any) -> Any:
    if len(skipped) == 0:
        return lambda span, skipped: span
    return lambda span, skipped: Span(span.batch, span.start, span.length if span.length > skipped[0] else int32(0))


@inline
def head_of(geometry: Geometry, sequence: int, number: int) -> Head:
    queries = span_of(geometry.queries, sequence)
    keys = _keys_of(geometry.keys, geometry.cache, sequence, queries)
    shift = int32((keys.length - queries.length) * geometry.bottom_right)
    band = Band(queries.length, keys.length, int32(shift - geometry.left), int32(shift + geometry.right))
    return Head(int32(sequence), int32(number), quotient(number, geometry.group), queries, keys, shift, band)


@inline
def transposed(band: Band) -> Band:
    """The same scores with a row for each key, as the backward pass holds them."""
    return Band(band.columns, band.rows, int32(-band.highest), int32(-band.lowest))


@inline
def visible_columns(band: Band, row: int) -> tuple[int, int]:
    """The start and the stop. A row past the end sees nothing."""
    stop = min(int32(row + band.highest + 1), band.columns) if int32(row) < band.rows else int32(0)
    return int32(row + band.lowest), stop


@inline
def cuts(band: Band, row: int, rows: int, column: int, columns: int) -> bool:
    """Whether the tile with its corner at (row, column) has columns that one of its rows does not see."""
    last_row, last_column = int32(row + rows - 1), int32(column + columns - 1)
    return (
        (last_column >= band.columns)
        | (int32(last_column - row) > band.highest)
        | (int32(column - last_row) < band.lowest)
    )
