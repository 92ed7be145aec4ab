"""Loads FP8 rows into a 16-bit tile of shared memory, for wgmma, which cannot widen them itself.

A thread copies eight bytes to the start of each chunk that it owns, and later widens them there.
"""

from __future__ import annotations

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import I32, Value, i32, operand_list, ptx
from fa_numba.hardware.constants import ATOM_COLUMNS, CHUNK_BYTES, ROW_THREADS, SWIZZLE_BYTES
from fa_numba.hardware.cp_async import AbsentRows, own_rows
from fa_numba.hardware.float8 import widened_words
from fa_numba.hardware.gmem import RowAddress
from fa_numba.hardware.smem import SharedTile, swizzled
from fa_numba.hardware.warps import thread

_BYTES = CHUNK_BYTES // 2


def load_float8_rows(
    tile: SharedTile, row_address: RowAddress, rows: Value, columns: Value, threads: int, absent: AbsentRows = None
) -> None:
    """As `load_rows`. There are a multiple of 64 threads."""
    own, column = thread() // ROW_THREADS, thread() % ROW_THREADS * _BYTES
    for ahead in own_rows(tile.rows, threads):
        source, exists = row_address(own, ahead) + column, own + ahead < i32(rows)
        exists = exists if absent is None else exists & (absent[ahead] ^ True)
        for start, offset in zip(range(0, tile.columns, ATOM_COLUMNS), _offsets(tile, ahead), strict=True):
            size = i32(exists & (column + start < i32(columns))) * _BYTES
            copy = f"cp.async.ca.shared.global.L2::128B [$0 + {offset}], [$1 + {start}], {_BYTES}, $2;"
            ptx(copy, _first_chunk(tile), source, size)


@intrinsic
def widen_own_rows(tile: SharedTile, threads: int) -> None:
    """Waits for this thread's copies, and widens them."""
    ptx("cp.async.wait_all;")
    for offset in (offset for ahead in own_rows(tile.rows, threads) for offset in _offsets(tile, ahead)):
        words = ptx(f"ld.shared.v2.b32 {operand_list(0, 2)}, [$2 + {offset}];", _first_chunk(tile), outputs=[I32] * 2)
        pairs = widened_words(words, tile.element)
        ptx(f"st.shared.v4.b32 [$0 + {offset}], {operand_list(1, 4)};", _first_chunk(tile), *pairs)


def _first_chunk(tile: SharedTile) -> Value:
    return tile.address + swizzled(thread() // ROW_THREADS, thread() % ROW_THREADS * CHUNK_BYTES)


def _offsets(tile: SharedTile, ahead: int) -> range:
    """Of a thread's chunk in each atom, in one of its rows."""
    return range(ahead * SWIZZLE_BYTES, tile.nbytes, tile.atom_bytes)
