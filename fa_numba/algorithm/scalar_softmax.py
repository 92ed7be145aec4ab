"""The softmax's arithmetic on single numbers, safe for a row that sees no key. A NaN stays a NaN."""

from __future__ import annotations

import math

from fa_numba.algorithm.params import Real
from fa_numba.dsl.numbers import inline, like


@inline
def weight(logit: Real, reference: Real) -> Real:
    """exp(logit - reference), for the row's maximum or its LSE. A hidden logit weighs nothing, even against -inf."""
    exponent, zero = logit - reference, like(0, logit)
    value = math.exp(zero if exponent > zero else exponent)  # rounding can leave a huge logit far above its LSE
    return zero if logit == like(-math.inf, logit) else value


@inline
def reciprocal(total: Real) -> Real:
    """Zero for an empty sum."""
    zero = like(0, total)
    return zero if total == zero else like(1, total) / total
