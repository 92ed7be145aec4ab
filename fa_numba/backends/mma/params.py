"""The one argument of a kernel."""

from __future__ import annotations

from typing import NamedTuple

from fa_numba.algorithm.params import Array, Geometry, Order, Real, Scoring, Statistics


class ForwardCall(NamedTuple):
    geometry: Geometry
    scoring: Scoring
    unit: Real  # a logit over a score: the scale, unless the score pipeline applies it
    order: Order
    lists: Array | None
    q: Array
    k: Array
    v: Array
    out: Array
    lse: Array  # has no tokens if nobody wants it


class Side(NamedTuple):
    """The backward pass multiplies a resident tile by a stream of tiles, on each of two sides."""

    resident: Array
    streamed: Array
    result: Array  # has the rows of the resident tile; unused if the sweep has no such gradient


class BackwardCall(NamedTuple):
    geometry: Geometry
    scoring: Scoring
    unit: Real
    order: Order
    lists: Array | None
    scale: Real
    first: Side
    second: Side
    statistics: Statistics
    dq_sums: Array | None
    dbias: Array | None
