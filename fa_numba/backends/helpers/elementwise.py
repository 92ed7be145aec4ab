"""Kernels that fill, copy and add arrays, and that draw dropout's seed and mask."""

from __future__ import annotations

from typing import Any

from numba import cuda, int64
from numba.cuda import types

from fa_numba.algorithm.dropout import keeps, philox, philox_state, seed_value
from fa_numba.algorithm.params import Array, Dropout
from fa_numba.backends.helpers.configs import COPY_BITS, SHARE, THREADS
from fa_numba.backends.helpers.thread_indices import own_element
from fa_numba.dsl.numbers import by_type, inline, int32, narrowed, uint32, uint64, unravel, widened
from fa_numba.hardware.clock import clocks
from fa_numba.hardware.constants import WARP
from fa_numba.hardware.elements import Element
from fa_numba.hardware.gmem import as_word, load_vector
from fa_numba.hardware.warps import grid_dependency_wait
from fa_numba.runtime.program import Kernel

_THREAD_BITS = THREADS.bit_length() - 1


def build_fill() -> Kernel:
    @cuda.jit
    def fill(target: Array, value: int) -> None:
        for turn in range(SHARE):
            if own_element(turn) < target.size:
                target[unravel(own_element(turn), target.shape)] = value

    return Kernel(fill, THREADS)


def build_copy() -> Kernel:
    @cuda.jit
    def copy(target: Array, source: Array) -> None:
        held = cuda.local.array(SHARE, source.dtype)  # all the loads are in flight before the first store
        for turn in range(SHARE):
            held[turn] = source[unravel(min(own_element(turn), target.size - 1), target.shape)]
        for turn in range(SHARE):
            if own_element(turn) < target.size:
                target[unravel(min(own_element(turn), target.size - 1), target.shape)] = _converted(held[turn], target)

    return Kernel(copy, THREADS)


def build_tiled_copy() -> Kernel:
    turns, padded = 2**COPY_BITS // THREADS, 2**COPY_BITS * 5 // 4  # so that a column meets no bank twice

    @inline
    def own_part(array: Array, down: int, across: int, column_bits: int) -> tuple[Any, ...]:
        """A thread's first row and column in a tile, its rows' step count, and the first's index."""
        row, column = int32(cuda.threadIdx.x >> column_bits), int32(cuda.threadIdx.x & ~(-1 << column_bits))
        corner = int64(down) << COPY_BITS - column_bits, int64(across) << column_bits
        step_bits, rows = _THREAD_BITS - column_bits, array.shape[2] - corner[0] - row
        count = int32(min(rows - 1 >> step_bits, turns) + 1) if corner[1] + column < array.shape[3] else int32(0)
        return row, column, int32(1 << step_bits), count, (uint64(corner[0] + row), uint64(corner[1] + column))

    @cuda.jit
    def tiled_copy(target: Array, source: Array, grid: tuple[int, ...], column_bits: int, is_transposed: int) -> None:
        """A block takes a tile of the last two axes, which are swapped in the source if it `is_transposed`."""
        tile, held = cuda.shared.array(padded, source.dtype), cuda.local.array(turns, source.dtype)
        (first, second, down, across), width = unravel(cuda.blockIdx.x, grid), int32((1 << column_bits) + 1)
        at = (across, down, int32(COPY_BITS - column_bits)) if is_transposed else (down, across, column_bits)
        row, column, step, count, (top, left) = own_part(source, *at)
        row_stride, column_stride = (int32(1), width) if is_transposed else (width, int32(1))
        for turn in range(turns):  # all the loads are in flight before the first store
            if turn < count:
                held[turn] = source[first, second, top + uint64(turn * step), left]
        for turn in range(turns):
            tile[uint32((row + turn * step) * row_stride + column * column_stride)] = held[turn]
        cuda.syncthreads()
        row, column, step, count, (top, left) = own_part(target, down, across, column_bits)
        for turn in range(turns):
            if turn < count:
                value = tile[uint32((row + turn * step) * width + column)]
                target[first, second, top + uint64(turn * step), left] = _converted(value, target)

    return Kernel(tiled_copy, THREADS, resident_blocks=4)


def build_add_heads(element_name: str, uses_pdl: bool) -> Kernel:
    element = Element(element_name)
    count = 8 // element.nbytes  # in a word

    @cuda.jit
    def add_heads(target: Array, source: Array, run: int) -> None:
        if uses_pdl:
            grid_dependency_wait()
        number = cuda.blockIdx.x * THREADS + cuda.threadIdx.x  # one word each, since small targets have long runs
        if number < target.size:
            batch, head, token, word = index = unravel(number, target.shape)
            total = load_vector(source, (batch, head * run, token, count * word), count)
            for part in range(1, run):
                total = total + load_vector(source, (batch, head * run + part, token, count * word), count)
            target[index] = as_word(total.rounded(element))

    return Kernel(add_heads, THREADS, uses_pdl=uses_pdl)


@by_type
def _converted(element: Any, target: Any) -> Any:
    has_floats = any(isinstance(kind, types.Float) or kind == types.uint16 for kind in (element, target.dtype))
    if has_floats and element != target.dtype:
        return lambda element, target: narrowed(widened(element), target)
    return lambda element, target: element


def build_seed() -> Kernel:
    @cuda.jit
    def draw_seed(seed: Array, entropy: int) -> None:
        if cuda.threadIdx.x == 0:
            nanoseconds, cycles = clocks()
            high, low = philox(uint32(entropy >> uint64(32)) ^ uint32(nanoseconds), uint32(entropy) ^ uint32(cycles), 0)
            seed[0] = uint64(high) << uint64(32) | uint64(low)

    return Kernel(draw_seed, WARP)


def build_mask() -> Kernel:
    @cuda.jit
    def dropout_mask(mask: Array, dropout: Dropout) -> None:
        for turn in range(SHARE):
            if own_element(turn) < mask.size:
                sequence, head, i, j = unravel(own_element(turn), mask.shape)
                rng = philox_state(seed_value(dropout.seed), int32(sequence), int32(head))
                mask[sequence, head, i, j] = keeps(rng, dropout.threshold, int32(i), int32(j))

    return Kernel(dropout_mask, THREADS)
