"""Packs the queries of a group of heads into the rows of one matrix, so that they share a pass over K and V.

Row r is query `r // group` of the group's head `r % group`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from fa_numba.algorithm import score_mods
from fa_numba.algorithm.params import Array, Divisor, Real, ScoreMods
from fa_numba.algorithm.score_tiles import heads_of, inside_window, modified_scores
from fa_numba.algorithm.sequences import Head, cuts, renumbered
from fa_numba.backends.decode.configs import PART_SPARE
from fa_numba.dsl.numbers import divided, inline, int32, uint32
from fa_numba.dsl.structs import intrinsic, scalar
from fa_numba.dsl.values import Value, address_of, element_bytes, extent_of, i32
from fa_numba.hardware.cp_async import Loading, load_matrix, store_rows
from fa_numba.hardware.matrices import Fragments, Matrix
from fa_numba.hardware.tiles import Tile, apply


class Rows(NamedTuple):
    """The rows from `first` on, of which `remaining` exist."""

    head: Head  # the group's first
    group: Divisor
    first: int
    remaining: Any


@inline
def rows_from(head: Head, group: Divisor, first: int) -> Rows:
    return Rows(head, group, int32(first), int32(head.queries.length * group.value - first))


@inline
def unpacked(rows: Rows, row: int) -> tuple[int, int]:
    """A row's head and query."""
    i, head_in_group = divided(rows.first + row, rows.group)
    return int32(rows.head.number + head_in_group), i


@inline
def logits(mods: ScoreMods, rows: Rows, column: int, products: Tile) -> Tile:
    """As `score_tiles.logits`, for rows that differ in their head."""
    head, (numbers, i) = rows.head, apply(unpacked, rows, products.numbered_rows(0))
    j, slopes = products.numbered_columns(column), _slopes(mods, head, numbers)
    s, _ = modified_scores(mods, head, numbers, i, j, products, True, slopes, None)
    if cuts(head.window, 0, head.window.rows, column, s.columns):
        s = inside_window(s, head.window, i, column)
    return s


@intrinsic
def _slopes(mods: ScoreMods, head: Head, numbers: Tile) -> Tile | None:
    if mods.alibi_slopes is None:
        return None
    return apply(score_mods.slope_of, mods.alibi_slopes, heads_of(head, numbers), mods.scale)


@inline
def sink_of(sinks: Array | None, rows: Rows, row: int, precision: Real) -> Real:
    return score_mods.sink_of(sinks, renumbered(rows.head, unpacked(rows, row)[0]), precision)


@inline
def store_lse(lse: Array, rows: Rows, row: int, value: Real) -> None:
    if row < rows.remaining:
        number, i = unpacked(rows, row)
        lse[uint32(rows.head.queries.batch), uint32(number), uint32(rows.head.queries.start + i)] = value


@inline
def store_statistics(parts: Array, slot: int, rows: Rows, row: int, row_max: Real, total: Real) -> None:
    if row < rows.remaining:
        number, i = unpacked(rows, row)
        own, width = parts[uint32(number), uint32(i), uint32(slot)], uint32(parts.shape[3] - PART_SPARE)
        own[width], own[width + uint32(1)] = row_max, total


@intrinsic
def load_queries(tile: Matrix, q: Array, rows: Rows, threads: int) -> Loading:
    return load_matrix(tile, _addresses(rows, _as_token(q, rows, 0)), rows.remaining, extent_of(q, 3), threads)


@intrinsic
def store_output(out: Array, rows: Rows, feature: Any, o: Tile, cast_like: Matrix) -> None:
    addresses = _addresses(rows, _as_token(out, rows, i32(feature) * element_bytes(cast_like.element)))
    store_rows(cast_like.rounded(o), addresses, rows.remaining, extent_of(out, 3) - feature)


@intrinsic
def store_part(parts: Array, slot: Any, rows: Rows, feature: Any, o: Tile) -> None:
    addresses = _addresses(rows, lambda number, i: address_of(parts, number, i, slot, feature))
    store_rows(Fragments.of_float32(o), addresses, rows.remaining, i32(o.columns))


def _as_token(array: Array, rows: Rows, skipped_bytes: Any) -> Callable[[Value, Value], Value]:
    seq = rows.head.queries
    return lambda number, i: address_of(array, seq.batch, number, seq.start + i) + skipped_bytes


def _addresses(rows: Rows, address: Callable[[Value, Value], Value]) -> Callable[[Value, int], Value]:
    return lambda own, ahead: address(*scalar(unpacked, rows, own + ahead))
