"""Attention on the tensor cores of every GPU since Turing: mma.sync, ldmatrix and cp.async."""

from __future__ import annotations

from fa_numba.backends.mma import shapes
from fa_numba.backends.mma.plan import plan_backward, plan_forward
from fa_numba.backends.report import Report
from fa_numba.backends.variants import MAX_WIDTH
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

__all__ = ["describe", "is_missed", "plan_backward", "plan_forward", "refusal"]

_LEAST_CAPABILITY = {"float16": (7, 5), "bfloat16": (8, 0), "float32": (8, 0)}
_FLOAT64_CAPABILITIES = ((8, 0), (9, 0), (10, 0))  # the others have few units for float64
_FLOAT64_WIDTH = 128  # a wider accumulator would fill all of a thread's registers
_LEAST_FLOAT32_SIZE = 8  # a shorter sum of plain products rounds less than split ones do


def refusal(problem: Problem, card: Card) -> str | None:
    dtype, size = problem.dtype.name, max(problem.d, problem.d_v)
    if not _takes(dtype, card):
        needed = "8.0, 9.0 or 10.0" if dtype == "float64" else "{}.{}".format(*_LEAST_CAPABILITY[dtype])
        return "{} needs compute capability {}, and the {} has {}.{}".format(dtype, needed, card.name, *card.capability)
    if size > (widest := _FLOAT64_WIDTH if dtype == "float64" else MAX_WIDTH):
        return f"it takes {dtype} head sizes up to {widest}, not {size}"
    if _is_too_fine(problem):
        return f"it takes float32 head sizes from {_LEAST_FLOAT32_SIZE}, not {problem.d}"
    return None


def is_missed(problem: Problem, card: Card) -> bool:
    """Of a refused call, whether its user will have counted on tensor cores."""
    return problem.dtype.itemsize == 2 or (_takes(problem.dtype.name, card) and not _is_too_fine(problem))


def _is_too_fine(problem: Problem) -> bool:
    return problem.dtype.name == "float32" and problem.d < _LEAST_FLOAT32_SIZE


def _takes(dtype: str, card: Card) -> bool:
    if dtype == "float64":
        return card.capability in _FLOAT64_CAPABILITIES
    return card.capability >= _LEAST_CAPABILITY[dtype]


def describe(problem: Problem, card: Card, *, backward: bool, deterministic: bool) -> Report:
    if backward:
        sweep = shapes.sweeps(problem, card, deterministic=deterministic)[0]
        return Report(sweep.columns, sweep.rows)
    shape = shapes.forward_shape(problem, card)
    return Report(shape.queries, shape.keys)
