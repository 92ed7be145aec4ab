"""Attention for the H100 and H200: wgmma, the copy engine, and warps with roles."""

from __future__ import annotations

from fa_numba.backends.hopper import traffic
from fa_numba.backends.hopper.plan import plan_backward, plan_forward
from fa_numba.backends.report import Report
from fa_numba.backends.variants import MAX_WIDTH
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

__all__ = ["describe", "plan_backward", "plan_forward", "refusal"]


def refusal(problem: Problem, card: Card) -> str | None:
    if card.capability != (9, 0):
        return "it needs compute capability 9.0, and the {} has {}.{}".format(card.name, *card.capability)
    if problem.dtype.itemsize != 2:
        return f"it takes float16 and bfloat16, not {problem.dtype.name}"
    if max(problem.d, problem.d_v) > MAX_WIDTH:
        return f"it takes head sizes up to {MAX_WIDTH}, not {max(problem.d, problem.d_v)}"
    if problem.pages is not None:
        return "its copy engine does not follow page tables"
    return None


def describe(problem: Problem, card: Card, *, backward: bool, deterministic: bool) -> Report:
    if backward:
        return traffic.backward_report(problem, card, deterministic)
    return traffic.forward_report(problem)
