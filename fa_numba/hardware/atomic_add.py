"""Adds a warp's tile to a matrix in global memory, atomically.

The L2 cache takes time for each line that an instruction touches, so where it can, a lane adds two neighbours at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import F32, Value, address_of, i32, operand_list, ptx, select
from fa_numba.hardware.constants import HOPPER
from fa_numba.hardware.elements import Element
from fa_numba.hardware.tiles import Tile, broadcast
from fa_numba.hardware.warps import lane, trade_with_partner


class _Run(NamedTuple):
    """A lane's pairs along a row or a column of the matrix. One pointer walks it: an address for each would spill."""

    row: Value
    column: Value
    gap: Any  # columns between the two of a pair
    rooms: list[Value]  # for each of the two, how far along the run it still exists
    pairs: dict[int, tuple[Value, ...]]  # by how far along they are


@intrinsic
def add_tile(
    array: Value,
    outer: Sequence[Any],
    tile: Tile,
    corner: Sequence[Any],
    limits: Sequence[Any],
    transposed: bool,
    in_pairs: bool,
) -> None:
    """Adds a tile to the last two axes of `array[*outer]`, as far as `limits`.

    `corner` and `limits` are in the tile's rows and columns.
    `in_pairs` needs Hopper or later. It has no effect on float64, or where the matrix's rows are not whole pairs.
    """
    outer = tuple(outer)
    origin = address_of(array, *outer)
    down, across = address_of(array, *outer, 1) - origin, address_of(array, *outer, 0, 1) - origin
    aligned = across.equals(4) & ((origin | down) % 8).equals(0) if in_pairs and tile.precision == F32 else None
    bounds = [*map(i32, (*corner, *limits))]
    for run in _down_columns(tile, aligned, *bounds) if transposed else _along_rows(tile, *bounds):
        pointer = address_of(array, *outer, run.row, run.column)
        for ahead, further in pairwise([*run.pairs, 0]):
            _add_pair(pointer, across * run.gap, run.pairs[ahead], [room > ahead for room in run.rooms], aligned)
            stride = (down if transposed else across) * (further - ahead)
            (pointer,) = ptx("add.s64 $0, $0, $1;", stride, updated=[pointer])


@intrinsic
def add_rows(array: Value, seq: Any, heads: Any, tokens: Tile, feature: Any, tile: Tile, element: Element) -> None:
    """Adds each row of a float32 tile to a token of a sequence, from `feature` on. A negative token gets nothing.

    The array's rows are aligned, and have room for the tile's. `element` gives the compute capability.
    """
    has_vectors = element.capability >= HOPPER
    column = (lane() % 2 * 8 + lane() // 2 % 2 * 4 if has_vectors else lane() % 4 * 2) + feature
    addresses = broadcast(lambda head, i: address_of(array, seq.batch, head, i + seq.start, column), heads, tokens)
    for values, (address,), (token,) in zip(tile.values, addresses.values, tokens.values, strict=True):
        for c in range(0, len(values), 4 if has_vectors else 1):
            if has_vectors:  # neighbours trade pairs, so that each has four columns in a row
                evens, odds = (trade_with_partner(values[own], values[own + 2], 1) for own in (c, c + 1))
                add, terms = f"v4.f32 [$0 + {16 * c}], {operand_list(1, 4)}", [*chain(*zip(evens, odds, strict=True))]
            else:
                add, terms = f"f32 [$0 + {16 * (c & -2) + 4 * (c & 1)}], $1", [values[c]]
            ptx(f"red.global.add.{add};", address, *terms, when=token > -1)


def add_sums(
    array: Value, outer: Sequence[Any], tile: Tile, corner: Any, limits: Any, transposed: bool, by_rows: bool
) -> None:
    """`add_tile` for a matrix that has one element for each of the tile's rows, or else for each of its columns."""
    rows, columns = tile.numbered_rows(corner[0]), tile.numbered_columns(corner[1])
    tile = broadcast(
        lambda value, row, column: select((row < limits[0]) & (column < limits[1]), value, 0), tile, rows, columns
    )
    sums, places = (tile.row_sum(), rows) if by_rows else (tile.column_sum(), columns)
    is_first = (lane() % 4).equals(0) if by_rows else lane() < 4
    for total, place in zip(chain(*sums.values), chain(*places.values), strict=True):
        address = address_of(array, *outer, *((place, 0) if by_rows != transposed else (0, place)))
        add = f"red.global.add.f{total.type.bitwidth} [$0], $1;"
        ptx(add, address, total, when=is_first & (place < limits[0 if by_rows else 1]))


def _along_rows(tile: Tile, first_row: Value, first_column: Value, rows: Value, columns: Value) -> Iterator[_Run]:
    column = first_column + lane() % 4 * 2
    for values, (row,) in zip(tile.values, tile.numbered_rows(first_row).values, strict=True):
        rooms = [select(row < rows, columns - column - second, 0) for second in range(2)]
        yield _Run(row, column, 1, rooms, {4 * c: values[c : c + 2] for c in range(0, len(values), 2)})


def _down_columns(
    tile: Tile, trades: Value | None, first_column: Value, first_row: Value, columns: Value, rows: Value
) -> Iterator[_Run]:
    """The runs of a transposed tile. A lane has two columns 8 apart, and if it `trades`, swaps one for a neighbour."""
    row, own, gap = first_row + lane() % 4 * 2, lane() // 4, i32(8)
    is_odd = (own % 2).equals(1)
    if trades is not None:
        own, gap = select(trades & is_odd, own + 7, own), select(trades, 1, gap)
    for m_tile, (upper, lower) in enumerate(zip(tile.values[::2], tile.values[1::2], strict=True)):
        column, pairs = first_column + own + 16 * m_tile, dict[int, tuple[Value, ...]]()
        for c, (first, second) in enumerate(zip(upper, lower, strict=True)):
            if trades is not None:
                first, second = trade_with_partner(first, second, 4, trades)
            pairs[c // 2 * 8 + c % 2] = first, second
        yield _Run(row, column, gap, [select(each < columns, rows - row, 0) for each in (column, column + gap)], pairs)


def _add_pair(pointer: Value, gap: Value, pair: Sequence[Value], exist: list[Value], aligned: Value | None) -> None:
    if aligned is not None:
        whole = aligned & exist[1]
        ptx("red.global.add.v2.f32 [$0], {$1, $2};", pointer, *pair, when=whole)
        exist = [each & (whole ^ True) for each in exist]
    for address, value, exists in zip((pointer, pointer + gap), pair, exist, strict=True):
        ptx(f"red.global.add.f{value.type.bitwidth} [$0], $1;", address, value, when=exists)
