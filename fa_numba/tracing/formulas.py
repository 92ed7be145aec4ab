"""NumPy's and PyTorch's functions in terms of the primitives, on operands that have one kind.

Where a formula has two branches, each is smooth on its own side, so that the slope is right where they meet.
"""

from __future__ import annotations

import math
from functools import partial

from fa_numba.tracing.graph import BITS, FLOATS
from fa_numba.tracing.terms import Term, constant, primitive, select

_MOST_MULTIPLIED = 8  # the greatest constant exponent of a float that becomes multiplications

exp, log1p, sqrt, tanh = (partial(primitive, op) for op in ("exp", "log1p", "sqrt", "tanh"))


def floor(x: Term) -> Term:
    return primitive("floor", x) if x.kind in FLOATS else x


def ceil(x: Term) -> Term:
    return -floor(-x) if x.kind in FLOATS else x


def trunc(x: Term) -> Term:
    return select(x < 0, ceil(x), floor(x)) if x.kind in FLOATS else x


def rint(x: Term) -> Term:
    return primitive("rint", x) if x.kind in FLOATS else x


def sign(x: Term, *, keeps_nan: bool) -> Term:
    return select(x > 0, constant(1, x.kind), select(x < 0, constant(-1, x.kind), floor(x) + 0 if keeps_nan else 0))


def extreme(op: str, a: Term, b: Term) -> Term:
    """A "minimum" or a "maximum" whose operands share the slope at a tie."""
    return primitive(op, a, b, detail="shared" if a.kind in FLOATS else None)


def _is_power_of_two(term: Term) -> bool:
    return term.op == "constant" and term.value > 0 and term.value.bit_count() == 1


def _is_short(rest: Term, b: Term) -> Term:
    """Whether a remainder is not zero, and differs in sign from its divisor."""
    return ~rest.equals(0) & ((rest < 0) ^ (b < 0))


def floor_divide(a: Term, b: Term) -> Term:
    if a.kind not in FLOATS:
        return a >> b.value.bit_length() - 1 if _is_power_of_two(b) else a // b
    rest = fmod(a, b)
    near = (a - rest) / b - _is_short(rest, b).to(a.kind)  # an integer, but for rounding
    quotient = select(near.equals(0), floor(a / b), floor(near) + (near - floor(near) > 0.5).to(a.kind))  # keeps -0
    return select(b.equals(0), a / b, quotient)


def remainder(a: Term, b: Term) -> Term:
    if a.kind not in FLOATS:
        return a & b.value - 1 if _is_power_of_two(b) else a % b
    rest = fmod(a, b)
    return select(_is_short(rest, b), rest + b, select(b < 0, -(0 - rest), rest + 0))  # a zero has b's sign


def fmod(a: Term, b: Term) -> Term:
    if a.kind in FLOATS:
        return primitive("fmod", a, b)
    rest = remainder(a, b)
    return select(_is_short(rest, a), rest - b, rest)


def trunc_divide(a: Term, b: Term) -> Term:
    return trunc(a / b) if a.kind in FLOATS else floor_divide(a - fmod(a, b), b)


def left_shift(a: Term, count: Term) -> Term:
    return select((count >= 0) & (count < BITS[a.kind]), a << (count & BITS[a.kind] - 1), 0)


def right_shift(a: Term, count: Term) -> Term:
    return a >> select((count >= 0) & (count < BITS[a.kind]), count, BITS[a.kind] - 1)


def power(base: Term, exponent: Term) -> Term:
    if base.kind not in FLOATS:
        return left_shift(constant(1, base.kind), exponent) if base.value == 2 else _integer_power(base, exponent)
    if (count := exponent.value) in range(-_MOST_MULTIPLIED, _MOST_MULTIPLIED + 1):
        product = constant(1, base.kind)
        for bit in f"{abs(int(count)):b}":
            product = product * product * base if bit == "1" else product * product
        return 1 / product if count < 0 else product
    if count == 0.5:
        return sqrt(base)
    return primitive("exp2", exponent) if base.value == 2 else primitive("power", base, exponent)


def _integer_power(base: Term, exponent: Term) -> Term:
    """A negative exponent, for which NumPy raises, gives what PyTorch does: the power, truncated."""
    product, square = constant(1, base.kind), base
    for bit in range(BITS[base.kind] - 1):
        product, square = select((exponent >> bit & 1).equals(1), product * square, product), square * square
    return select((exponent >= 0) | abs(base).equals(1), product, 0)


def _exp_of_negative_size(x: Term) -> Term:
    return exp(select(x < 0, x, -x))


def sigmoid(x: Term) -> Term:
    small = _exp_of_negative_size(x)
    return select(x < 0, small, 1) / (small + 1)


def logsigmoid(x: Term) -> Term:
    return select(x < 0, x, 0) - log1p(_exp_of_negative_size(x))


def softplus(x: Term, beta: Term, threshold: Term) -> Term:
    return select(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def gelu(x: Term) -> Term:
    return x * 0.5 * (primitive("erf", x * math.sqrt(0.5)) + 1)


def tanh_gelu(x: Term) -> Term:
    return x * 0.5 * (tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
