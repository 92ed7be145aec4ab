"""Online softmax on register tiles.

Each row's weights are exp(s - m), where the reference m need not be the exact maximum: it moves only when a score
exceeds it by a factor of 2**8 in weight. So most tiles need no shuffles and no rescaling of the output.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fa_numba.algorithm.params import Real
from fa_numba.dsl.numbers import LOG2_E, float32, inline, like
from fa_numba.hardware.tiles import Tile, absolute, apply, exp2, maximum, where

_HEADROOM = 8.0  # in powers of two; weights stay far inside float16's range
_MODEST = 1024.0  # up to this exponent, s * c - m * c rounds no worse than the scaled score itself


class Softmax(NamedTuple):
    """Column vectors. The logit is `unit` times a score."""

    reference: Tile
    limit: Tile  # a score above this moves the reference
    offset: Tile  # the reference, as an exponent of two
    total: Tile  # of the weights that this lane has seen


@inline
def start_softmax(tile: Tile) -> Softmax:
    return Softmax(tile.per_row(-math.inf), tile.per_row(-math.inf), tile.per_row(0), tile.per_row(0))


@inline
def weigh(state: Softmax, s: Tile, unit: Real) -> tuple[Softmax, Tile, Tile, bool]:
    """The new state, the tile's weights, a factor for all that was summed before, and whether it must be applied."""
    state, s, shift, alpha, moved = follow_peak(state, s, unit)
    state, p = exponentiate(state, s, shift, unit)
    return state, p, alpha, moved


@inline
def follow_peak(state: Softmax, s: Tile, unit: Real) -> tuple[Softmax, Tile, Tile, Tile, bool]:
    """The first half of `weigh`. In place of the weights it gives the scores and the shift for `exponentiate`."""
    reference, limit, offset, total = state
    c = unit * like(LOG2_E, unit)
    peak, shift, alpha = s.lane_max(), offset, s.per_row(1)
    moved = (peak > limit).any()
    if moved:
        reference = maximum(reference, peak.row_max())
        m = where(reference > -math.inf, reference, 0)  # a row that has seen no key yet
        alpha = exp2((state.reference - m) * c)
        # Subtract first: with huge scores, a fused s * c - m * c is far from zero at the maximum. Such rows
        # always come this way.
        s, shift, total = s - m, s.per_row(0), total * alpha
        modest = absolute(m * c) < _MODEST
        limit, offset = where(modest, reference + float32(_HEADROOM) / c, -math.inf), where(modest, m * c, 0)
    return Softmax(reference, limit, offset, total), s, shift, alpha, moved


@inline
def exponentiate(state: Softmax, s: Tile, shift: Tile, unit: Real) -> tuple[Softmax, Tile]:
    p = exp2(s * (unit * like(LOG2_E, unit)) - shift)
    return Softmax(state.reference, state.limit, state.offset, state.total + p.lane_sum()), p


@inline
def finish_softmax(state: Softmax, unit: Real, sink: Real) -> tuple[Tile, Tile]:
    """The factor that turns each row's weights into probabilities, and its LSE."""
    return apply(finish_row, state.reference * unit, state.total.row_sum(), sink)


@inline
def finish_row(reference: Real, total: Real, sink: Real) -> tuple[Real, Real]:
    share, top = float32(1), reference
    if sink != -math.inf:
        top = max(reference, sink)
        share = math.exp(reference - top)
        total = total * share + math.exp(sink - top)
    return float32(0) if total == 0 else share / total, top + math.log(total)
