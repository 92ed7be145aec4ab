"""Loads FP8 rows through registers into a 16-bit tile of shared memory, for wgmma, which cannot widen them itself."""

from __future__ import annotations

from dataclasses import dataclass

from fa_numba.dsl.structs import Struct
from fa_numba.dsl.values import Value, i32, operand_list, ptx
from fa_numba.hardware.constants import ATOM_COLUMNS, CHUNK_BYTES, ROW_THREADS, SWIZZLE_BYTES
from fa_numba.hardware.cp_async import AbsentRows, own_rows
from fa_numba.hardware.float8 import widened_words
from fa_numba.hardware.gmem import RowAddress
from fa_numba.hardware.smem import SharedTile, swizzled
from fa_numba.hardware.warps import thread


@dataclass(frozen=True)
class Float8Rows(Struct):
    """This thread's part of a tile. For each of its `own_rows` and each atom, two words that will fill a chunk."""

    words: tuple[tuple[tuple[Value, ...], ...], ...]

    def widen_into(self, tile: SharedTile) -> None:
        own = swizzled(thread() // ROW_THREADS, thread() % ROW_THREADS * CHUNK_BYTES)
        for ahead, row in zip(range(0, tile.rows, tile.rows // len(self.words)), self.words, strict=True):
            for atom, words in enumerate(row):
                pairs = widened_words(words, tile.element)
                offset = atom * tile.atom_bytes + ahead * SWIZZLE_BYTES
                ptx(f"st.shared.v4.b32 [$0 + {offset}], {operand_list(1, 4)};", tile.address + own, *pairs)


def load_float8_rows(
    tile: SharedTile, row_address: RowAddress, rows: Value, columns: Value, threads: int, absent: AbsentRows = None
) -> Float8Rows:
    """As `load_rows`, but only the tile's shape matters. There are a multiple of 64 threads."""
    own, column = thread() // ROW_THREADS, thread() % ROW_THREADS * (ATOM_COLUMNS // ROW_THREADS)

    def row_words(ahead: int) -> tuple[tuple[Value, ...], ...]:
        source, exists = row_address(own, ahead) + column, own + ahead < i32(rows)
        exists = exists if absent is None else exists & (absent[ahead] ^ True)
        return tuple(
            tuple(
                ptx(
                    f"ld.global.v2.b32 {operand_list(0, 2)}, [$2 + {start}];",
                    source,
                    updated=[i32(0)] * 2,
                    when=exists & (column + start < i32(columns)),
                )
            )
            for start in range(0, tile.columns, ATOM_COLUMNS)
        )

    return Float8Rows(tuple(map(row_words, own_rows(tile.rows, threads))))
