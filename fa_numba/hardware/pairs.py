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
from dataclasses import replace
from typing import Any, NamedTuple

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import F32, I32, Value, cast, reinterpret, select
from fa_numba.hardware.elements import Element
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tiles import Fragment, Tile, absolute, broadcast, is_dual, where

Parts = tuple[Any, ...]

_FLOAT16_LEAST, _FLOAT16_MAX = 2.0**-24, 65504.0
_TOP = 14  # a split row's largest number has this exponent
_FULL_RANGE = 17  # powers of two under a row's scale, within which a number keeps its digits
_MANTISSA_BITS, _BIAS = 23, 127
_LEAST_SCALE = _BIAS - 112 << _MANTISSA_BITS  # so that 2**_TOP over a scale is finite


class Split(NamedTuple):
    """Rows of float32 numbers as pairs."""

    high: Fragment
    low: Fragment
    scales: Tile


@intrinsic
def parts(tile: SharedTile) -> tuple[SharedTile, SharedTile]:
    """The two parts of a tile of pairs."""
    element = tile.element.plain if tile.element.is_dual else replace(tile.element, name="float16")
    first = replace(tile, element=element, atom_bytes=2 * tile.atom_bytes, first_byte=tile.first_byte // 2, scales=None)
    return first, replace(first, address=tile.address + tile.atom_bytes)


def split(x: Tile, element: Element, narrow_side: int | None = None) -> Split:
    """Splits rows of float32 numbers.

    An infinity becomes the low part alone. In both parts, its products would cancel to NaN.
    A sum of few plain products rounds less than pairs do. So given a `narrow_side`, 0 for a left operand and 1 for a
    right one, the last three quarters of the columns are spare, and get the terms that a product otherwise leaves out.
    """
    sizes = broadcast(lambda size: select(size < math.inf, size, 0), absolute(x))
    scales = broadcast(_scale_of, sizes.row_max())
    x = x * broadcast(_factor_of, scales)
    whole = _in_parts(x, finite := broadcast(_saturated, x), scales, element)
    if narrow_side is None:
        return whole
    a0, a1, _ = _in_parts(finite, finite, scales, element)
    a2, quarter = (finite - a0.widened() - a1.widened()).rounded(a0.element), len(a0.words[0]) // 4
    # They are multiplied among the small terms: the left operand's low parts with the right one's high parts.
    name, own = ("high", (whole.high, a1, a0, a2)) if narrow_side else ("low", (whole.low, a1, a2, a0))
    words = tuple(word for each in own for word in each.words[0][:quarter])
    return whole._replace(**{name: Fragment(a0.element, (words,))})  # type: ignore[arg-type]


def count_short_of_digits(x: Tile, scales: Tile) -> Value:
    """How many of a lane's numbers have fewer digits as pairs than in float32."""
    sizes = broadcast(lambda size: select(size > 0, size * 2.0**_FULL_RANGE, math.inf), absolute(x))
    return where(sizes < scales, 1, 0).lane_total()


def split_weights(weights: Any, right: SharedTile) -> Split:
    """A left operand of float32 for a `right` one whose rows are split. It takes over their scales.

    An infinite weight turns its row into NaN. A positive one keeps a positive high part, for an infinity on the right.
    """
    assert weights.element.name == "float32"
    x = weights.widened() * right.scales_as_row()
    scales = broadcast(_scale_of, absolute(x).row_max())
    least = broadcast(lambda weight: select(weight > 0, cast(_FLOAT16_LEAST, F32), 0), weights.widened())
    x = x * broadcast(_factor_of, scales) + least
    return _in_parts(x, x, scales, right.element)


def _in_parts(x: Tile, finite: Tile, scales: Tile, element: Element) -> Split:
    high = finite.rounded(part := replace(element, name="float16"))
    return Split(high, (x - high.widened()).rounded(part), scales)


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


def _saturated(x: Value) -> Value:
    return select(x > _FLOAT16_MAX, _FLOAT16_MAX, select(x < -_FLOAT16_MAX, -_FLOAT16_MAX, x))
