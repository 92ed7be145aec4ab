"""Scans a dense mask or bias, and gives each block of it a state. A warp takes one block."""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.params import Array, Real
from fa_numba.backends.helpers.configs import HIDDEN, LIVE, STRIP_ROWS, THREADS
from fa_numba.backends.helpers.thread_indices import lane, own_warp
from fa_numba.dsl.numbers import inline, int32, quotient, uint32, unravel, widened
from fa_numba.hardware.constants import CHUNK_BYTES, EVERY_LANE, WARP
from fa_numba.hardware.gmem import load_chunk
from fa_numba.hardware.warps import grid_dependency_wait
from fa_numba.runtime.program import Kernel

_CHUNKS_IN_FLIGHT = 4  # for each lane


def build(uses_pdl: bool) -> Kernel:
    @cuda.jit
    def scan_blocks(
        states: Array,
        values: Array,
        floor: Real | None,
        size: tuple[int, int],
        diagonals: tuple[int, int],
        in_chunks: int,
    ) -> None:
        """`floor` is the bias's, and None for a mask. A block outside the window's `diagonals` is not read.

        `in_chunks` says that the rows are bytes, and can be read 16 at a time.
        """
        if uses_pdl:
            grid_dependency_wait()
        if own_warp() >= states.size:
            return
        batch, head, row_block, column_block = index = unravel(own_warp(), states.shape)
        top, left = int32(int32(row_block) * size[0]), int32(int32(column_block) * size[1])
        rows, columns = int32(min(size[0], values.shape[2] - top)), int32(min(size[1], values.shape[3] - left))
        state = HIDDEN
        if left + columns - 1 - top >= diagonals[0] and left - (top + rows - 1) <= diagonals[1]:
            state = _state_of(values[batch, head, top:, left:], floor, rows, columns, in_chunks)
        if lane() == 0:
            states[index] = state

    return Kernel(scan_blocks, THREADS, uses_pdl=uses_pdl)


@inline
def _state_of(block: Array, floor: Real | None, rows: int, columns: int, in_chunks: int) -> int:
    """A block's state, read only until it is known. Of a bias, only whether it hides the whole block matters."""
    final = LIVE | HIDDEN if floor is None else LIVE
    state = _over_warp(_element_state(block[0, uint32(min(lane(), columns - 1))], floor))
    if state & final == final:
        return final
    if in_chunks and columns % CHUNK_BYTES == 0:
        return _state_of_chunks(block, rows, quotient(columns, CHUNK_BYTES))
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
def _state_of_chunks(block: Array, rows: int, in_row: int) -> int:
    state, count = 0, int32(rows * in_row)
    for first in range(0, count, _CHUNKS_IN_FLIGHT * WARP):
        any_bits = zero_bytes = uint32(0)
        for turn in range(_CHUNKS_IN_FLIGHT):
            chunk = min(int32(first + turn * WARP + lane()), int32(count - 1))
            row = quotient(chunk, in_row)
            for word in load_chunk(block, (row, (chunk - row * in_row) * CHUNK_BYTES), row < rows):
                any_bits = uint32(any_bits | word)
                zero_bytes = uint32(zero_bytes | (word - 0x01010101) & ~word & 0x80808080)  # not 0 if a byte is
        state |= _over_warp((LIVE if any_bits else 0) | (HIDDEN if zero_bytes else 0))
        if state == LIVE | HIDDEN:
            break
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
