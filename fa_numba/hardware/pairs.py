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
from itertools import chain, product
from typing import Any, NamedTuple

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import F32, I32, Value, cast, i32, operand_list, ptx, reinterpret, select
from fa_numba.hardware.constants import CHUNK_BYTES, ROW_THREADS, SWIZZLE_BYTES
from fa_numba.hardware.elements import Element
from fa_numba.hardware.smem import SharedTile, swizzled
from fa_numba.hardware.tiles import Fragment, Tile, absolute, broadcast, is_dual
from fa_numba.hardware.warps import lane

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


def split(x: Tile, element: Element, lanes: int = 4) -> Split:
    """Splits float32 numbers, whose rows are each spread over so many `lanes`.

    An infinity becomes the low part alone. In both parts, its products would cancel to NaN.
    """
    sizes = broadcast(lambda size: select(size < math.inf, size, 0), absolute(x))
    scales = broadcast(_scale_of, sizes.row_max(lanes))
    x = x * broadcast(_factor_of, scales)
    return _in_parts(x, broadcast(_saturated, x), scales, element)


def count_short_of_digits(x: Tile, scales: Tile) -> Value:
    """How many of a lane's numbers have fewer digits as pairs than in float32."""
    is_short = lambda size, scale: select((size > 0) & (size * 2.0**_FULL_RANGE < scale), cast(1, F32), 0)  # noqa: E731
    return broadcast(is_short, absolute(x), scales).lane_total()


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


def split_in_place(tile: SharedTile, row: Value, takes_part: Value | None) -> None:
    """Turns a row of float32 into pairs. Eight neighbouring lanes call this, and each reads a chunk of each atom."""
    own, atoms = lane() % ROW_THREADS, range(0, tile.row_bytes, SWIZZLE_BYTES)
    load, source = f"ld.shared.v4.b32 {operand_list(0, 4)}, [$4];", swizzled(row, own * CHUNK_BYTES)
    chunks = (ptx(load, tile.at(source, atom), updated=[i32(0)] * 4, when=takes_part) for atom in atoms)
    numbers = Tile((tuple(tile.element.widened([*chain(*chunks)])),))
    *halves, scales = split(numbers, tile.element, ROW_THREADS)
    ptx("bar.warp.sync -1;")  # a lane overwrites what its neighbours have read
    store, target = f"st.shared.v2.b32 [$0], {operand_list(1, 2)};", swizzled(row, own * (CHUNK_BYTES // 2))
    for (part, half), (number, atom) in product(zip(parts(tile), halves, strict=True), enumerate(atoms)):
        ptx(store, part.at(target, atom // 2), *half.words[0][2 * number : 2 * number + 2], when=takes_part)
    ptx("st.shared.f32 [$0], $1;", tile.scales + 4 * row, scales.values[0][0], when=takes_part)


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
