"""Attention on the tensor cores of every GPU since Turing: mma.sync, ldmatrix and cp.async."""

from __future__ import annotations

from fa_numba.backends.mma import shapes
from fa_numba.backends.mma.plan import plan_backward, plan_forward
from fa_numba.backends.report import Report
from fa_numba.backends.variants import MAX_WIDTH
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

__all__ = ["describe", "plan_backward", "plan_forward", "refusal"]

_LEAST_CAPABILITY = {"float16": (7, 5), "bfloat16": (8, 0), "float32": (8, 0)}


def refusal(problem: Problem, card: Card) -> str | None:
    dtype = problem.dtype.name
    if dtype not in _LEAST_CAPABILITY:
        return f"it takes float16, bfloat16 and float32, not {dtype}"
    if card.capability < (least := _LEAST_CAPABILITY[dtype]):
        return "{} needs compute capability {}.{}, and the {} has {}.{}".format(
            dtype, *least, card.name, *card.capability
        )
    if max(problem.d, problem.d_v) > MAX_WIDTH:
        return f"it takes head sizes up to {MAX_WIDTH}, not {max(problem.d, problem.d_v)}"
    return None


def describe(problem: Problem, card: Card, *, backward: bool, deterministic: bool) -> Report:
    if backward:
        sweep = shapes.sweeps(problem, card, deterministic=deterministic)[0]
        return Report(sweep.columns, sweep.rows)
    shape = shapes.forward_shape(problem, card)
    return Report(shape.queries, shape.keys)
