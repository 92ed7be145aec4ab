"""Ends the softmax of a warp's rows, in a forward kernel whose keys are not split."""

from __future__ import annotations

import math
from typing import Any

from fa_numba.algorithm.params import Array, Real, RowTangents
from fa_numba.algorithm.scalar_softmax import weight
from fa_numba.algorithm.score_mods import sink_of
from fa_numba.algorithm.score_tiles import ScoreContext, dropout_scaled
from fa_numba.algorithm.softmax import Softmax, finish_softmax
from fa_numba.dsl.numbers import by_type, float32, inline
from fa_numba.hardware.gmem import store_column_vector
from fa_numba.hardware.tiles import Tile, apply, dual


@inline
def normalised(context: ScoreContext, o: Tile, softmax: Softmax, scale: Real, tangents: Any) -> tuple[Tile, Tile]:
    """The output and the LSE. On dual numbers it also stores the LSE's tangent, and `tangents` are `RowTangents`."""
    sink = sink_of(context.mods.sinks, context.loop.head, scale)
    factor, lse = finish_softmax(softmax, scale, sink)
    return o * dropout_scaled(_with_tangent(context, softmax, factor, lse, sink, tangents), context.mods), lse


@by_type
def _with_tangent(context: Any, softmax: Any, factor: Any, lse: Any, sink: Any, tangents: Any) -> Any:
    def on_duals(context: Any, softmax: Any, factor: Any, lse: Any, sink: Any, tangents: RowTangents) -> Any:
        tsink = sink_of(tangents.sinks, context.loop.head, sink)
        tmax = softmax.offset.tangent * math.log(2)  # the weights' tangents, and so `rest`, count from this
        rest = softmax.row_sum.tangent.row_sum() * factor + apply(_sink_term, sink, tsink - tmax, lse)
        store_lse(tangents.lse, context, context.loop.head.number, tmax + rest)
        return dual(factor, factor * rest * -1)

    return on_duals if len(tangents) else lambda context, softmax, factor, lse, sink, tangents: factor


@inline
def _sink_term(sink: Real, tsink: Real, lse: Real) -> Real:
    return float32(0) if sink == -math.inf else weight(sink, lse) * tsink


@inline
def store_lse(target: Array, context: ScoreContext, head: int, lse: Tile) -> None:
    """`target` is empty if nobody wants it."""
    if target.size:
        seq = context.loop.rows.seq
        store_column_vector(target, (seq.batch, head, seq.start), lse, context.row, seq.length)
