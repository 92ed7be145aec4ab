"""Arithmetic and conversions, against Python's exact numbers and known answers."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from tests.interpreter.harness import evaluate, run

INF, NAN = math.inf, math.nan
f16, f32, f64, u32 = np.float16, np.float32, np.float64, np.uint32


def quotient(a, b):
    return int(Fraction(a, b))


def integers(kind):
    """Every pair of some extreme and some random values."""
    dtype = np.dtype(f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:]) // 8}")
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [low, low + 1, high, high - 1, 0, 1, 7, *np.random.default_rng(0).integers(low, high, 9, dtype).tolist()]
    return np.array([*itertools.product(values, values)], dtype).T


def wrapped(numbers, dtype):
    return np.array([number % 256**dtype.itemsize for number in numbers], f"u{dtype.itemsize}").view(dtype)


@pytest.mark.parametrize("kind", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic(kind):
    a, b = integers(kind)
    b[b == 0], bits = 3, 8 * a.itemsize
    exact = {"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max, "div": quotient}
    exact |= {"mul.hi": lambda x, y: x * y >> bits, "rem": lambda x, y: x - y * quotient(x, y)}
    for name, function in exact.items():
        expected = wrapped(map(function, a.tolist(), b.tolist()), a.dtype)
        assert_array_equal(evaluate(f"{name}.{kind}", a.dtype, a, b), expected, name)
    if bits < 64:
        wide = np.dtype(f"{a.dtype.kind}{2 * a.itemsize}")
        assert evaluate(f"mul.wide.{kind}", wide, a, b).tolist() == [*map(operator.mul, a.tolist(), b.tolist())]


@pytest.mark.parametrize("kind", ["s16", "s32", "u32", "s64", "u64"])
def test_shifts_by_any_amount(kind):
    a, _ = integers(kind)
    counts = np.resize(u32([0, 1, 15, 16, 31, 32, 33, 63, 64, 200, 65536]), len(a))
    for opcode, function in ((f"shl.b{kind[1:]}", operator.lshift), (f"shr.{kind}", operator.rshift)):
        expected = wrapped(map(function, a.tolist(), counts.tolist()), a.dtype)
        assert_array_equal(evaluate(opcode, a.dtype, a, counts), expected, opcode)


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("bfe.u32", (0xABCD1234, 12, 8), 0xD1),
        ("bfe.s32", (0xABCD1234, 12, 8), 0xFFFFFFD1),
        ("bfe.s32", (0xABCD1234, 28, 8), 0xFFFFFFFA),
        ("bfe.s32", (0xABCD1234, 4, 0), 0),
        ("bfi.b32", (0xFFAB, 0x11111111, 8, 8), 0x1111AB11),
        ("prmt.b32", (0x33221100, 0x77665544, 0x7531), 0x77553311),
        ("prmt.b32", (0x8000, 0, 0x9810), 0xFF008000),
        ("shf.l.wrap.b32", (0x89ABCDEF, 0x01234567, 40), 0x23456789),
        ("shf.r.wrap.b32", (0x89ABCDEF, 0x01234567, 8), 0x6789ABCD),
        ("shf.r.clamp.b32", (0x89ABCDEF, 0x01234567, 40), 0x01234567),
        ("popc.b32", (0xF0F1,), 9),
        ("clz.b32", (0x10000,), 15),
        ("clz.b32", (0,), 32),
        ("brev.b32", (0x1234,), 0x2C480000),
        ("bfind.u32", (0x1234,), 12),
        ("bfind.s32", (0xFFFFFFFF,), 0xFFFFFFFF),
        ("bfind.shiftamt.u32", (0x1234,), 19),
        ("min.relu.s32", (0xFFFFFFFE, 7), 0),
        ("min.relu.s32", (9, 7), 7),
        ("max.relu.s32", (0xFFFFFFFE, 0xFFFFFFFD), 0),
        ("mad.hi.u32", (2**31, 6, 1), 4),
        ("cvt.rna.tf32.f32", (0x3F801000,), 0x3F802000),
        ("cvt.rn.tf32.f32", (0x3F801000,), 0x3F800000),
        ("cvt.rn.bf16x2.f32", (0x3F808000, 0x3F818000), 0x3F803F82),
        ("cvt.rn.f16x2.f32", (0x3F800000, 0xC0000000), 0x3C00C000),
        ("add.f16x2", (0x3C004000, 0x3C004000), 0x40004400),
        ("fma.rn.bf16x2", (0x40004040, 0x40004040, 0x3F803F80), 0x40A04120),
        ("max.f32", (0x80000000, 0), 0),
        ("min.f32", (0, 0x80000000), 0x80000000),
        ("mul.ftz.f32", (0x00400000, 0x7E800000), 0),
        ("mul.f32", (0x00400000, 0x7E800000), 0x3F000000),
    ],
)
def test_known_bits(opcode, operands, expected):
    assert evaluate(opcode, u32, *u32(operands)[:, None]) == [expected]


def test_lop3_reads_its_truth_table():
    body = "lop3.b32 r0, 0xF0, 0xCC, 0xAA, 0x1A; st.global.u8 [a0], r0;"
    assert run(body, np.uint8([0]))[0] == [0x1A]


@pytest.mark.parametrize("dtype", [f32, f64])
def test_fma_rounds_once(dtype):
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 64)).astype(dtype)
    residues = [
        float(Fraction(x) * Fraction(y) - Fraction(z))
        for x, y, z in zip(*np.stack([a, b, a * b]).tolist(), strict=True)
    ]
    assert evaluate(f"fma.rn.f{8 * a.itemsize}", dtype, a, b, -(a * b)).tolist() == residues


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("add.rz.f32", (f32([1, -1]), f32([-1e-10, 1e-10])), f32([1 - 2**-24, 2**-24 - 1])),
        ("add.rm.f32", (f32([1, -1]), f32([1e-10, -1e-10])), f32([1, -1 - 2**-23])),
        ("fma.rp.f32", (f32([1]), f32([1]), f32([1e-10])), f32([1 + 2**-23])),
        ("add.sat.f32", (f32([0.25, 3, -3, NAN]), f32([0.25] * 4)), f32([0.5, 1, 0, 0])),
        ("max.f32", (f32([NAN, 1, 2]), f32([3, NAN, -INF])), f32([3, 1, 2])),
        ("max.NaN.f32", (f32([NAN, 1]), f32([3, 2])), f32([NAN, 2])),
        ("copysign.f64", (f64([-1, 1]), f64([5, -6])), f64([-5, 6])),
        ("ex2.approx.ftz.f32", (f32([3, -130, -INF]),), f32([8, 0, 0])),
        ("ex2.approx.f32", (f32([-130]),), f32([2**-130])),
        ("rcp.approx.ftz.f32", (f32([4, 1e-40]),), f32([0.25, INF])),
        ("testp.finite.f32", (f32([1, INF, NAN]),), np.array([True, False, False])),
        ("selp.f32", (f32([1, 2]), f32([3, 4]), np.array([True, False])), f32([1, 4])),
        ("cvt.rzi.s32.f32", (f32([-2.7, 3e9, -3e9, NAN]),), np.int32([-2, 2**31 - 1, -(2**31), 0])),
        ("cvt.rni.u64.f64", (f64([2.5, 3.5, -1, 1e30]),), np.uint64([2, 4, 0, 2**64 - 1])),
        ("cvt.rmi.f32.f32", (f32([-2.5, 2.5]),), f32([-3, 2])),
        ("cvt.rz.f32.s32", (np.int32([2**24 + 3]),), f32([2**24 + 2])),
        ("cvt.rn.f32.u64", (np.uint64([2**63 + 2**39 + 1]),), f32([2**63 + 2**40])),
        ("cvt.rz.f16.f32", (f32([1e6, 1.0009]),), f16([65504, 1])),
        ("cvt.rn.satfinite.f16.f32", (f32([1e6, NAN]),), f16([65504, NAN])),
        ("cvt.rz.bf16.f32", (f32([1.007]),), np.array([1], bfloat16)),
        ("cvt.f32.bf16", (np.array([1.5], bfloat16),), f32([1.5])),
        ("cvt.s64.s32", (np.int32([-2]),), np.int64([-2])),
        ("cvt.u64.u32", (u32([2**32 - 2]),), np.uint64([2**32 - 2])),
        ("cvt.s32.s8", (u32([0x1280]),), np.int32([-128])),
        ("cvt.sat.u8.s32", (np.int32([-5, 300]),), u32([0, 255])),
    ],
)
def test_known_values(opcode, operands, expected):
    assert_array_equal(evaluate(opcode, expected.dtype, *operands), expected)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_only_unordered_comparisons_hold_for_nan(name):
    pairs = [*itertools.product([-INF, 0.0, 1.0, NAN], repeat=2)]
    for suffix in ("", "u"):
        expected = [bool(suffix) if math.isnan(x) or math.isnan(y) else getattr(operator, name)(x, y) for x, y in pairs]
        assert evaluate(f"setp.{name}{suffix}.f32", bool, *f32(pairs).T).tolist() == expected


def test_mov_packs_the_low_part_first():
    body = "ld.b64 d0, [a0]; mov.b64 {r0, r1}, d0; mov.b32 {h0, h1}, r1; mov.b32 r1, {h1, h0}; mov.b64 d0, {r1, r0};"
    assert run(body + "st.b64 [a1], d0;", np.uint16([1, 2, 3, 4]), np.zeros(4, np.uint16))[1].tolist() == [4, 3, 1, 2]
