"""The softmax's arithmetic on single numbers, safe for a row that sees no key. A NaN stays a NaN."""

from __future__ import annotations

import math

from fa_numba.algorithm.params import Real
from fa_numba.dsl.numbers import cast_like, float32, inline

_P_ERROR = float32(2**-21)  # the most that a row's sum of P is off by, for each unit of its LSE and 8 more


@inline
def weight(logit: Real, row_max: Real) -> Real:
    """exp(logit - row_max), where row_max may be the LSE. A hidden logit gives zero, even if row_max is -inf too."""
    exponent, zero = logit - row_max, cast_like(0, logit)
    value = math.exp(zero if exponent > zero else exponent)  # rounding can leave a huge logit far above its LSE
    return zero if logit == cast_like(-math.inf, logit) else value


@inline
def reciprocal(total: Real) -> Real:
    """1 / total, or zero for an empty sum."""
    zero = cast_like(0, total)
    return zero if total == zero else cast_like(1, total) / total


@inline
def exact_sums(lse: Real, delta: Real, dlse: Real, sink: Real) -> tuple[Real, Real]:
    """The sums of a row of dS and of P, over all its keys."""
    p_sink = weight(sink, lse)
    return (dlse + p_sink * delta, float32(1) - p_sink) if lse != -math.inf else (float32(0), float32(0))


@inline
def tolerance_of(lse: Real) -> Real:
    """How far from its exact value rounding can take a row's sum of P."""
    return (abs(lse) + float32(8)) * _P_ERROR if math.isfinite(lse) else float32(0)


@inline
def missing_ds(ds: Real, p: Real, lse: Real, delta: Real, dlse: Real, sink: Real) -> Real:
    """What a row's sum of dS lacks, for each unit of its sum of P. It is zero unless those are over all its keys."""
    exact_ds, exact_p = exact_sums(lse, delta, dlse, sink)
    return (exact_ds - ds) / p if abs(p - exact_p) < tolerance_of(lse) < p else float32(0)
