"""Moves tiles of one head's tokens between global memory and a block. No tile reaches past its sequence."""

from __future__ import annotations

from typing import Any

from fa_numba.algorithm.numbers import inline, int32
from fa_numba.algorithm.routes import Route, Tokens, tile_on
from fa_numba.algorithm.rules import Array
from fa_numba.hardware.matrices import Fragments, Matrix
from fa_numba.hardware.staging import primitive
from fa_numba.hardware.transfers import Loading, load_matrix, rows_from, store_rows
from fa_numba.hardware.values import element_bytes, extent_of, i32


@inline
def column_at(route: Route, step: int) -> int:
    """Past the last step, it is the sequence's end: loading from there reads nothing."""
    column, _ = tile_on(route, min(int32(step), int32(route.walk.steps - 1)))
    return column if int32(step) < route.walk.steps else route.columns.span.length


@primitive
def load_tokens(tile: Matrix, array: Array, tokens: Tokens, first: Any, threads: int) -> Loading:
    span = tokens.span
    rows = rows_from(array, (span.batch, tokens.head, span.start + first))
    return load_matrix(tile, rows, span.length - first, extent_of(array, 3), threads)


@primitive
def store_tokens(tile: Fragments, array: Array, tokens: Tokens, first: Any, feature: Any = 0) -> None:
    span, rows = tokens.span, rows_from(array, (tokens.span.batch, tokens.head, tokens.span.start + first))
    skipped = i32(feature) * element_bytes(tile.element)
    store_rows(tile, lambda *row: rows(*row) + skipped, span.length - first, extent_of(array, 3) - feature)
