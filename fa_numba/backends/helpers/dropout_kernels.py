"""Dropout's seed, and its decisions as an array."""

from __future__ import annotations

from numba import cuda

from fa_numba.algorithm.dropout import keeps, philox, philox_state, seed_value
from fa_numba.algorithm.params import Array, Dropout
from fa_numba.backends.helpers.configs import SHARE, THREADS
from fa_numba.backends.helpers.thread_indices import own_element
from fa_numba.dsl.numbers import int32, uint32, uint64, unravel
from fa_numba.hardware.clock import clocks
from fa_numba.hardware.constants import WARP
from fa_numba.runtime.program import Kernel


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
