"""The head sizes that the tensor-core kernels are compiled for."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fa_numba.problem import Problem
from fa_numba.runtime.tensor import Tensor

MAX_ACCUMULATOR_COLUMNS = 256  # in float32, they take half of a thread's registers
MAX_HEAD_DIM = 2 * MAX_ACCUMULATOR_COLUMNS
MAX_CACHED_KEY_DIM = 576  # for latent attention, with a KV cache or chosen keys
WIDTHS = (64, 96, 128, 192, 256, 384, MAX_HEAD_DIM, MAX_CACHED_KEY_DIM)


class HeadDims(NamedTuple):
    """Head sizes as compiled. A narrower head is padded with zeros as it is loaded."""

    d: int
    d_v: int

    @property
    def needs_slices(self) -> bool:
        """Whether a result is too wide for one accumulator, and so is made in two slices of its features."""
        return max(self) > MAX_ACCUMULATOR_COLUMNS


def why_too_wide(problem: Problem) -> str | None:
    takes_latent = bool(problem.cache or problem.chosen)
    if problem.d_v <= MAX_HEAD_DIM and problem.d <= (MAX_CACHED_KEY_DIM if takes_latent else MAX_HEAD_DIM):
        return None
    keys = "a cache's keys" if problem.cache else "chosen keys"
    return f"it takes head sizes up to {MAX_HEAD_DIM}, not {max(problem.d, problem.d_v)}" + (
        f" (or {MAX_CACHED_KEY_DIM} for {keys})" * takes_latent
    )


def head_dims_of(problem: Problem) -> HeadDims:
    """Rounds up to one of a few sizes, so that odd head sizes share their kernels with the tuned ones."""
    return HeadDims(*(next(width for width in WIDTHS if size <= width) for size in (problem.d, problem.d_v)))


def value_slices(problem: Problem) -> list[Problem]:
    """A forward pass too wide for one accumulator works on half of V's features at a time. The first is the widest.

    That computes the scores twice. In return a block keeps twice the queries that it could with all of their output,
    and so reads a quarter less from the L2 cache, which is what limits such heads.
    """
    if problem.d_v <= MAX_ACCUMULATOR_COLUMNS:
        return [problem]
    return [replace(problem, v=half) for half in _halves(problem, problem.v)]


def output_slices(problem: Problem, out: Tensor) -> list[Tensor]:
    """The part of the output that each of `value_slices` makes."""
    return [out] if problem.d_v <= MAX_ACCUMULATOR_COLUMNS else _halves(problem, out)


def _halves(problem: Problem, tensor: Tensor) -> list[Tensor]:
    middle = head_dims_of(problem).d_v // 2
    return [tensor.slice(3, 0, middle), tensor.slice(3, middle, tensor.shape[3])]
