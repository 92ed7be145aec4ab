"""The head sizes that the tensor-core kernels are compiled for."""

from __future__ import annotations

from typing import NamedTuple

from fa_numba.problem import Problem

MAX_HEAD_DIM = 256


class HeadDims(NamedTuple):
    """Head sizes as compiled. A narrower head is padded with zeros as it is loaded."""

    d: int
    d_v: int


def head_dims_of(problem: Problem) -> HeadDims:
    """Rounds up to one of a few sizes, so that odd head sizes share their kernels with the tuned ones."""
    return HeadDims(
        *(
            next(width for width in (64, 96, 128, 192, MAX_HEAD_DIM) if size <= width)
            for size in (problem.d, problem.d_v)
        )
    )
