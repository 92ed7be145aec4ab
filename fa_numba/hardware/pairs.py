"""Operands in pairs of 16-bit parts, whose product is `a0 b0 + (a0 b1 + a1 b0)`.

| A pair is | Its parts | Its product |
|---|---|---|
| A float32 number | A high and a low float16 part | The sum of all three terms |
| A dual number | A value and its tangent | The first term, and the bracket as its tangent |

In memory, the two parts take turns by swizzle atoms. float16 has little range, so each row of float32 numbers is first
divided by its scale: the power of two at or under its largest number. The row then has float32's digits down to 2**-17
of that number, and any smaller one is off by at most 2**-39 of it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from fa_numba.dsl.structs import Struct, intrinsic
from fa_numba.dsl.values import F32, I32, Value, reinterpret, select
from fa_numba.hardware.elements import Element
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tiles import Fragment, Tile, absolute, broadcast, is_dual, where

Parts = tuple[Any, ...]

_FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127
_TOP = 14  # a split row's largest number has this exponent
_LOSSES = {20: 1, 27: 3, 38: 6}  # for a number that is so many powers of two under its row's scale
_MANTISSA_BITS, _BIAS = 23, 127
_LEAST_SCALE = _BIAS - 112 << _MANTISSA_BITS  # so that 2**_TOP over a scale is finite


@dataclass(frozen=True)
class Split(Struct):
    """Rows of float32 numbers as pairs."""

    high: Fragment
    low: Fragment
    scales: Tile

    def __iter__(self) -> Iterator[Any]:
        return iter((self.high, self.low, self.scales))


@intrinsic
def parts(tile: SharedTile) -> tuple[SharedTile, SharedTile]:
    """The two parts of a tile of pairs."""
    element = tile.element.plain if tile.element.is_dual else replace(tile.element, name="float16")
    first = replace(tile, element=element, atom_bytes=2 * tile.atom_bytes, first_byte=tile.first_byte // 2, scales=None)
    return first, replace(first, address=tile.address + tile.atom_bytes)


def split(x: Tile, element: Element) -> Split:
    """Splits rows of float32 numbers. An infinity spoils its row."""
    scales = broadcast(_scale_of, absolute(x).row_max())
    x = x * broadcast(_factor_of, scales)
    high = x.rounded(part := replace(element, name="float16"))
    return Split(high, (x - high.widened()).rounded(part), scales)


@intrinsic
def split_weights(weights: Fragment, right: SharedTile) -> Split:
    """A left operand of float32 for a `right` one whose rows are split. It takes over their scales."""
    assert weights.element.name == "float32"
    return split(weights.widened() * right.scales_as_row(), right.element)


def with_further_terms(pairs: Split, x: Tile, *, is_left: bool) -> Split:
    """Fills the last three quarters of the columns, which must be spare, with the terms that a product leaves out.

    A sum of very few plain products would otherwise round less than pairs do. These terms join the small ones: the
    left operand's low parts meet the right one's high parts.
    """
    a0, a1, scales = pairs
    a2 = (x * broadcast(_factor_of, scales) - a0.widened() - a1.widened()).rounded(a0.element)
    quarters, length = (a1, a1, a2, a0) if is_left else (a0, a1, a0, a2), len(a0.words[0]) // 4
    filled = Fragment(a0.element, (tuple(word for each in quarters for word in each.words[0][:length]),))
    return Split(a0, filled, scales) if is_left else Split(filled, a1, scales)


def lost_digits(x: Tile, scales: Tile) -> Value:
    """A measure of what a lane's numbers lose as pairs: the sum of their `_LOSSES`. An infinity counts most."""
    sizes = broadcast(lambda size: select(size > 0, size, math.inf), absolute(x))
    losses = where(absolute(x) > _FLOAT32_MAX, max(_LOSSES.values()), 0)
    for exponent, loss in _LOSSES.items():
        losses = where(sizes * 2.0**exponent < scales, loss, losses)
    return losses.lane_total()


def restored(sums: Tile, row_scales: Tile, right: SharedTile | None, plus: Tile | None) -> Tile:
    """Scales a product of split operands back, and adds `plus`. `right` is given if its rows are the product's columns.

    Tensor cores truncate their sums, so `plus` is left to this ordinary addition.
    """
    sums = sums * (row_scales * 2.0 ** (-2 * _TOP))
    sums = sums * right.scales_as_row() if right else sums  # the product of the two scales could underflow
    return sums + plus if plus else sums


def value_and_tangent(operand: Any) -> Parts:
    """The parts of an operand of a matmul on dual numbers. A plain one has no tangent."""
    if isinstance(operand, SharedTile) and operand.element.is_dual:
        return parts(operand)
    return (*operand,) if is_dual(operand) else (operand,)


def cross_terms(lefts: Parts, rights: Parts) -> list[tuple[Any, SharedTile]]:
    """The operands of `a1 b0 + a0 b1`."""
    return [(second, rights[0]) for second in lefts[1:]] + [(lefts[0], second) for second in rights[1:]]


def _scale_of(largest: Value) -> Value:
    exponent = reinterpret(largest, I32) & 0xFF << _MANTISSA_BITS
    return reinterpret(select(exponent > _LEAST_SCALE, exponent, _LEAST_SCALE), F32)


def _factor_of(scale: Value) -> Value:
    """2**_TOP over a scale."""
    return reinterpret((2 * _BIAS + _TOP << _MANTISSA_BITS) - 2**32 - reinterpret(scale, I32), F32)
