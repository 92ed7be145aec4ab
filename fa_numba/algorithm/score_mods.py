"""The score pipeline: from the product q·k to the logit that enters the softmax, one element at a time.

Each piece takes a score and its own option, and returns the score untouched when that option is None.
"""

from __future__ import annotations

import math

from fa_numba.algorithm.params import Array, Bias, BlockSparsity, Real, ScoreMods
from fa_numba.algorithm.sequences import Head
from fa_numba.dsl.numbers import cast_like, inline, int32, quotient, uint32, widened


@inline
def logit(mods: ScoreMods, head: Head, product: Real, i: int, j: int) -> Real:
    """The whole pipeline for query `i` and key `j`, but for the band. Tiled kernels run its pieces a tile at a time."""
    return after_cap(mods, head, capped(product * mods.scale, mods.softcap), i, j)


@inline
def after_cap(mods: ScoreMods, head: Head, score: Real, i: int, j: int) -> Real:
    score = with_alibi(score, slope_of(mods.alibi_slopes, head, score), head.shift, i, j)
    score = with_bias(score, mods.bias, head, i, j)
    return in_live_block(masked(score, mods.mask, head, i, j), mods.blocks, head, i, j)


@inline
def capped(score: Real, softcap: Real | None) -> Real:
    if softcap is None:
        return score
    return softcap * math.tanh(score * (cast_like(1, softcap) / softcap))


@inline
def through_cap(gradient: Real, capped_score: Real, softcap: Real | None) -> Real:
    """Carry a gradient from after the cap to before it."""
    if softcap is None:
        return gradient
    tanh = capped_score * (cast_like(1, softcap) / softcap)
    return gradient * (cast_like(1, softcap) - tanh * tanh)


@inline
def slope_of(slopes: Array | None, head: Head, precision: Real) -> Real | None:
    if slopes is None:
        return None
    return cast_like(widened(slopes[uint32(head.sequence), uint32(head.number)]), precision)


@inline
def with_alibi(score: Real, slope: Real | None, shift: int, i: int, j: int) -> Real:
    if slope is None:
        return score
    return score - slope * abs(cast_like(int32(i + shift - j), score))


@inline
def with_bias(score: Real, bias: Bias | None, head: Head, i: int, j: int) -> Real:
    if bias is None:
        return score
    return biased(score, widened(element(bias.values, head, i, j)), bias.floor)


@inline
def biased(score: Real, value: Real, floor: Real) -> Real:
    return cast_like(-math.inf, score) if value <= floor else score + value


@inline
def masked(score: Real, mask: Array | None, head: Head, i: int, j: int) -> Real:
    if mask is None:
        return score
    return score if element(mask, head, i, j) else cast_like(-math.inf, score)


@inline
def in_live_block(score: Real, blocks: BlockSparsity | None, head: Head, i: int, j: int) -> Real:
    if blocks is None:
        return score
    return masked(score, blocks.live, head, quotient(i, blocks.queries), quotient(j, blocks.keys))


@inline
def sink_of(sinks: Array | None, head: Head, precision: Real) -> Real:
    """The logit that joins each row's denominator."""
    if sinks is None:
        return cast_like(-math.inf, precision)
    return cast_like(widened(sinks[uint32(head.number)]), precision)


@inline
def element(array: Array, head: Head, i: int, j: int) -> Real:
    """Tiles overhang the array. There the nearest element stands in, and the band masks the score afterwards."""
    row, column = min(uint32(i), uint32(array.shape[2] - 1)), min(uint32(j), uint32(array.shape[3] - 1))
    return array[uint32(head.sequence), uint32(head.number), row, column]
