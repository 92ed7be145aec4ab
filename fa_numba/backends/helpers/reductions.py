"""The sums that the backward pass needs besides its matmuls. Each adds in a fixed order."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from fa_numba.algorithm.params import Array, Real, Sequences
from fa_numba.algorithm.scalar_softmax import weight
from fa_numba.algorithm.sequences import tokens_in_use
from fa_numba.backends.helpers.configs import SHARE, THREADS, WARPS
from fa_numba.backends.helpers.thread_indices import lane, own_element, own_row
from fa_numba.dsl.numbers import cast_like, inline, int32, narrowed, unravel, widened
from fa_numba.hardware.constants import EVERY_LANE, WARP
from fa_numba.runtime.program import Kernel


def build_deltas() -> Kernel:
    @cuda.jit
    def row_deltas(out: Array, dout: Array, dlse: Array | None, deltas: Array) -> None:
        exists, row = own_row(out)
        if exists:
            o, do, total = out[row], dout[row], deltas.dtype.type(0)
            for column in range(lane(), o.size, WARP):
                total += widened(o[column]) * widened(do[column])
            total = _warp_sum(total)
            if lane() == 0:
                deltas[row] = total
                if dlse is not None:
                    deltas[row] = total - widened(dlse[row])

    return Kernel(row_deltas, THREADS)


def build_sink_terms() -> Kernel:
    @cuda.jit
    def sink_terms(terms: Array, deltas: Array, lse: Array, sinks: Array, queries: Sequences, sequences: int) -> None:
        """A sink is a key with no value, so dS = P ∘ (dP - D) gives it -P D from each row."""
        for turn in range(SHARE):
            if own_element(turn) < terms.size:
                batch, head, token = row = unravel(own_element(turn), terms.shape)
                stop = tokens_in_use(queries, int32(batch) + sequences - terms.shape[0])
                p = weight(cast_like(widened(sinks[head]), lse[row]), lse[row])
                terms[row] = -p * deltas[row] if int32(token) < stop else 0

    return Kernel(sink_terms, THREADS)


def build_sum() -> Kernel:
    @cuda.jit
    def sum_to(source: Array, target: Array, summed: Any) -> None:
        """A block for each element of the target. `summed` is the shape of what that element stands for."""
        warp_totals = cuda.shared.array(WARPS, np.float64)
        a, b, c, d = unravel(cuda.blockIdx.x, target.shape)
        total = 0.0  # in float64, as there may be millions of terms
        for number in range(cuda.threadIdx.x, summed[0] * summed[1] * summed[2] * summed[3], THREADS):
            w, x, y, z = unravel(number, summed)
            total += source[a + w, b + x, c + y, d + z]
        total = _warp_sum(total)
        if lane() == 0:
            warp_totals[cuda.threadIdx.x // WARP] = total
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            for warp in range(1, WARPS):
                total += warp_totals[warp]
            target[a, b, c, d] = narrowed(total, target)

    return Kernel(sum_to, THREADS)


@inline
def _warp_sum(value: Real) -> Real:
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_xor_sync(EVERY_LANE, value, distance)
    return value
