"""Tiles to and from global memory, moved by the threads themselves. Rows start on 16-byte boundaries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fa_numba.dsl.structs import Struct, intrinsic
from fa_numba.dsl.values import (
    Value,
    address_of,
    element_bytes,
    i32,
    i64,
    operand_list,
    precision_of,
    ptx,
    select,
    shared_base,
)
from fa_numba.hardware.matrices import AMPERE, CHUNK_BYTES, HOPPER, Fragments, Matrix, Shelf, swizzled
from fa_numba.hardware.smem import ROW_BYTES, read_row_vector
from fa_numba.hardware.tiles import Tile
from fa_numba.hardware.warps import WARP, from_partner, lane, thread

_ROW_THREADS = ROW_BYTES // CHUNK_BYTES
_COPY = "cp.async.cg.shared.global.L2::128B"


@dataclass(frozen=True)
class Loading(Struct):
    """Copies into shared memory that are under way. Add two to wait for both.

    Turing has no asynchronous copy, so there the data waits in registers: an address, a condition and four words.
    """

    asynchronous: bool
    held: tuple[tuple[Any, ...], ...] = ()

    def __add__(self, other: Loading) -> Loading:
        return Loading(self.asynchronous, self.held + other.held)

    def wait(self) -> None:
        """Every thread of the block calls this. It is also a barrier."""
        if self.asynchronous:
            ptx("cp.async.wait_all;")
        self.join_batch()
        ptx("bar.sync 0;")

    def join_batch(self) -> None:
        """In place of `wait`, for a kernel that keeps several batches of copies in flight: see `await_batches`."""
        for address, takes_part, *words in self.held:
            ptx(f"st.shared.v4.b32 [$0], {operand_list(1, 4)};", address, *words, when=takes_part)


@intrinsic
def end_batch(like: Matrix) -> None:
    """It may be empty."""
    if like.capability >= AMPERE:
        ptx("cp.async.commit_group;")


@intrinsic
def await_batches(like: Matrix, pending: int) -> None:
    """Until at most the `pending` newest are in flight. Every thread of the block calls this. It is also a barrier."""
    if like.capability >= AMPERE:
        ptx(f"cp.async.wait_group {pending};")
    ptx("bar.sync 0;")


def own_rows(matrix: Matrix, threads: int) -> dict[int, Value]:
    """The rows of which `load_matrix` has this thread load a part, by their `ahead`."""
    return {ahead: thread() // _ROW_THREADS + ahead for ahead in range(0, matrix.rows, threads // _ROW_THREADS)}


def load_matrix(
    matrix: Matrix, row_address: Callable[[Value, int], Value], rows: Value, columns: Value, threads: int
) -> Loading:
    """A block's `threads` start to fill a matrix. All but its first `rows` and `columns` is zero, and is not read.

    `row_address(own, ahead)` is where row `own + ahead` starts. Only `own` differs from thread to thread.
    """
    own, byte, stride = thread() // _ROW_THREADS, thread() % _ROW_THREADS * CHUNK_BYTES, threads // _ROW_THREADS
    row_bytes, place = i32(columns) * element_bytes(matrix.element), swizzled(own, byte)
    starts = range(0, matrix.row_bytes, ROW_BYTES)
    limits = [select(byte + start < row_bytes, i32(rows) - own, 0) for start in starts]
    loading = Loading(matrix.capability >= AMPERE)
    for ahead in range(0, matrix.rows, stride):
        source = row_address(own, ahead) + byte
        takes_part = own < matrix.rows - ahead if ahead + stride > matrix.rows else None
        for start, limit in zip(starts, limits, strict=True):
            target = matrix.at(place, start) + ahead * ROW_BYTES
            loading += load_chunk(matrix.capability, target, source + start, limit > ahead, takes_part)
    return loading


def load_chunk(
    capability: tuple[int, int], target: Value, source: Value, exists: Value, takes_part: Value | None
) -> Loading:
    """Start to copy 16 bytes, or to write zeros unless the source `exists`."""
    if capability < AMPERE:
        load = f"ld.global.v4.b32 {operand_list(0, 4)}, [$4];"
        words = ptx(load, source, updated=[i32(0)] * 4, when=exists if takes_part is None else exists & takes_part)
        return Loading(False, ((target, takes_part, *words),))
    tests = "setp.eq.s32 absent, $2, 0; setp.ne.s32 run, $3, 0;"
    copy = f"{'@run ' * (takes_part is not None)}{_COPY} [$0], [$1], {CHUNK_BYTES}, absent;"
    flags = i32(exists), i32(1 if takes_part is None else takes_part)
    ptx(f"{{ .reg .pred absent, run; {tests} {copy} }}", target, source, *flags)
    return Loading(True)


@dataclass(frozen=True)
class RowVectors(Struct):
    """Room in shared memory for two vectors, in each stage. They have the precision of sums of `element`."""

    element: str
    capability: tuple[int, int]
    columns: int
    start: int

    @staticmethod
    def on(shelf: Shelf, columns: int, stages: int) -> RowVectors:
        vectors = RowVectors(shelf.element, shelf.capability, columns, shelf.nbytes)
        shelf.take(2 * stages * vectors.nbytes)
        return vectors

    @property
    def nbytes(self) -> int:
        """Of one vector."""
        return self.columns * precision_of(self.element).bitwidth // 8

    def load(self, stage: Any, first: Value, second: Value, exist: Value) -> Loading:
        """From these two addresses."""
        byte, nbytes = thread() * CHUNK_BYTES, self.nbytes
        source = select(byte < nbytes, first, second - nbytes) + byte
        return load_chunk(self.capability, self._address(stage) + byte, source, exist, byte < 2 * nbytes)

    def read(self, stage: Any, index: int) -> Tile:
        return read_row_vector(self._address(stage) + self.nbytes * index, self.columns, precision_of(self.element))

    def _address(self, stage: Any) -> Value:
        return shared_base() + self.start + i32(stage) * (2 * self.nbytes)


def store_rows(tile: Fragments, row_address: Callable[[Value, int], Value], rows: Value, columns: Value) -> None:
    """A warp writes the first `rows` and `columns` of its tile. `row_address` is as for `load_matrix`.

    Each row's four lanes fill whole 32-byte sectors together. With 16-bit numbers, neighbours trade words for that.
    """
    own, odd = lane() // 4, (lane() % 2).equals(1)
    size = element_bytes(tile.element)
    word_bytes = max(size, 4)
    byte = lane() % 4 * (2 * size) if size > 2 else lane() % 2 * CHUNK_BYTES + lane() // 2 % 2 * 8
    room = i32(columns) * size - byte
    for eighth, words in enumerate(tile.words):
        address, limit = row_address(own, 8 * eighth) + byte, select(own + 8 * eighth < rows, room, 0)
        for index in range(0, len(words), 2):
            first, second = words[index : index + 2]
            if size == 2:
                traded = from_partner(select(odd, first, second), 1)
                first, second = select(odd, traded, first), select(odd, second, traded)
            start = 4 * word_bytes * index
            store = f"st.global.v2.b{8 * word_bytes} [$0 + {start}], {operand_list(1, 2)};"
            ptx(store, address, first, second, when=limit > start)


def rows_from(array: Value, index: Sequence[Any]) -> Callable[[Value, int], Value]:
    """A `row_address` for the rows that start at `index`, along its last axis."""
    *outer, first = index
    stride = address_of(array, *outer, 1) - address_of(array, *outer, 0)
    return lambda own, ahead: address_of(array, *outer, own + first) + stride * ahead


@intrinsic
def add_to_sums(sums: Value, index: Sequence[Any], tile: Tile, like: Matrix) -> None:
    """A warp adds its tile to sums, atomically. They are in register order, so that accesses coalesce."""
    values = [value for band in range(tile.rows // 16) for value in tile.accumulators(band)]
    address, count, size = _own_sums(sums, index, like.capability)
    for first in range(0, len(values), count):
        shape, operand = (".v4", operand_list(1, 4)) if count == 4 else ("", "$1")
        add = f"red.global.add{shape}.f{8 * size} [$0 + {size * WARP * first}], {operand};"
        ptx(add, address, *values[first : first + count])


@intrinsic
def read_sums(sums: Value, index: Sequence[Any], rows: int, columns: int, like: Matrix) -> Tile:
    address, count, size = _own_sums(sums, index, like.capability)
    shape, operand = (".v4", operand_list(0, 4)) if count == 4 else ("", "$0")
    firsts = range(0, rows * columns // WARP, count)
    loads = (f"ld.global{shape}.f{8 * size} {operand}, [${count} + {size * WARP * first}];" for first in firsts)
    values = [value for load in loads for value in ptx(load, address, outputs=[sums.type.dtype] * count)]
    return Tile.from_accumulators(*(values[at : at + columns // 2] for at in range(0, len(values), columns // 2)))


def _own_sums(sums: Value, index: Sequence[Any], capability: tuple[int, int]) -> tuple[Value, int, int]:
    """This lane's first sum, how many one instruction adds to, and the bytes in each."""
    size = sums.type.dtype.bitwidth // 8
    count = 4 if capability >= HOPPER and size == 4 else 1
    return address_of(sums, *index) + i64(lane() * (size * count)), count, size
