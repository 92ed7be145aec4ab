"""Shared tiles that warps read and write for themselves, as `mma.sync` needs. They hold 16-bit numbers or float32.

The layout is that of `shared`. A matmul goes through its depth in steps of 32 bytes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from fa_numba.hardware.shared import ROW_BYTES
from fa_numba.hardware.staging import Record
from fa_numba.hardware.tiles import Tile
from fa_numba.hardware.values import I32, Value, element_bytes, i32, operand_list, ptx, reinterpret, shared_base
from fa_numba.hardware.warps import lane

AMPERE, HOPPER = (8, 0), (9, 0)
STEP_BYTES, CHUNK_BYTES = 32, 16
_TURING_PACK = "{ .reg .b16 low, high; cvt.rn.f16.f32 low, $1; cvt.rn.f16.f32 high, $2; mov.b32 $0, {low, high}; }"


@dataclass(frozen=True)
class Fragments(Record):
    """A warp's rows of a matrix in its storage type: for each 8 rows, two registers for each step of depth."""

    element: str
    words: tuple[tuple[Value, ...], ...]


@dataclass(frozen=True)
class Matrix(Record):
    element: str
    capability: tuple[int, int]  # in the type, since Numba keeps a function's code whatever GPU it was for
    rows: int
    columns: int
    panel_bytes: int
    start: int  # in shared memory
    address: Any = None  # a Value, once the matrix is placed
    first_byte: Any = 0  # of each row, in a block of columns
    transposed: bool = False  # rows and columns describe the storage either way

    @property
    def row_bytes(self) -> int:
        return self.columns * element_bytes(self.element)

    @property
    def panels(self) -> int:
        return -(-self.row_bytes // ROW_BYTES)

    @property
    def nbytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def T(self) -> Matrix:
        return replace(self, transposed=not self.transposed)

    def placed(self, stage: Any = 0) -> Matrix:
        return replace(self, address=shared_base() + self.start + i32(stage) * self.nbytes)

    def row_block(self, index: Any, rows: int) -> Matrix:
        """One of the equal blocks of `rows`, a multiple of 16."""
        return replace(self, rows=rows, address=self.address + i32(index) * (rows * ROW_BYTES))

    def column_block(self, index: Any, columns: int) -> Matrix:
        return replace(self, columns=columns, first_byte=i32(index) * (columns * element_bytes(self.element)))

    def rounded(self, tile: Tile) -> Fragments:
        """A register tile in this matrix's type."""
        if self.element == "float32":
            return Fragments(self.element, tuple(tuple(reinterpret(each, I32) for each in row) for row in tile.values))
        if self.capability >= AMPERE:
            return Fragments(self.element, tile.rounded(self.element).words)
        pairs = (zip(row[::2], row[1::2], strict=True) for row in tile.values)
        words = (tuple(ptx(_TURING_PACK, *pair, outputs=[I32], pure=True)[0] for pair in row) for row in pairs)
        return Fragments(self.element, tuple(words))

    def read(self) -> Fragments:
        """All of it, to stay in registers as the left operand of products with transposed matrices."""
        steps = range(self.row_bytes // STEP_BYTES)
        bands = [[self.block(row, step, left=True) for step in steps] for row in range(0, self.rows, 16)]
        rows = ([word for block in band for word in block[half::2]] for band in bands for half in range(2))
        return Fragments(self.element, tuple(map(tuple, rows)))

    def write(self, tile: Fragments) -> None:
        """A warp writes all of it, from what `rounded` gave."""
        size = element_bytes(self.element)
        count = size // 2  # registers that hold a lane's two neighbouring columns
        store = f"st.shared.v2.b32 [$0 + %d], {operand_list(1, 2)};" if count == 2 else "st.shared.b32 [$0 + %d], $1;"
        own = swizzled(lane() // 4, lane() % 4 * (2 * size))
        for index in range(self.columns // 8):
            address = self.at(own, 8 * size * index)
            for eighth, words in enumerate(tile.words):
                ptx(store % (8 * eighth * ROW_BYTES), address, *words[count * index : count * (index + 1)])

    def block(self, first: int, step: int, *, left: bool) -> list[Value]:
        """One step of 16 rows of a left operand, or of 16 columns of a right one, in the order that mma takes them."""
        deep_rows = self.transposed == left
        if deep_rows and self.element == "float32":
            return self._float_block(first, step, left=left)
        low, high = lane() // 8 % 2, lane() // 16
        down, across = (high, low) if self.transposed else (low, high)
        row, byte = (16 * step, 2 * first) if deep_rows else (first, STEP_BYTES * step)
        address = self.at(swizzled(8 * down + lane() % 8, CHUNK_BYTES * across), byte)
        opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * deep_rows}.shared.b16"
        return ptx(f"{opcode} {operand_list(0, 4)}, [$4 + {row * ROW_BYTES}];", address, outputs=[I32] * 4)

    def _float_block(self, first: int, step: int, *, left: bool) -> list[Value]:
        """ldmatrix cannot transpose float32. A lane takes two neighbours in depth, as it holds them in a `Tile`."""

        def word(half: int, side: int) -> Value:
            address = self.at(swizzled(lane() % 4 * 2 + side, lane() // 4 * 4), 4 * (first + 8 * half))
            return ptx(f"ld.shared.b32 $0, [$1 + {8 * step * ROW_BYTES}];", address, outputs=[I32])[0]

        return [word(fast, slow) if left else word(slow, fast) for slow in range(2) for fast in range(2)]

    def at(self, own: Value, byte: int) -> Value:
        """The address `byte` further along its row than `own`, which is `swizzled` and has none of its bits."""
        byte = self.first_byte + byte
        return self.address + (own ^ byte % ROW_BYTES) + byte // ROW_BYTES * self.panel_bytes


def swizzled(row: Value, byte: Value) -> Value:
    """An offset within a panel."""
    return row * ROW_BYTES | byte ^ row % 8 * CHUNK_BYTES


class Shelf:
    """Lays out a kernel's shared memory."""

    def __init__(self, element: str, capability: tuple[int, int]) -> None:
        self.element, self.capability, self.nbytes = element, capability, 0

    def matrix(self, rows: int, columns: int, stages: int = 1) -> Matrix:
        matrix = Matrix(self.element, self.capability, rows, columns, rows * ROW_BYTES, self.nbytes)
        self.take(stages * matrix.nbytes)
        return matrix

    def take(self, nbytes: int) -> int:
        self.nbytes += nbytes
        return self.nbytes - nbytes
