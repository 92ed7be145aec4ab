"""Scalar functions for kernels on a GPU or a CPU, and the numbers that they work on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba import types

from fa_numba.dsl import target

CPU_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

if target.cpu:
    from numba.extending import overload, register_jitable
else:
    from numba.cuda import libdevice
    from numba.cuda.extending import overload, register_jitable

_INLINED = {"forceinline": True} | (CPU_OPTIONS if target.cpu else {})

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba widens every integer result to 64 bits, and floors signed division. These keep the arithmetic cheap.
int32: Any = np.int32
uint32: Any = np.uint32
uint64: Any = np.uint64
float32: Any = np.float32
float64: Any = np.float64

LOG2_E = 1.4426950408889634


def inline(function: Function) -> Function:
    """Let kernels call a function, which is inlined there. It remains ordinary Python everywhere else."""
    return register_jitable(**_INLINED)(function)


def by_type(choose: Callable[..., Any]) -> Any:
    """A kernel function whose body `choose` picks from the Numba types of the arguments."""
    overload(choose, jit_options=_INLINED, strict=False)(choose)
    return choose


def halves(number: Any) -> tuple[Any, Any]:
    """The high and the low 32 bits of a uint64."""
    return uint32(number >> uint64(32)), uint32(number)


@overload(halves, jit_options=_INLINED, strict=False)
def _(number: Any) -> Any:
    """On a GPU a shift would keep the arithmetic around it in 64 bits: 1.5x the instructions in dropout's generator."""

    def by_way_of_a_double(number: Any) -> tuple[Any, Any]:
        bits = uint64(number).view(np.float64)
        return uint32(libdevice.double2hiint(bits)), uint32(libdevice.double2loint(bits))

    return halves if target.cpu else by_way_of_a_double


@inline
def quotient(dividend: int, divisor: int) -> int:
    """Integer division of numbers that are not negative."""
    return int32(uint32(dividend) // uint32(divisor))


@inline
def divided(dividend: int, divisor: Any) -> tuple[int, int]:
    """The quotient and the remainder of a number that is not negative, by a `params.Divisor`."""
    whole = int32(uint64(uint32(dividend)) * uint64(divisor.multiplier) >> uint32(divisor.shift))
    return whole, int32(dividend - whole * divisor.value)


@inline
def clamp(value: int, low: int, high: int) -> int:
    return max(min(int32(value), int32(high)), int32(low))


def _from_float8(element: Any) -> Any:
    size = uint32(element & 0x7F)
    normal = uint32((size << 20) + (120 << 23)).view(np.float32)
    value = float32(np.nan) if size == 0x7F else normal if size >= 8 else float32(size) * float32(2**-9)
    return -value if element < 0 else value


def _to_float8(value: Any, array: Any) -> Any:
    """It saturates."""
    size = min(abs(float32(value)), float32(448))
    bits = float32(size).view(np.uint32)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = float32(size + float32(2**14)).view(np.uint32) & 0xF  # beside 2**14, float32's spacing is 2**-9
    code = 0x7F if value != value else int32(subnormal) if size < float32(2**-6) else int32(normal)
    return np.int8(code | float32(value).view(np.int32) >> 24 & 0x80)


@by_type
def widened(element: Any) -> Any:
    """An array's element as a number to compute with: float32, unless it is float64."""
    if element == types.uint16:  # the bits of a bfloat16
        return lambda element: uint32(uint32(element) << 16).view(np.float32)
    if element == types.int8:
        return _from_float8
    return (lambda element: element) if element == types.float64 else (lambda element: float32(element))


@by_type
def cast_like(value: Any, other: Any) -> Any:
    """`value` in the precision of `other`, since a Python float would turn float32 arithmetic into float64."""
    precision = np.float64 if other == types.float64 else np.float32
    return lambda value, other: precision(value)


@by_type
def narrowed(value: Any, array: Any) -> Any:
    """`value` rounded to the nearest element of `array`'s type."""
    if array.dtype == types.int8:
        return _to_float8
    if array.dtype != types.uint16:
        element = array.dtype
        return lambda value, array: element(value)

    def to_bfloat16(value: Any, array: Any) -> Any:
        bits = float32(value).view(np.uint32)
        return np.uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FFF)

    return to_bfloat16


@by_type
def unravel(number: Any, shape: Any) -> Any:
    """The index of an array's element `number`, counting in C order."""
    if len(shape) == 1:
        return lambda number, shape: (uint64(number),)

    def last_axis_first(number: Any, shape: Any) -> Any:
        rest = uint64(number) // uint64(shape[-1])
        return unravel(rest, shape[:-1]) + (uint64(number) - rest * uint64(shape[-1]),)  # noqa: RUF005

    return last_axis_first
