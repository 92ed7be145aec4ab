"""Moves, and conversions between types and between address spaces."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np

from tools.ptx_interpreter.instructions.elementwise import Elementwise, unchanged
from tools.ptx_interpreter.instructions.floats import flush, rounded, saturate
from tools.ptx_interpreter.memory import LOCAL_WINDOW, SHARED_WINDOW
from tools.ptx_interpreter.operands import TYPE, TYPES, Operands
from tools.ptx_interpreter.table import Effect, instruction

TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
INTEGER, FLOAT = r"([su](?:8|16|32|64))", r"(b?f16|f32|f64)"


def by_lane(rows: np.ndarray, count: int) -> np.ndarray:
    """Vectors of `count` rows each, as [instruction, lane, element] with a lane's elements adjacent in memory."""
    return np.ascontiguousarray(rows.reshape(-1, count, rows.shape[1]).transpose(0, 2, 1))


def by_row(vectors: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """[instruction, lane] of wide elements, as a row for each of their parts."""
    if vectors.itemsize == dtype.itemsize:
        return vectors.view(dtype)
    parts = np.ascontiguousarray(vectors).view(dtype).reshape(*vectors.shape, -1)
    return parts.transpose(0, 2, 1).reshape(-1, vectors.shape[1])


@instruction(rf"mov.{TYPE}", Effect.PURE)
def move(op: Operands, kind: str) -> Callable:
    target, source = op.first
    if isinstance(target, tuple):
        part = f"b{8 * TYPES[kind].itemsize // len(target)}"
        return Elementwise(op, lambda whole: by_row(whole, TYPES[part]), part, kind)
    if isinstance(source, tuple):
        part, write = f"b{8 * TYPES[kind].itemsize // len(source)}", op.target(0, kind)
        parts = [op.source(1, part, element) for element in range(len(source))]
        return lambda block, lanes: write(lanes, np.stack([read(lanes) for read in parts], 2).view(TYPES[kind])[..., 0])
    return Elementwise(op, unchanged, kind)


@instruction(r"cvta(.to)?.(shared|local|global|const|param)(?:::cta)?.u64", Effect.PURE)
def convert_address(op: Operands, to_space: str, space: str) -> Callable:
    window = {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}.get(space, 0)
    return Elementwise(op, lambda address: address - window if to_space else address + window, "s64", "s64")


@instruction(rf"cvt(.sat)?.{INTEGER}.{INTEGER}", Effect.PURE)
def integer_to_integer(op: Operands, sat: str, result: str, kind: str) -> Callable:
    to, of = np.iinfo(TYPES[result]), np.iinfo(TYPES[kind])
    limits = max(to.min, of.min), min(to.max, of.max)
    return Elementwise(op, (lambda a: a.clip(*limits)) if sat else unchanged, result, kind)


@instruction(rf"cvt.(r[nzmp]).{FLOAT}.{INTEGER}", Effect.PURE)
def integer_to_float(op: Operands, mode: str, result: str, kind: str) -> Callable:
    exact = np.longdouble if TYPES[kind].itemsize == 8 and result != "bf16" else np.float64
    return Elementwise(op, lambda a: rounded(a.astype(exact), TYPES[result], mode), result, kind)


@instruction(rf"cvt.(r[nzmp]i)(.ftz)?(?:.sat)?.{INTEGER}.{FLOAT}", Effect.PURE)
def float_to_integer(op: Operands, mode: str, ftz: str, result: str, kind: str) -> Callable:
    limits = np.iinfo(TYPES[result])

    def convert(a: np.ndarray) -> np.ndarray:
        whole = TO_INTEGER[mode]((flush(a) if ftz else a).astype(np.float64))
        inside = np.where(np.isnan(whole), 0, np.maximum(whole, limits.min)).astype(limits.dtype)
        return np.where(whole >= limits.max, limits.dtype.type(limits.max), inside)

    return Elementwise(op, convert, result, kind)


@instruction(rf"cvt(?:.(r[nzmp]i?))?(.ftz)?(.sat|.satfinite)?.{FLOAT}(x2)?.{FLOAT}", Effect.PURE)
def float_to_float(op: Operands, mode: str, ftz: str, limit: str, result: str, paired: str, kind: str) -> Callable:
    dtype = TYPES[result]
    largest = float(ml_dtypes.finfo(dtype).max)

    def convert(a: np.ndarray) -> np.ndarray:
        a = flush(a) if ftz and kind == "f32" else a
        a = a.astype(np.float32) if a.itemsize == 2 else a
        a = saturate(a) if limit == ".sat" else a.clip(-largest, largest) if limit else a
        a = TO_INTEGER[mode](a).astype(dtype) if mode in TO_INTEGER else rounded(a, dtype, mode or "rn")
        return flush(a) if ftz and result == "f32" else a

    def pack(high: np.ndarray, low: np.ndarray) -> np.ndarray:
        return convert(high).view(np.uint16).astype(np.uint32) << 16 | convert(low).view(np.uint16)

    return Elementwise(op, pack, "b32", kind) if paired else Elementwise(op, convert, result, kind)


@instruction(r"cvt.rn.f16x2.e4m3x2", Effect.PURE)
def float8_to_float16(op: Operands) -> Callable:
    def convert(pairs: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(pairs).view(ml_dtypes.float8_e4m3fn).astype(np.float16).view(np.uint32)

    return Elementwise(op, convert, "b32", "b16")


@instruction(r"cvt.(rna|rn|rz).tf32.f32", Effect.PURE)
def float_to_tf32(op: Operands, mode: str) -> Callable:
    def convert(bits: np.ndarray) -> np.ndarray:
        nudge = {"rna": 0x1000, "rn": 0xFFF + (bits >> 13 & 1), "rz": 0}[mode]
        return np.where(np.isnan(bits.view(np.float32)), 0x7FFFFFFF, bits + nudge) & 0xFFFFE000

    return Elementwise(op, convert, "b32", "b32")
