"""Online softmax on register tiles.

Each row's weights are exp(s - row_max). As in FlashAttention-4, row_max is updated only when a weight would pass 2**4,
so it need not be the exact maximum. Most tiles then need no shuffles and no rescaling of the output.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fa_numba.algorithm.params import Real
from fa_numba.dsl.numbers import LOG2_E, cast_like, float32, inline
from fa_numba.dsl.structs import intrinsic
from fa_numba.hardware.elements import Element
from fa_numba.hardware.tiles import Dual, Tile, absolute, apply, exp2, is_dual, maximum, value_of, where, zero_sums

# In powers of two. With more, a dominant weight is often not 1, and rounding it adds a tenth to dK's error in real
# models. With less, the rescaling takes over 0.5% of the time.
_HEADROOM = 4.0
_MODEST = 1024.0  # up to this exponent, s * c - m * c rounds no worse than the scaled score itself


class Softmax(NamedTuple):
    """The running state, as column vectors. A logit is `softmax_scale` times a score."""

    row_max: Tile
    limit: Tile  # a score above this updates row_max
    offset: Tile  # row_max, as an exponent of two
    row_sum: Tile  # of the weights that this lane has seen


def headroom_for(element: Element) -> float:
    """A weight's tangent is the weight times its logit's, and in float16 must not overflow before that does."""
    return 0.0 if element.name == "dual float16" else _HEADROOM


@inline
def start_softmax(tile: Tile) -> Softmax:
    return Softmax(tile.per_row(-math.inf), tile.per_row(-math.inf), zero_sums(tile), zero_sums(tile))


@inline
def online_softmax(
    state: Softmax, s: Tile, softmax_scale: Real, headroom: float = _HEADROOM
) -> tuple[Softmax, Tile, Tile, bool]:
    """Takes in a tile. Returns the new state, the weights, a factor for earlier sums, and whether that is needed."""
    state, s, shift, alpha, needs_rescale = update_max(state, s, softmax_scale, headroom)
    state, p = exponentiate(state, s, shift, softmax_scale)
    return state, p, alpha, needs_rescale


@inline
def update_max(
    state: Softmax, s: Tile, softmax_scale: Real, headroom: float = _HEADROOM
) -> tuple[Softmax, Tile, Tile, Tile, bool]:
    """The first half of `online_softmax`. It gives `exponentiate` its scores and its shift, and no weights."""
    row_max, limit, offset, row_sum = state
    c = softmax_scale * cast_like(LOG2_E, softmax_scale)
    lane_max, shift, alpha = s.lane_max(), offset, _ones_like(offset)
    needs_rescale = (lane_max > limit).any()
    if needs_rescale:
        row_max = maximum(row_max, lane_max.row_max())
        m = where(row_max > -math.inf, row_max, 0)  # a row that has seen no key yet
        factor = exp2((state.row_max - m) * c)
        # Subtract first: with huge scores, a fused s * c - m * c is far from zero at the maximum. Such rows get a
        # limit of -inf, so they always take this branch.
        s = s - m
        shift, alpha = _with_tangents(s, c, offset, factor)
        row_sum, modest = row_sum * alpha, absolute(m * c) < _MODEST
        limit = where(modest, row_max + float32(headroom) / c, -math.inf)
        offset = _with_value(shift, where(modest, m * c, 0))
    return Softmax(row_max, limit, offset, row_sum), s, shift, alpha, needs_rescale


@intrinsic
def _ones_like(offset: Any) -> Any:
    return _with_value(zero_sums(offset), offset.per_row(1))


@intrinsic
def _with_value(number: Any, value: Tile) -> Any:
    return Dual(value, number.tangent) if is_dual(number) else value


@intrinsic
def _with_tangents(s: Any, c: Real, offset: Any, alpha: Tile) -> tuple[Any, Any]:
    """The shift and alpha, for scores that are now zero at a new maximum.

    On dual numbers, the shift takes that score's tangent. What all of a row's tangents share, as where the keys have an
    offset, then cancels before the weights' tangents are rounded.
    """
    if not is_dual(s):
        return s.per_row(0), alpha
    found = where(s.value < 0, -math.inf, s.tangent * c).row_max()
    tangent = where(found > -math.inf, found, offset.tangent)
    return Dual(s.per_row(0), tangent), Dual(alpha, alpha * (offset.tangent - tangent) * math.log(2))


@inline
def exponentiate(state: Softmax, s: Tile, shift: Tile, softmax_scale: Real) -> tuple[Softmax, Tile]:
    """The second half of `online_softmax`: the new state and the weights."""
    p = exp2(s * (softmax_scale * cast_like(LOG2_E, softmax_scale)) - shift)
    return Softmax(state.row_max, state.limit, state.offset, state.row_sum + p.lane_sum()), p


@inline
def finish_softmax(state: Softmax, softmax_scale: Real, sink: Real) -> tuple[Tile, Tile]:
    """The factor that turns each row's weights into probabilities, and its LSE."""
    return apply(finish_row, state.row_max * softmax_scale, value_of(state.row_sum).row_sum(), sink)


@inline
def finish_row(row_max: Real, row_sum: Real, sink: Real) -> tuple[Real, Real]:
    """`finish_softmax` for one row."""
    share, top = float32(1), row_max
    if sink != -math.inf:
        top = max(row_max, sink)
        share = math.exp(row_max - top)
        row_sum = row_sum * share + math.exp(sink - top)
    return float32(0) if row_sum == 0 else share / row_sum, top + math.log(row_sum)
