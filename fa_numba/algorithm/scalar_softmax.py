"""The softmax's arithmetic on single numbers, safe for a row that sees no key. A NaN stays a NaN."""

from __future__ import annotations

import math

from fa_numba.algorithm.params import Real
from fa_numba.dsl.numbers import cast_like, inline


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
