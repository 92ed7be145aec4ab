"""Tiles in shared memory, in the layout that TMA writes and that wgmma and ldmatrix read.

A tile is a row of swizzle atoms, each 128 bytes wide and as tall as the tile. Within an atom, the 16-byte chunks of
row r are permuted by XOR with `r % 8`, so that reading a column meets no bank twice.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from fa_numba.dsl.structs import Struct
from fa_numba.dsl.values import F32, F64, I32, Value, count_up, i32, operand_list, ptx, shared_base
from fa_numba.hardware.constants import CHUNK_BYTES, HOPPER, SWIZZLE_BYTES, WARP, WARP_ROWS, WARPGROUP
from fa_numba.hardware.elements import Element
from fa_numba.hardware.float8 import widened_pair, widened_words
from fa_numba.hardware.smem_layout import Region, SmemLayout
from fa_numba.hardware.tiles import Dual, Fragment, Tile
from fa_numba.hardware.warps import lane, thread


@dataclass(frozen=True)
class SharedTile(Struct):
    element: Element
    rows: int
    columns: int
    atom_bytes: int
    address: Value
    first_byte: Any = 0  # of each row, in a block of columns that starts inside an atom
    transposed: bool = False  # rows and columns describe the storage either way
    scales: Any = None  # if it holds float32 as `pairs`, the address of a scale for each stored row

    @property
    def row_bytes(self) -> int:
        return self.columns * self.element.nbytes

    @property
    def atoms(self) -> int:
        return -(-self.row_bytes // SWIZZLE_BYTES)

    @property
    def nbytes(self) -> int:
        return self.atoms * self.atom_bytes

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and the columns as a matmul sees them."""
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @property
    def T(self) -> SharedTile:
        return replace(self, transposed=not self.transposed)

    def row_block(self, index: Any, rows: int) -> SharedTile:
        """One of the equal blocks of `rows` stored rows, a multiple of 8."""
        scales = None if self.scales is None else self.scales + i32(index) * (4 * rows)
        return replace(self, rows=rows, address=self.address + i32(index) * (rows * SWIZZLE_BYTES), scales=scales)

    def column_block(self, index: Any, columns: int) -> SharedTile:
        """One of the equal blocks of `columns` stored columns, a multiple of 16. For wgmma they are whole atoms."""
        block = replace(self, columns=columns)
        if block.row_bytes % (SWIZZLE_BYTES if self.scales is None else 2 * SWIZZLE_BYTES):
            return replace(block, first_byte=i32(index) * block.row_bytes + self.first_byte)
        return replace(block, address=self.address + i32(index) * block.nbytes)

    def warp_rows(self) -> SharedTile:
        """This warp's 16 rows of its warpgroup's 64."""
        return (self.column_block if self.transposed else self.row_block)(thread() % WARPGROUP // WARP, WARP_ROWS)

    def scales_as_row(self) -> Tile:
        return read_row_vector(self.scales, self.rows)

    def scales_as_column(self) -> Tile:
        loads = (f"ld.shared.f32 $0, [$1 + {4 * row}];" for row in range(0, self.rows, 8))
        return Tile(tuple((*ptx(load, self.scales + lane() // 4 * 4, outputs=[F32]),) for load in loads))

    def read(self) -> Fragment:
        """A warp reads the whole tile into registers, in the form of a matmul's left operand."""
        rows, steps = self.shape[0], range(self.shape[1] // self.element.depth)
        m_tiles = [[self.read_step(row, step, left=True) for step in steps] for row in range(0, rows, WARP_ROWS)]
        words = ([word for step in m_tile for word in step[half::2]] for m_tile in m_tiles for half in range(2))
        return Fragment(self.element, tuple(map(tuple, words)))

    def read_numbers(self) -> Fragment:
        """`read`, in the order of a matmul's result. Only float32 that is stored as it is used differs in that."""
        if self.transposed or self.element.name != "float32":
            return self.read()
        own, load = swizzled(lane() // 4, lane() % 4 * 8), f"ld.shared.v2.b32 {operand_list(0, 2)}, [$2 + %d];"
        addresses = [self.at(own, 4 * column) for column in range(0, self.columns, 8)]
        rows = (load % (row * SWIZZLE_BYTES) for row in range(0, self.rows, 8))
        words = ([word for address in addresses for word in ptx(row, address, outputs=[I32] * 2)] for row in rows)
        return Fragment(self.element, tuple(map(tuple, words)))

    def write(self, fragment: Fragment) -> None:
        """A warp writes a fragment at the tile's corner. Only 16-bit tiles on Hopper and later may be transposed."""
        size = self.element.nbytes
        if size == 2 and self.element.capability >= HOPPER:
            opcode = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * self.transposed}.shared.b16"
            for row, step in product(range(0, fragment.rows, WARP_ROWS), range(fragment.columns // 16)):
                address, offset = self._matrix_address(row, step, left=True)
                ptx(f"{opcode} [$0 + {offset}], {operand_list(1, 4)};", address, *fragment.step(row, step))
            return
        assert not self.transposed
        count = 1 + self.element.is_wide  # registers that hold a lane's two neighbouring columns
        store = (
            f"st.shared.v2.b{8 * size} [$0 + %d], {operand_list(1, 2)};"
            if count == 2
            else "st.shared.b32 [$0 + %d], $1;"
        )
        own = swizzled(lane() // 4, lane() % 4 * (2 * size))
        for index in range(fragment.columns // 8):
            address = self.at(own, 8 * size * index)
            for eighth, words in enumerate(fragment.words):
                ptx(store % (8 * eighth * SWIZZLE_BYTES), address, *words[count * index : count * (index + 1)])

    def read_step(self, first: int, step: int, *, left: bool) -> list[Value]:
        """One step of depth of 16 rows of a left operand, or of 16 columns of a right one, in mma's register order."""
        deep_rows = self.transposed == left
        if self.element.name == "float64" or (deep_rows and self.element.is_wide):
            pair = self._pair_down if deep_rows else self._pair_across
            pairs = [pair(first + 8 * half, step) for half in range(2)]
            return [word for words in (zip(*pairs, strict=True) if left else pairs) for word in words]
        address, offset = self._matrix_address(first, step, left=left)
        opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * deep_rows}.shared.b16"
        return ptx(f"{opcode} {operand_list(0, 4)}, [$4 + {offset}];", address, outputs=[I32] * 4)

    def read_float8_step(self, first: int, step: int, element: Element) -> list[Value]:
        """`read_step` for a right operand in FP8, which it widens to `element`. See `float8` for the order."""
        row, byte = (first, CHUNK_BYTES * step) if self.transposed else (16 * step, first)
        opcode = f"ldmatrix.sync.aligned.m8n8.x2{'.trans' * (not self.transposed)}.shared.b16"
        address = self.at(swizzled(lane() % 16, i32(0)), byte)
        words = ptx(f"{opcode} {operand_list(0, 2)}, [$2 + {row * SWIZZLE_BYTES}];", address, outputs=[I32] * 2)
        if self.transposed:
            return widened_words(words, element)
        return [widened_pair(word, low, low + 2, element) for low in (0, 1) for word in words]

    def read_step_in_fours(self, first: int, step: int) -> list[Value]:
        """`read_step` for a 16-bit left operand, in the order of depth that a transposed FP8 right operand has."""
        address = self.at(swizzled(lane() // 4, lane() % 4 * 8), 2 * CHUNK_BYTES * step)
        loads = (f"ld.shared.v2.b32 {operand_list(0, 2)}, [$2 + {row * SWIZZLE_BYTES}];" for row in (first, first + 8))
        rows = [ptx(load, address, outputs=[I32] * 2) for load in loads]
        return [word for words in zip(*rows, strict=True) for word in words]

    def _matrix_address(self, first: int, step: int, *, left: bool) -> tuple[Value, int]:
        """The chunk that this lane names to ldmatrix or stmatrix, as an address and a constant offset."""
        low, high = lane() // 8 % 2, lane() // 16
        down, across = (high, low) if self.transposed else (low, high)
        row, byte = (16 * step, 2 * first) if self.transposed == left else (first, 2 * CHUNK_BYTES * step)
        return self.at(swizzled(8 * down + lane() % 8, CHUNK_BYTES * across), byte), row * SWIZZLE_BYTES

    def _pair_down(self, first: int, step: int) -> list[Value]:
        """A lane's two neighbours in depth, down the stored rows. ldmatrix cannot transpose wide numbers."""
        size = self.element.nbytes
        load = f"ld.shared.b{8 * size} $0, [$1 + {8 * step * SWIZZLE_BYTES}];"
        places = (swizzled(lane() % 4 * 2 + side, lane() // 4 * size) for side in range(2))
        return [ptx(load, self.at(place, size * first), outputs=[self.element.register_type])[0] for place in places]

    def _pair_across(self, first: int, step: int) -> list[Value]:
        """Two float64 along a stored row. Its lanes read both halves of an atom, so that four rows share no bank."""
        own = swizzled(lane() // 4, lane() // 2 % 2 * (SWIZZLE_BYTES // 2) + lane() % 2 * 8)
        bytes_along = (step // 2 * SWIZZLE_BYTES + (step % 2 * 2 + side) * CHUNK_BYTES for side in range(2))
        load = f"ld.shared.b64 $0, [$1 + {first * SWIZZLE_BYTES}];"
        return [ptx(load, self.at(own, byte), outputs=[F64])[0] for byte in bytes_along]

    def at(self, own: Value, byte: int) -> Value:
        """The address `byte` further along its row than the `swizzled` offset `own`, which shares no bit with it."""
        byte = self.first_byte + byte
        return self.address + (own ^ byte % SWIZZLE_BYTES) + byte // SWIZZLE_BYTES * self.atom_bytes

    def write_accumulators(self, tile: Tile) -> None:
        """A warpgroup uses the memory for its float32 tile in register order, which needs no rearranging."""
        values, start = tile.accumulators(), self.address + thread() % WARPGROUP * CHUNK_BYTES
        for index in range(0, len(values), 4):
            store = f"st.shared.v4.f32 [$0 + {4 * WARPGROUP * index}], {operand_list(1, 4)};"
            ptx(store, start, *values[index : index + 4])

    def read_accumulators(self, columns: int, is_dual: bool = False) -> Any:
        if is_dual:
            return Dual(*accumulators_at("shared", self.address, 2 * columns).halves())
        return accumulators_at("shared", self.address, columns)


def swizzled(row: Value, byte: Value) -> Value:
    """The offset of a row's byte within an atom."""
    return row * SWIZZLE_BYTES | byte ^ row % 8 * CHUNK_BYTES


@dataclass(frozen=True)
class Buffer(Struct):
    """A region of shared memory, with a tile in each stage."""

    element: Element
    region: Region
    used: Any = None  # this thread's count for `next`, once a `SharedStorage` is open

    @property
    def rows(self) -> int:
        return self.region.rows

    def stage(self, index: Any = 0) -> SharedTile:
        rows, columns, _, start, stage_bytes, scales = self.region
        address = shared_base() + start + i32(index) * stage_bytes
        tile = SharedTile(self.element, rows, columns, rows * SWIZZLE_BYTES, address)
        return replace(tile, scales=address + scales) if scales else tile

    def next(self) -> SharedTile:
        """The stages in rotation."""
        return self.stage(count_up(self.used) % self.region.stages)


def buffers(element: Element, layout: SmemLayout, *names: str) -> list[Buffer]:
    return [Buffer(element, layout.regions[name]) for name in names]


def accumulators_at(space: str, address: Value, columns: int) -> Tile:
    """Reads what `write_accumulators` laid out, from "shared" memory or from a copy in "global" memory."""
    start = address + thread() % WARPGROUP * CHUNK_BYTES
    offsets = (4 * WARPGROUP * index for index in range(0, columns // 2, 4))
    loads = (f"ld.{space}.v4.f32 {operand_list(0, 4)}, [$4 + {offset}];" for offset in offsets)
    return Tile.from_accumulators([value for load in loads for value in ptx(load, start, outputs=[F32] * 4)])


def read_row_vector(address: Value, columns: int, precision: Any = F32) -> Tile:
    """Reads a number for each column. Volatile keeps the loads in pairs; with wider ones ptxas spills."""
    size, opcode = precision.bitwidth // 8, f"ld.volatile.shared.v2.f{precision.bitwidth}"
    start = address + lane() % 4 * (2 * size)
    loads = (f"{opcode} {operand_list(0, 2)}, [$2 + {size * column}];" for column in range(0, columns, 8))
    return Tile((tuple(value for load in loads for value in ptx(load, start, outputs=[precision] * 2)),))
