"""Sums a long float32 mainloop in two levels.

One running sum over a million keys would miss the accuracy rule. So at intervals, the output and the row sums are set
aside in a thread's local memory, and start again from zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import count
from typing import Any

from fa_numba.algorithm.params import Array, Real
from fa_numba.algorithm.softmax import Softmax
from fa_numba.dsl.numbers import LOG2_E, float32, inline
from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import F32, address_of, ptx
from fa_numba.hardware.elements import Element
from fa_numba.hardware.tiles import Tile, broadcast, exp2, where, zeros

_STEPS = 256  # in an interval; a power of two


def room_for(rows: int, columns: int) -> int:
    """The float32 numbers that a thread sets aside, for its warp's output of this shape."""
    return rows // 8 * (columns // 4 + 2)


def long_sums(element: Element) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The function to call after each step, and the one for the end. They do nothing unless the element is float32."""
    return (_after_step, _with_earlier_sums) if element.name == "float32" else (_unchanged, _unchanged)


@inline
def _unchanged(room: Array, number: int, o: Tile, softmax: Softmax, scale: Real) -> tuple[Tile, Softmax]:
    return o, softmax


@inline
def _after_step(room: Array, number: int, o: Tile, softmax: Softmax, scale: Real) -> tuple[Tile, Softmax]:
    if (number + 1) & (_STEPS - 1) == 0:
        o, softmax = _with_earlier_sums(room, number, o, softmax, scale)
        o, row_sum = _set_aside(room, o, softmax.row_sum, softmax.row_max)
        softmax = Softmax(softmax.row_max, softmax.limit, softmax.offset, row_sum)
    return o, softmax


@inline
def _with_earlier_sums(room: Array, steps: int, o: Tile, softmax: Softmax, scale: Real) -> tuple[Tile, Softmax]:
    """Adds what has been set aside in so many `steps`."""
    if steps >= _STEPS:
        earlier, row_sum, row_max = _taken_back(room, o)
        alpha = exp2((row_max - where(softmax.row_max > -math.inf, softmax.row_max, 0)) * (scale * float32(LOG2_E)))
        o = o + earlier * alpha
        softmax = Softmax(softmax.row_max, softmax.limit, softmax.offset, softmax.row_sum + row_sum * alpha)
    return o, softmax


@intrinsic
def _set_aside(room: Array, o: Tile, row_sum: Tile, row_max: Tile) -> tuple[Tile, Tile]:
    """Returns zeros in place of the two sums."""
    address, offsets = address_of(room), count(0, 4)
    for tile in o, row_sum, row_max:
        broadcast(lambda value: ptx(f"st.f32 [$0 + {next(offsets)}], $1;", address, value), tile)
    return zeros(o.rows, o.columns), o.per_row(0)


@intrinsic
def _taken_back(room: Array, o: Tile) -> tuple[Tile, ...]:
    address, offsets = address_of(room), count(0, 4)
    return tuple(
        broadcast(lambda _: ptx(f"ld.f32 $0, [$1 + {next(offsets)}];", address, outputs=[F32])[0], like)
        for like in (o, o.per_row(0), o.per_row(0))
    )
