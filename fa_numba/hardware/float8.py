"""Widens FP8 numbers in registers, on their way from shared memory to mma.sync.

ldmatrix moves pairs of bytes, so a lane gets four neighbouring features where mma.sync expects two pairs that lie eight
apart. Along a matmul's depth that does no harm, if both operands are read so. Along its columns, it permutes them.
"""

from __future__ import annotations

from collections.abc import Iterable

from fa_numba.dsl.values import I32, Value, i32, ptx, select
from fa_numba.hardware.elements import Element
from fa_numba.hardware.tiles import Tile
from fa_numba.hardware.warps import from_lane, lane

_CONVERTS = (8, 9)  # the first compute capability with FP8 instructions
_TWO_TO_THE_EIGHTH, _OVERFLOWS_NAN = 0x5C005C00, 0x78467846  # pairs of float16; the second is of 35,008


def widened_pair(word: Value, first: int, second: int, element: Element) -> Value:
    """Two of a word's bytes, as a pair of 16-bit `element`s. This is exact, and a NaN stays one."""
    if element.capability >= _CONVERTS:
        if second != first + 1:
            word, first = _pure("prmt.b32 $0, $1, 0, 0x3120;", word), 2 * first
        halves = "{ .reg .b16 half0, half2; mov.b32 {half0, half2}, $1; cvt.rn.f16x2.e4m3x2 $0, half%d; }"
        pair = _pure(halves % first, word)
    else:
        # With its bits moved into a float16, a number is 2**-8 of itself. NaN becomes 1.875, and the largest 1.75.
        sign_extended = _pure(f"prmt.b32 $0, $1, 0, {0x11 * (first | second << 8) | 0x8080:#x};", word)
        small = sign_extended << 7 & 0xBF80BF80 - 2**32
        overflowed, exact = (
            _pure("mul.f16x2 $0, $1, $2;", small, i32(by)) for by in (_OVERFLOWS_NAN, _TWO_TO_THE_EIGHTH)
        )
        pair = _pure("fma.rn.f16x2 $0, $1, $2, $3;", overflowed, i32(0), exact)
    return pair if element.name == "float16" else element.rounded(Element("float16").widened([pair]))[0]


def widened_words(words: Iterable[Value], element: Element) -> list[Value]:
    """All the bytes of some words, in their order."""
    return [widened_pair(word, low, low + 1, element) for word in words for low in (0, 2)]


def in_column_order(tile: Tile) -> Tile:
    """Undoes the permutation of a product's columns. Of each 16, a lane has the (0, 2, 1, 3)th of its four."""
    is_odd, first_source = lane() % 2 > 0, lane() & -4 | lane() % 4 // 2

    def fetched(low: Value, high: Value, half: int) -> Value:
        low, high = (from_lane(value, first_source + 2 * half) for value in (low, high))
        return select(is_odd, high, low)

    def in_order(row: tuple[Value, ...]) -> tuple[Value, ...]:
        fours = (row[start : start + 4] for start in range(0, len(row), 4))
        return tuple(fetched(four[at], four[at + 1], half) for four in fours for half in range(2) for at in (0, 2))

    return Tile(tuple(map(in_order, tile.values)))


def _pure(text: str, *words: Value) -> Value:
    return ptx(text, *words, outputs=[I32], pure=True)[0]
