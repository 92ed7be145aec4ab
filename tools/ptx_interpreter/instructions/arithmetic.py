"""Instructions that compute one register from others. A new one is a line in a table."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tools.ptx_interpreter.instructions.elementwise import Elementwise
from tools.ptx_interpreter.instructions.floats import flush, fused, multiply_add, rounded, saturate
from tools.ptx_interpreter.operands import TYPE, TYPES, Operands, unsigned
from tools.ptx_interpreter.table import Effect, instruction


def _widened(a: np.ndarray) -> np.ndarray:
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}")


def _high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.itemsize < 8:
        return (_widened(a) * b >> 8 * a.itemsize).astype(a.dtype)
    (a_high, a_low), (b_high, b_low) = ((x.view(np.uint64) >> 32, x.view(np.uint64) & 0xFFFFFFFF) for x in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    high = (a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)).view(a.dtype)
    return high - (a < 0) * b - (b < 0) * a


def _bit_length(a: np.ndarray) -> np.ndarray:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.bitwise_count(a).astype(np.uint32)


def _reverse_bits(a: np.ndarray) -> np.ndarray:
    return np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little").view(a.dtype).reshape(a.shape)


def _shift_count(count: np.ndarray, a: np.ndarray) -> np.ndarray:
    """NumPy, like PTX, lets a shift by the width or more push every bit out."""
    return count if a.dtype == np.uint32 else np.minimum(count, 64).astype(a.dtype)


def _extract_field(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
    start, length = (start & 255).astype(a.dtype), (length & 255).astype(a.dtype)
    spare = 8 * a.itemsize - np.minimum(length, 8 * a.itemsize)
    return np.where(length == 0, 0, a >> start << spare >> spare)


def _insert_field(a: np.ndarray, b: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
    start, length = (start & 255).astype(a.dtype), (length & 255).astype(a.dtype)
    field = (a.dtype.type(1) << length) - 1 << start
    return b & ~field | a << start & field


def _pair(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return high.astype(np.uint64) << 32 | low


def _permute_bytes(a: np.ndarray, b: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    pool, result = _pair(a, b), 0
    for place in range(4):
        selector = selectors >> 4 * place
        byte = pool >> 8 * (selector & 7) & 255
        result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
    terms = ((table >> i & 1) * ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)) for i in range(8))
    return sum(terms)


def _extreme(pick: Callable, sign_of_zero: Callable) -> Callable:
    """PTX holds -0 to be less than +0."""

    def extreme(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        result, bits = pick(a, b), unsigned(a.itemsize)
        if np.count_nonzero(result) == result.size:
            return result
        return np.where(a == b, sign_of_zero(a.view(bits), b.view(bits)).view(a.dtype), result)

    return extreme


# A function alone has operands and a result of the instruction's type, "T". Otherwise the types follow it, the
# result's first; "W" is twice as wide as "T".
INTEGER: dict[str, Callable | tuple] = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "min.relu": lambda a, b: np.maximum(np.minimum(a, b), 0),
    "max.relu": lambda a, b: np.maximum(np.maximum(a, b), 0),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "cnot": np.logical_not,
    "mul.lo": np.multiply,
    "mul.hi": _high_product,
    "mul.wide": (lambda a, b: _widened(a) * b, "W", "T"),
    "mad.lo": lambda a, b, c: a * b + c,
    "mad.hi": lambda a, b, c: _high_product(a, b) + c,
    "mad.wide": (lambda a, b, c: _widened(a) * b + c, "W", "T", "T", "W"),
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "shl": (lambda a, count: a << _shift_count(count, a), "T", "T", "u32"),
    "shr": (lambda a, count: a >> _shift_count(count, a), "T", "T", "u32"),
    "shf.l.wrap": lambda low, high, count: _pair(low, high) << (count & 31) >> 32,
    "shf.r.wrap": lambda low, high, count: _pair(low, high) >> (count & 31),
    "shf.l.clamp": lambda low, high, count: _pair(low, high) << np.minimum(count, 32) >> 32,
    "shf.r.clamp": lambda low, high, count: _pair(low, high) >> np.minimum(count, 32),
    "popc": (np.bitwise_count, "u32", "T"),
    "clz": (lambda a: 8 * a.itemsize - _bit_length(a), "u32", "T"),
    "bfind": (lambda a: _bit_length(np.where(a < 0, ~a, a)) - 1, "u32", "T"),
    "bfind.shiftamt": (lambda a: np.where(a, 8 * a.itemsize - _bit_length(a), 2**32 - 1), "u32", "T"),
    "brev": _reverse_bits,
    "bfe": (_extract_field, "T", "T", "u32"),
    "bfi": (_insert_field, "T", "T", "T", "u32"),
    "prmt": _permute_bytes,
    "lop3": _look_up,
}
FLOAT: dict[str, Callable] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": multiply_add,
    "mad": multiply_add,
    "neg": np.negative,
    "abs": np.abs,
    "min": _extreme(np.fmin, np.bitwise_or),
    "max": _extreme(np.fmax, np.bitwise_and),
    "min.NaN": _extreme(np.minimum, np.bitwise_or),
    "max.NaN": _extreme(np.maximum, np.bitwise_and),
    "min.xorsign.abs": lambda a, b: np.copysign(np.fmin(abs(a), abs(b)), np.copysign(1, a) * np.copysign(1, b)),
    "copysign": lambda sign, size: np.copysign(size, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
}
COMPARISONS: dict[str, Callable] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
CLASSES = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
}


@instruction(rf"({'|'.join(INTEGER)}).([bsu](?:16|32|64)|pred)", Effect.PURE)
def integer(op: Operands, name: str, kind: str) -> Callable:
    function, *kinds = INTEGER[name] if isinstance(INTEGER[name], tuple) else (INTEGER[name], "T", "T")
    if name in ("shl", "shr") and op.first[2] not in op.places:  # the usual case, and NumPy does it in one call
        return Elementwise(op, np.left_shift if name == "shl" else np.right_shift, kind)
    named = {"T": kind, "W": f"{kind[0]}{16 * TYPES[kind].itemsize}"}
    return Elementwise(op, function, *(named.get(each, each) for each in kinds))


@instruction(
    rf"({'|'.join(FLOAT)})(?:.(r[nzmp])|.approx|.full)?(.ftz)?(.NaN)?(.sat)?.(f32|f64|b?f16)(x2)?", Effect.PURE
)
def floating(op: Operands, name: str, mode: str, ftz: str, nan: str, sat: str, kind: str, paired: str) -> Callable:
    """The approximate instructions are as exact as NumPy."""
    function, dtype, mode = FLOAT[name + (nan or "")], TYPES[kind], mode or "rn"
    native = mode == "rn" and dtype.itemsize > 2
    wider = None if native else np.longdouble if kind == "f64" else np.float64
    if not (wider or ftz or sat):
        return Elementwise(op, fused if function is multiply_add else function, kind)

    flushes_inputs = ftz and name not in ("min", "max", "ex2")  # for these it would change nothing

    def modified(*values: np.ndarray) -> np.ndarray:
        values = [value.view(dtype) for value in values] if paired else values
        values = [flush(value) for value in values] if flushes_inputs else values
        result = (
            rounded(function(*[value.astype(wider) for value in values]), dtype, mode) if wider else function(*values)
        )
        result = flush(result) if ftz else result
        result = saturate(result) if sat else result
        return result.view(np.uint32) if paired else result

    return Elementwise(op, modified, kind + (paired or ""))


@instruction(rf"setp.({'|'.join(COMPARISONS)})(?:.(and|or|xor))?(.ftz)?.([bsuf]\d\d|bf16)", Effect.PURE)
def compare(op: Operands, name: str, combination: str, ftz: str, kind: str) -> Callable:
    if not isinstance(op.first[0], str):
        raise NotImplementedError("setp with two results")
    name = "neu" if name == "ne" and TYPES[kind].kind in "iu" else name  # the same for integers, and faster
    test = (lambda a, b: COMPARISONS[name](flush(a), flush(b))) if ftz else COMPARISONS[name]
    function = (lambda a, b, c: INTEGER[combination](test(a, b), c)) if combination else test
    return Elementwise(op, function, "pred", kind, kind, "pred")


@instruction(rf"testp.({'|'.join(CLASSES)}).(f32|f64)", Effect.PURE)
def classify(op: Operands, name: str, kind: str) -> Callable:
    return Elementwise(op, CLASSES[name], "pred", kind)


@instruction(rf"selp.{TYPE}", Effect.PURE)
def select(op: Operands, kind: str) -> Callable:
    return Elementwise(op, lambda a, b, first: np.where(first, a, b), kind, kind, kind, "pred")
