"""Writes a warp's tile to a matrix in global memory whose rows may start at any element, such as a bias's gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import Value, address_of, extent_of, ptx, select
from fa_numba.hardware.tiles import Fragment, Tile
from fa_numba.hardware.warps import lane


@intrinsic
def store_tile(array: Value, outer: Sequence[Any], tile: Fragment, first_row: Any) -> None:
    """Writes as much of a 16- or 32-bit tile as fits `array[*outer, first_row:]`. The last axis is contiguous."""
    outer, size, column = tuple(outer), tile.element.nbytes, lane() % 4 * 2
    rows, columns = extent_of(array, len(outer)), extent_of(array, len(outer) + 1)
    for words, (row,) in zip(tile.words, Tile.row_numbers(first_row, tile.rows).values, strict=True):
        address, room = address_of(array, *outer, row, column), select(row < rows, columns - column, 0)
        is_aligned = (address % 4).equals(0)
        for index, word in enumerate(words):
            ahead = 8 * index if size == 2 else index // 2 * 8 + index % 2
            whole = is_aligned & (room >= ahead + 4 // size)
            ptx(f"st.global.b32 [$0 + {size * ahead}], $1;", address, word, when=whole)
            for half in range(2 if size == 2 else 0):
                alone = (whole ^ True) & (room > ahead + half)
                ptx(f"st.global.b16 [$0 + {2 * (ahead + half)}], $1;", address, word >> 16 * half, when=alone)
