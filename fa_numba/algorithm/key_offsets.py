"""Keeps an offset that the keys share out of a 16-bit dQ.

dQ = dS K, and each row of dS has a known sum: zero, unless there are sinks or `dlse`. Rounding the output and dS leaves
an error in that sum, and the keys' mean multiplies it. So in a head whose keys have a large mean, the kernel that makes
dQ also sums each row of its rounded dS. `helpers.key_mean` then subtracts the error times the mean.

The sum is known only if the call has all of a row's keys, which a step of ring attention has not. So P is summed too.

Many blocks add to one sum. Their terms are first rounded to a common step, so that float64 adds them exactly and their
order changes no bit.
"""

from __future__ import annotations

from typing import Any

from numba import cuda

from fa_numba.algorithm.params import Array, KeyOffsets, Real
from fa_numba.algorithm.scalar_softmax import exact_sums
from fa_numba.algorithm.sequences import Head, SeqInfo
from fa_numba.dsl.numbers import float64, inline
from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import I64, Value, address_of, i32, ptx
from fa_numba.hardware.constants import EVERY_LANE, WARP
from fa_numba.hardware.mma import row_sums
from fa_numba.hardware.tiles import Fragment, Tile, apply, tangent_or_value, value_of
from fa_numba.hardware.warps import sum_over_lanes

DS, P = 0, 1  # the last axis of `KeyOffsets.sums`
_RANGE = 2.0**26  # a sum is exact up to this many times its scale, and its step is about the scale over this


@inline
def start_sums(
    offsets: KeyOffsets | None, token: Any, lse: Real, delta: Real, dlse: Real, sink: Real, first: Any = (0, 0)
) -> None:
    """Starts a row's sums at their `first` terms less their exact values, so that only their errors remain."""
    if offsets is not None:
        ds, p = exact_sums(lse, delta, dlse, sink)
        offsets.sums[token][DS], offsets.sums[token][P] = _in_steps(first[DS] - ds, delta), _in_steps(first[P] - p, 1)


@intrinsic
def flags_of(offsets: KeyOffsets, head: Head) -> Value:
    return ptx("ld.global.b64 $0, [$1];", address_of(offsets.flags, head.sequence, head.number), outputs=[I64])[0]


@inline
def is_flagged(offsets: KeyOffsets | None, head: Head) -> bool:
    """Whether a head's rows must be summed. The vote tells ptxas that the whole warp takes a branch on it."""
    if offsets is None:
        return False
    return cuda.any_sync(EVERY_LANE, flags_of(offsets, head) != 0) != 0


@inline
def sum_by_queries(offsets: KeyOffsets | None, head: Head, i: Tile, p: Tile, ds: Fragment, delta: Tile) -> None:
    """Adds a warp's tiles, whose rows are the queries `i`. On dual numbers, it is the tangent of dS that is summed."""
    if offsets is not None:
        apply(add_row, offsets, head, i, row_sums(tangent_or_value(ds)), value_of(p).row_sum(), tangent_or_value(delta))


@inline
def sum_weights_by_keys(offsets: KeyOffsets | None, head: Head, first_query: int, weights: Real) -> None:
    """Adds the lanes' totals of P' to a tile's first query. Only the total of a query block counts."""
    if offsets is not None:
        total = sum_over_lanes(weights, WARP)
        if cuda.laneid == 0:
            _add(offsets.sums, _not_hoisted(head), first_query, P, _in_steps(total, 1))


@inline
def sum_ds_rows(offsets: KeyOffsets | None, head: Head, first_query: int, totals: Tile, delta: Any) -> None:
    """A warp adds the `totals` of some queries' dS, in a kernel by keys. `delta` is theirs, or 0 for any order."""
    if offsets is not None:
        apply(_add_ds, offsets, _not_hoisted(head), totals.numbered_rows(first_query), totals, delta)


@inline
def add_row(offsets: KeyOffsets | None, head: Head, i: int, ds: Real, p: Real, delta: Real) -> None:
    """Adds to the sums of query `i`. Of the four lanes that hold a row, the first does."""
    if offsets is not None and i < head.queries.length and cuda.laneid & 3 == 0:
        _add(offsets.sums, head, i, DS, _in_steps(ds, delta))
        _add(offsets.sums, head, i, P, _in_steps(p, 1))


@inline
def _add_ds(offsets: KeyOffsets, head: Head, i: int, ds: Real, delta: Real) -> None:
    if i < head.queries.length and cuda.laneid & 3 == 0:
        _add(offsets.sums, head, i, DS, _in_steps(ds, delta))


@inline
def _in_steps(term: Real, scale: Real) -> Real:
    rounder = abs(float64(scale)) * _RANGE
    return (float64(term) + rounder) - rounder


@intrinsic
def _not_hoisted(head: Any) -> Head:
    """The same head. Addresses that follow from it are computed in the rare branch, and take no registers outside."""
    sequence, number, kv_number, (batch, start, length), *rest = head
    copies: Any = ptx("", updated=[number, batch])
    number, batch = copies
    return Head(sequence, number, kv_number, SeqInfo(batch, start, length), *rest)


@intrinsic
def _add(sums: Array, head: Head, i: Any, which: int, term: Value) -> None:
    seq = head.queries
    ptx("red.global.add.f64 [$0], $1;", address_of(sums, seq.batch, head.number, seq.start + i32(i), which), term)
