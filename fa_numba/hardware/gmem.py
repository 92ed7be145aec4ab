"""Wide accesses to global memory, which Numba's indexing does not make."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import (
    F32,
    I64,
    Value,
    address_of,
    extent_of,
    f32,
    i32,
    operand_list,
    ptx,
    select,
)
from fa_numba.hardware.constants import CHUNK_BYTES, WARP
from fa_numba.hardware.elements import Element
from fa_numba.hardware.tiles import Fragment, Tile
from fa_numba.hardware.warps import lane, trade_with_partner

# `row_address(own, ahead)` is where row `own + ahead` starts. Only `own` differs from thread to thread.
RowAddress = Callable[[Value, int], Value]

_LINE_BYTES = 128


@intrinsic
def element_address(array: Value, index: Sequence[Any]) -> Value:
    return address_of(array, *index)


@intrinsic
def load_chunk(array: Value, index: Sequence[Any], when: Value, words: int = 4) -> tuple[Value, ...]:
    """Loads two or four words, or gives zeros unless `when`."""
    load = f"ld.global.v{words}.b32 {operand_list(0, words)}, [${words}];"
    return tuple(ptx(load, address_of(array, *index), updated=[i32(0)] * words, when=when))


@intrinsic
def as_numbers(words: Sequence[Value], element: Element) -> Tile:
    return Tile((tuple(element.widened([*words])),))


@intrinsic
def dot_of_words(a: Sequence[Value], b: Sequence[Value], element: Element) -> Value:
    left, right = (element.widened([*words]) for words in (a, b))
    return reduce(operator.add, map(operator.mul, left, right))


@intrinsic
def load_vector(array: Value, index: Sequence[Any], count: int) -> Tile:
    """Loads two or four float32 numbers."""
    load = f"ld.global.v{count}.f32 {operand_list(0, count)}, [${count}];"
    return Tile((tuple(ptx(load, address_of(array, *index), outputs=[F32] * count)),))


@intrinsic
def as_word(numbers: Fragment) -> Value:
    return ptx("mov.b64 $0, {$1, $2};", *numbers.words[0], outputs=[I64], pure=True)[0]


@intrinsic
def load_floats(array: Value, index: Sequence[Any], stride: int, count: Value) -> tuple[Value, ...]:
    """Loads as many numbers as a warp has lanes, `stride` elements apart. Those from `count` on are zero."""
    address = address_of(array, *index)
    loads = ((f"ld.global.f32 $0, [$1 + {4 * stride * turn}];", count > turn) for turn in range(WARP))
    return tuple(ptx(load, address, updated=[f32(0)], when=exists)[0] for load, exists in loads)


@intrinsic
def store_four_zeros(array: Value, index: Sequence[Any]) -> None:
    ptx(f"st.global.v4.b32 [$0], {operand_list(1, 4)};", address_of(array, *index), *[i32(0)] * 4)


@intrinsic
def prefetch(array: Value, index: Sequence[Any], features: int) -> None:
    """Asks the L2 cache for a row of at most so many `features`. A bulk prefetch costs a microsecond more."""
    index, size = tuple(index), array.type.dtype.bitwidth // 8
    address, own_bytes = address_of(array, *index), extent_of(array, len(index)) * size
    for byte in range(0, features * size, _LINE_BYTES):
        ptx(f"prefetch.global.L2 [$0 + {byte}];", address, when=own_bytes > byte)


@intrinsic
def store_column_vector(array: Value, index: Sequence[Any], vector: Tile, first_row: Value, rows: Value) -> None:
    """Writes `array[*index[:-1], index[-1] + row]` for each of the vector's rows that is under `rows`."""
    *outer, start = index
    for (value,), (row,) in zip(vector.values, vector.numbered_rows(first_row).values, strict=True):
        own = (row < rows) & (lane() % 4).equals(0)
        ptx(f"st.global.f{value.type.bitwidth} [$0], $1;", address_of(array, *outer, row + start), value, when=own)


def store_rows(tile: Fragment, row_address: RowAddress, rows: Value, columns: Value) -> None:
    """A warp writes the first `rows` and `columns` of its tile.

    Each row's four lanes fill whole 32-byte sectors together. With 16-bit numbers, neighbours trade words for that.
    """
    own, size = lane() // 4, tile.element.nbytes
    word_bytes = max(size, 4)
    byte = lane() % 4 * (2 * size) if size > 2 else lane() % 2 * CHUNK_BYTES + lane() // 2 % 2 * 8
    room = i32(columns) * size - byte
    for eighth, words in enumerate(tile.words):
        address, limit = row_address(own, 8 * eighth) + byte, select(own + 8 * eighth < rows, room, 0)
        for index in range(0, len(words), 2):
            first, second = words[index : index + 2]
            if size == 2:
                first, second = trade_with_partner(first, second, 1)
            start = 4 * word_bytes * index
            store = f"st.global.v2.b{8 * word_bytes} [$0 + {start}], {operand_list(1, 2)};"
            ptx(store, address, first, second, when=limit > start)


def rows_from(array: Value, index: Sequence[Any]) -> RowAddress:
    """Addresses the rows that start at `index`, along its last axis."""
    *outer, first = index
    stride = address_of(array, *outer, 1) - address_of(array, *outer, 0)
    return lambda own, ahead: address_of(array, *outer, own + first) + stride * ahead
