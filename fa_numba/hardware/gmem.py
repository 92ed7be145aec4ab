"""Wide and atomic accesses to global memory, which Numba's indexing does not make."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import (
    F32,
    I32,
    I64,
    Value,
    address_of,
    extent_of,
    f32,
    i32,
    joined,
    operand_list,
    ptx,
    reinterpret,
    select,
)
from fa_numba.hardware.tiles import Fragment, Tile, unpacked
from fa_numba.hardware.warps import WARP, from_partner, lane

_LINE_BYTES = 128


@intrinsic
def element_address(array: Value, index: Sequence[Any]) -> Value:
    return address_of(array, *index)


@intrinsic
def load_eight(array: Value, index: Sequence[Any], when: Value) -> tuple[Value, ...]:
    """Eight 16-bit numbers as four words, or zeros unless `when`."""
    load = f"ld.global.v4.b32 {operand_list(0, 4)}, [$4];"
    return tuple(ptx(load, address_of(array, *index), updated=[i32(0)] * 4, when=when))


@intrinsic
def dot_of_words(a: Sequence[Value], b: Sequence[Value], element: str) -> Value:
    left, right = (_numbers([*words], element) for words in (a, b))
    return reduce(operator.add, map(operator.mul, left, right))


@intrinsic
def load_four(array: Value, index: Sequence[Any]) -> Tile:
    """Float32 numbers."""
    load = f"ld.global.v4.f32 {operand_list(0, 4)}, [$4];"
    return Tile((tuple(ptx(load, address_of(array, *index), outputs=[F32] * 4)),))


@intrinsic
def as_word(four: Fragment) -> Value:
    return ptx("mov.b64 $0, {$1, $2};", *four.words[0], outputs=[I64], pure=True)[0]


def _numbers(words: list[Value], element: str) -> list[Value]:
    if element == "float64":
        return [joined(*words[first : first + 2]) for first in range(0, len(words), 2)]
    if element == "float32":
        return [reinterpret(word, F32) for word in words]
    return [value for word in words for value in unpacked(word, element)]


@intrinsic
def sum_over_lanes(value: Value, lanes: int) -> Value:
    """Within each run of `lanes`, a power of two."""
    for bit in range(lanes.bit_length() - 1):
        value += from_partner(value, 1 << bit)
    return value


@intrinsic
def sum_up_to_lane(value: Value) -> Value:
    """Over this lane and those before it."""
    for bit in range(WARP.bit_length() - 1):
        (earlier,) = ptx(f"shfl.sync.up.b32 $0, $1, {1 << bit}, 0, -1;", value, outputs=[value.type])
        value += select(lane() >= 1 << bit, earlier, 0)
    return value


@intrinsic
def max_over_lanes(value: Value) -> Value:
    for bit in range(WARP.bit_length() - 1):
        (value,) = ptx("max.f32 $0, $1, $2;", value, from_partner(value, 1 << bit), outputs=[F32], pure=True)
    return value


@intrinsic
def load_floats(array: Value, index: Sequence[Any], stride: int, count: Value) -> tuple[Value, ...]:
    """As many numbers as a warp has lanes, `stride` elements apart. Those from `count` on are zero."""
    address = address_of(array, *index)
    loads = ((f"ld.global.f32 $0, [$1 + {4 * stride * turn}];", count > turn) for turn in range(WARP))
    return tuple(ptx(load, address, updated=[f32(0)], when=exists)[0] for load, exists in loads)


@intrinsic
def dot_with_lanes(values: Sequence[Value], factor: Value) -> Value:
    """The sum of each `values[n]` times lane n's `factor`."""
    shuffles = (f"shfl.sync.idx.b32 $0, $1, {source}, 31, -1;" for source in range(WARP))
    products = [value * ptx(shuffle, factor, outputs=[F32])[0] for value, shuffle in zip(values, shuffles, strict=True)]
    return reduce(operator.add, (reduce(operator.add, products[chain::4]) for chain in range(4)))


@intrinsic
def store_four_zeros(array: Value, index: Sequence[Any]) -> None:
    ptx(f"st.global.v4.b32 [$0], {operand_list(1, 4)};", address_of(array, *index), *[i32(0)] * 4)


@intrinsic
def next_ticket(counter: Value) -> Value:
    return ptx("atom.global.add.u32 $0, [$1], 1;", address_of(counter), outputs=[I32])[0]


@intrinsic
def prefetch(array: Value, index: Sequence[Any], features: int) -> None:
    """Ask the L2 cache for a row of at most so many `features`. A bulk prefetch costs a microsecond more."""
    index, size = tuple(index), array.type.dtype.bitwidth // 8
    address, own_bytes = address_of(array, *index), extent_of(array, len(index)) * size
    for byte in range(0, features * size, _LINE_BYTES):
        ptx(f"prefetch.global.L2 [$0 + {byte}];", address, when=own_bytes > byte)


@intrinsic
def store_column_vector(array: Value, index: Sequence[Any], vector: Tile, first_row: Value, rows: Value) -> None:
    """Write `array[*index[:-1], index[-1] + row]` for each of the vector's rows that is under `rows`."""
    *outer, start = index
    for (value,), (row,) in zip(vector.values, vector.numbered_rows(first_row).values, strict=True):
        own = (row < rows) & (lane() % 4).equals(0)
        ptx(f"st.global.f{value.type.bitwidth} [$0], $1;", address_of(array, *outer, row + start), value, when=own)
