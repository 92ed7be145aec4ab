"""Scans a dense mask or bias, and gives each block of it a state. A warp takes one block."""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.params import Array, Real
from fa_numba.backends.helpers.configs import HIDDEN, LIVE, STRIP_ROWS, THREADS
from fa_numba.backends.helpers.thread_indices import lane, own_warp
from fa_numba.dsl.numbers import inline, int32, uint32, unravel, widened
from fa_numba.hardware.constants import EVERY_LANE, WARP
from fa_numba.hardware.warps import grid_dependency_wait
from fa_numba.runtime.program import Kernel


def build(uses_pdl: bool) -> Kernel:
    @cuda.jit
    def scan_blocks(
        states: Array, values: Array, floor: Real | None, size: tuple[int, int], diagonals: tuple[int, int]
    ) -> None:
        """`floor` is the bias's, and None for a mask. A block outside the window's `diagonals` is not read."""
        if uses_pdl:
            grid_dependency_wait()
        if own_warp() >= states.size:
            return
        batch, head, row_block, column_block = index = unravel(own_warp(), states.shape)
        top, left = int32(int32(row_block) * size[0]), int32(int32(column_block) * size[1])
        rows, columns = int32(min(size[0], values.shape[2] - top)), int32(min(size[1], values.shape[3] - left))
        state = HIDDEN
        if left + columns - 1 - top >= diagonals[0] and left - (top + rows - 1) <= diagonals[1]:
            state = _state_of(values[batch, head, top:, left:], floor, rows, columns)
        if lane() == 0:
            states[index] = state

    return Kernel(scan_blocks, THREADS, uses_pdl=uses_pdl)


@inline
def _state_of(block: Array, floor: Real | None, rows: int, columns: int) -> int:
    """It stops once the answer is known. A bias is added on every live tile, so only whether it is dead matters."""
    final = LIVE | HIDDEN
    if floor is not None:
        final = LIVE
        if _over_warp(_element_state(block[0, uint32(min(lane(), columns - 1))], floor)) & LIVE:
            return LIVE
    state = 0
    for top in range(0, rows, STRIP_ROWS):
        for left in range(0, columns, WARP):
            column, own = uint32(min(left + lane(), columns - 1)), 0
            for row in range(STRIP_ROWS):  # all these loads are in flight together
                own |= _element_state(block[uint32(min(int32(top + row), int32(rows - 1))), column], floor)
            state |= _over_warp(own)
            if state & final == final:
                return final
    return state


@inline
def _element_state(element: Real, floor: Real | None) -> int:
    if floor is None:
        return LIVE if widened(element) else HIDDEN  # a bias compiles this too, and a float16 has no truth value
    return HIDDEN if widened(element) <= floor else LIVE


@inline
def _over_warp(state: int) -> int:
    is_live, is_hidden = (cuda.any_sync(EVERY_LANE, state & LIVE), cuda.any_sync(EVERY_LANE, state & HIDDEN))
    return (LIVE if is_live else 0) | (HIDDEN if is_hidden else 0)
