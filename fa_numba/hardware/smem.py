"""Tiles of 16-bit numbers in shared memory, in the layout that the copy engine writes and tensor cores read.

A tile is a row of panels, each 64 columns (128 bytes) wide. Within a panel, the 16-byte chunks of row r are
permuted by XOR with `r % 8`, so that reading a column meets no bank twice.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from fa_numba.dsl.structs import Struct
from fa_numba.dsl.values import F32, I32, Value, i32, operand_list, ptx
from fa_numba.hardware.tiles import Fragment, Tile
from fa_numba.hardware.warps import WARPGROUP, lane, thread

PANEL_COLUMNS, ROW_BYTES = 64, 128


@dataclass(frozen=True)
class SharedTile(Struct):
    element: str
    rows: int
    columns: int
    panel_bytes: int
    address: Any = None  # a Value, once the tile is placed
    transposed: bool = False  # rows and columns describe the storage either way

    @staticmethod
    def of(element: str, rows: int, columns: int) -> SharedTile:
        return SharedTile(element, rows, columns, rows * ROW_BYTES)

    @property
    def panels(self) -> int:
        return -(-self.columns // PANEL_COLUMNS)

    @property
    def nbytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def T(self) -> SharedTile:
        return replace(self, transposed=not self.transposed)

    def row_block(self, index: Any, rows: int) -> SharedTile:
        """One of the equal blocks of `rows`, a multiple of 8."""
        return replace(self, rows=rows, address=self.address + i32(index) * (rows * ROW_BYTES))

    def panel(self, index: Any) -> SharedTile:
        return replace(self, columns=PANEL_COLUMNS, address=self.address + i32(index) * self.panel_bytes)

    def write(self, tile: Fragment) -> None:
        """Each warp of a warpgroup writes its 16 rows of the tile's 64."""
        move = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * self.transposed}.shared.b16 [$0], {operand_list(1, 4)};"
        for column in range(0, tile.columns, 16):
            ptx(move, self._square(column), *tile.square(column))

    def read(self, columns: int) -> Fragment:
        """The reverse of `write`."""
        move = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * self.transposed}.shared.b16 {operand_list(0, 4)}, [$4];"
        squares = [ptx(move, self._square(column), outputs=[I32] * 4) for column in range(0, columns, 16)]
        return Fragment(
            self.element, tuple(tuple(word for square in squares for word in square[half::2]) for half in range(2))
        )

    def _square(self, column: int) -> Value:
        """The line of 8 numbers that this lane names, in its warp's 16 x 16 block at `column`."""
        down, across = thread() % WARPGROUP // 32 * 2 + lane() // 8 % 2, lane() // 16  # in blocks of 8 x 8
        if self.transposed:
            return self.address + (across * 8 + lane() % 8) * ROW_BYTES + (down ^ lane() % 8) * 16 + column * ROW_BYTES
        chunk = (across + column % PANEL_COLUMNS // 8) ^ lane() % 8
        return (
            self.address + (down * 8 + lane() % 8) * ROW_BYTES + chunk * 16 + column // PANEL_COLUMNS * self.panel_bytes
        )

    def write_fragment(self, tile: Tile) -> None:
        """Use the memory for a warpgroup's float32 tile in register order, which needs no rearranging."""
        values = tile.accumulators()
        start = self.address + thread() % WARPGROUP * 16
        for index in range(0, len(values), 4):
            ptx(
                f"st.shared.v4.f32 [$0 + {4 * WARPGROUP * index}], {operand_list(1, 4)};",
                start,
                *values[index : index + 4],
            )

    def read_fragment(self, columns: int) -> Tile:
        return fragment_at("shared", self.address, columns)


def fragment_at(space: str, address: Value, columns: int) -> Tile:
    """What `SharedTile.write_fragment` laid out, from "shared" memory or from a copy in "global" memory."""
    start = address + thread() % WARPGROUP * 16
    offsets = (4 * WARPGROUP * index for index in range(0, columns // 2, 4))
    loads = (f"ld.{space}.v4.f32 {operand_list(0, 4)}, [$4 + {offset}];" for offset in offsets)
    return Tile.from_accumulators([value for load in loads for value in ptx(load, start, outputs=[F32] * 4)])


def read_row_vector(address: Value, columns: int, precision: Any = F32) -> Tile:
    """A number for each column. Volatile keeps the loads in pairs; with wider ones ptxas spills."""
    size, opcode = precision.bitwidth // 8, f"ld.volatile.shared.v2.f{precision.bitwidth}"
    start = address + lane() % 4 * (2 * size)
    loads = (f"{opcode} {operand_list(0, 2)}, [$2 + {size * column}];" for column in range(0, columns, 8))
    return Tile((tuple(value for load in loads for value in ptx(load, start, outputs=[precision] * 2)),))
