"""Merges attention over disjoint sets of keys: out = Σ exp(lse_p - lse) out_p. A warp takes one row."""

from __future__ import annotations

import math

from numba import cuda

from fa_numba.algorithm.params import Array
from fa_numba.algorithm.scalar_softmax import reciprocal, weight
from fa_numba.backends.helpers.configs import PARTS, THREADS
from fa_numba.backends.helpers.thread_indices import lane, own_row
from fa_numba.dsl.numbers import narrowed, widened
from fa_numba.hardware.constants import WARP
from fa_numba.runtime.program import Kernel


def build() -> Kernel:
    @cuda.jit
    def merge(
        out: Array,
        lse: Array | None,
        outs: tuple[Array, ...],
        lses: tuple[Array, ...],
        count: int,
        carried_out: Array,
        carried_lse: Array,
        has_carry: int,
        is_last: int,
    ) -> None:
        exists, row = own_row(out)
        if not exists:
            return
        real = carried_lse.dtype.type
        logs = cuda.local.array(PARTS, carried_lse.dtype)
        largest = carried_log = carried_lse[row] if has_carry else real(-math.inf)
        for part in range(PARTS):
            logs[part] = widened(lses[part][row]) if part < count else real(-math.inf)
            largest = max(largest, logs[part])
        weights = cuda.local.array(PARTS, carried_lse.dtype)
        total = carried_weight = weight(carried_log, largest)
        for part in range(PARTS):
            weights[part] = weight(logs[part], largest)
            total += weights[part]
        cuda.syncwarp()  # every lane has read the carry, which lane 0 replaces

        for column in range(lane(), out.shape[3], WARP):
            # An empty part is skipped rather than weighted by zero, as it may hold NaN.
            merged = carried_weight * carried_out[row][column] if carried_log != -math.inf else real(0)
            for part in range(PARTS):
                if logs[part] != -math.inf:
                    merged += weights[part] * widened(outs[part][row][column])
            if is_last:
                out[row][column] = narrowed(merged * reciprocal(total), out)
            else:
                carried_out[row][column] = merged * reciprocal(total)
        if lane() == 0:
            if not is_last:
                carried_lse[row] = largest + math.log(total)
            elif lse is not None:
                lse[row] = largest + math.log(total)

    return Kernel(merge, THREADS)
