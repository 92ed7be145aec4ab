"""Which elements, or which row, a thread works on. All of it is 64-bit, on a one-dimensional grid."""

from __future__ import annotations

from typing import Any

from numba import cuda

from fa_numba.algorithm.numbers import inline, uint32, unravel
from fa_numba.backends.support import SHARE, THREADS, WARP, WARPS

EVERY_LANE = 0xFFFFFFFF


@inline
def own_element(turn: int) -> int:
    """The number of one of the `SHARE` elements that this thread takes."""
    return (cuda.blockIdx.x * SHARE + turn) * THREADS + cuda.threadIdx.x


@inline
def own_row(array: Any) -> tuple[bool, Any]:
    """Whether this warp has a row, and its index into the first three axes."""
    number = cuda.blockIdx.x * WARPS + uint32(cuda.threadIdx.x) // WARP
    return number < array.shape[0] * array.shape[1] * array.shape[2], unravel(number, array.shape[:3])


@inline
def lane() -> int:
    return cuda.threadIdx.x & (WARP - 1)
