"""Shared tiles that warps read and write for themselves, as `mma.sync` needs. They hold any of the float types.

The layout is that of `shared`. A matmul goes through its depth in steps of 16 numbers, or of 8 wide ones.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from fa_numba.dsl.structs import Struct
from fa_numba.dsl.values import F64, I32, Value, element_bytes, i32, operand_list, ptx, reinterpret, shared_base
from fa_numba.hardware.smem import ROW_BYTES
from fa_numba.hardware.tiles import Tile
from fa_numba.hardware.warps import lane

AMPERE, HOPPER = (8, 0), (9, 0)
CHUNK_BYTES = 16
_TURING_PACK = "{ .reg .b16 low, high; cvt.rn.f16.f32 low, $1; cvt.rn.f16.f32 high, $2; mov.b32 $0, {low, high}; }"


@dataclass(frozen=True)
class Fragments(Struct):
    """A warp's rows of a matrix in its storage type: for each 8 rows, two registers for each step of depth."""

    element: str
    words: tuple[tuple[Value, ...], ...]

    @staticmethod
    def of_float32(tile: Tile) -> Fragments:
        return Fragments("float32", tuple(tuple(reinterpret(value, I32) for value in row) for row in tile.values))


@dataclass(frozen=True)
class Matrix(Struct):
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
    def is_wide(self) -> bool:
        return element_bytes(self.element) > 2

    @property
    def step(self) -> int:
        return 8 if self.is_wide else 16

    @property
    def register(self) -> Any:
        """The type of the words that a matmul takes."""
        return F64 if self.element == "float64" else I32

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
        if self.is_wide:
            return Fragments(self.element, tile.values) if tile.is_float64 else Fragments.of_float32(tile)
        if self.capability >= AMPERE:
            return Fragments(self.element, tile.rounded(self.element).words)
        pairs = (zip(row[::2], row[1::2], strict=True) for row in tile.values)
        words = (tuple(ptx(_TURING_PACK, *pair, outputs=[I32], pure=True)[0] for pair in row) for row in pairs)
        return Fragments(self.element, tuple(words))

    def read(self) -> Fragments:
        """All of it, to stay in registers as the left operand of products with transposed matrices."""
        steps = range(self.columns // self.step)
        bands = [[self.block(row, step, left=True) for step in steps] for row in range(0, self.rows, 16)]
        rows = ([word for block in band for word in block[half::2]] for band in bands for half in range(2))
        return Fragments(self.element, tuple(map(tuple, rows)))

    def write(self, tile: Fragments) -> None:
        """A warp writes all of it, from what `rounded` gave."""
        size = element_bytes(self.element)
        count = 1 + self.is_wide  # registers that hold a lane's two neighbouring columns
        pair = f"st.shared.v2.b{8 * size} [$0 + %d], {operand_list(1, 2)};"
        store = pair if self.is_wide else "st.shared.b32 [$0 + %d], $1;"
        own = swizzled(lane() // 4, lane() % 4 * (2 * size))
        for index in range(self.columns // 8):
            address = self.at(own, 8 * size * index)
            for eighth, words in enumerate(tile.words):
                ptx(store % (8 * eighth * ROW_BYTES), address, *words[count * index : count * (index + 1)])

    def block(self, first: int, step: int, *, left: bool) -> list[Value]:
        """One step of 16 rows of a left operand, or of 16 columns of a right one, in the order that mma takes them."""
        deep_rows = self.transposed == left
        if self.element == "float64" or (deep_rows and self.is_wide):
            pair = self._pair_down if deep_rows else self._pair_across
            pairs = [pair(first + 8 * half, step) for half in range(2)]
            return [word for words in (zip(*pairs, strict=True) if left else pairs) for word in words]
        low, high = lane() // 8 % 2, lane() // 16
        down, across = (high, low) if self.transposed else (low, high)
        row, byte = (16 * step, 2 * first) if deep_rows else (first, 2 * CHUNK_BYTES * step)
        address = self.at(swizzled(8 * down + lane() % 8, CHUNK_BYTES * across), byte)
        opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * deep_rows}.shared.b16"
        return ptx(f"{opcode} {operand_list(0, 4)}, [$4 + {row * ROW_BYTES}];", address, outputs=[I32] * 4)

    def _pair_down(self, first: int, step: int) -> list[Value]:
        """ldmatrix cannot transpose wide numbers. A lane takes two neighbours in depth, as a `Tile` holds them."""
        size = element_bytes(self.element)
        load = f"ld.shared.b{8 * size} $0, [$1 + {8 * step * ROW_BYTES}];"
        places = (swizzled(lane() % 4 * 2 + side, lane() // 4 * size) for side in range(2))
        return [ptx(load, self.at(place, size * first), outputs=[self.register])[0] for place in places]

    def _pair_across(self, first: int, step: int) -> list[Value]:
        """Of float64. A row's lanes read from both halves of a panel, so that four rows share no bank."""
        own = swizzled(lane() // 4, lane() // 2 % 2 * (ROW_BYTES // 2) + lane() % 2 * 8)
        bytes_along = (step // 2 * ROW_BYTES + (step % 2 * 2 + side) * CHUNK_BYTES for side in range(2))
        load = f"ld.shared.b64 $0, [$1 + {first * ROW_BYTES}];"
        return [ptx(load, self.at(own, byte), outputs=[F64])[0] for byte in bytes_along]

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
