"""Which elements, or which row, a thread works on. All of it is 64-bit, on a one-dimensional grid."""

from __future__ import annotations

from typing import Any

from numba import cuda

from fa_numba.backends.helpers.configs import SHARE, THREADS, WARPS
from fa_numba.dsl.numbers import inline, uint32, unravel
from fa_numba.hardware.constants import WARP


@inline
def own_element(turn: int) -> int:
    """The number of one of the `SHARE` elements that this thread takes."""
    return (cuda.blockIdx.x * SHARE + turn) * THREADS + cuda.threadIdx.x


@inline
def own_warp() -> int:
    """This warp's number in the grid."""
    return cuda.blockIdx.x * WARPS + uint32(cuda.threadIdx.x) // WARP


@inline
def own_row(array: Any) -> tuple[bool, Any]:
    """Whether this warp has a row, and its index into the first three axes."""
    return row_among(array.shape[:3])


@inline
def row_among(shape: tuple[int, ...]) -> tuple[bool, Any]:
    number = own_warp()
    return number < shape[0] * shape[1] * shape[2], unravel(number, shape)


@inline
def lane() -> int:
    return cuda.threadIdx.x & (WARP - 1)
