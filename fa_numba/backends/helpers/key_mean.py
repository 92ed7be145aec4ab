"""The kernel that corrects dQ for an offset of the keys, as `algorithm.key_offsets` describes. Most calls have none.

A block takes a query block at a time. Any vector near its keys' mean will do, so that comes from a sample of them.
"""

from __future__ import annotations

import math

import numpy as np
from numba import cuda

from fa_numba.algorithm.key_offsets import DS, P
from fa_numba.algorithm.params import Array, KeyOffsets, ProblemShape, Real, TileSchedule
from fa_numba.algorithm.scalar_softmax import tolerance_of
from fa_numba.algorithm.scheduler import query_block_at
from fa_numba.algorithm.sequences import Head, columns_seen_by
from fa_numba.backends.helpers.configs import THREADS, WARPS
from fa_numba.backends.helpers.thread_indices import lane
from fa_numba.dsl.numbers import clamp, float32, inline, int32, narrowed, uint32, widened
from fa_numba.hardware.constants import EVERY_LANE, WARP
from fa_numba.hardware.warps import any_in_block, grid_dependency_wait, sum_over_lanes, warp_number
from fa_numba.runtime.program import Kernel

_SAMPLES = 16  # keys, for each warp
_LEAST_SHARE = float32(1 / 8)  # of the keys' squared length, that the mean must have. A smaller one is mostly noise
_TOTALS = _SEEN, _SQUARES, _DEFICIT, _TOLERANCE = 0, 1, 2, 3


def build(width: int, uses_pdl: bool) -> Kernel:
    """`width` is at least the head size."""
    turns = math.ceil(width / WARP)
    by_warp_shape, totals_shape = (WARPS, WARP * turns), (WARPS, len(_TOTALS))

    @inline
    def load_row(numbers: Array, array: Array, index: tuple[int, int, int]) -> None:
        for turn in range(turns):
            feature = uint32(lane() + WARP * turn)
            numbers[turn] = widened(array[index][feature]) if feature < array.shape[3] else float32(0)

    @inline
    def dot(a: Array, b: Array) -> Real:
        total = float32(0)
        for turn in range(turns):
            total += a[turn] * b[turn]
        return sum_over_lanes(total, WARP)

    @inline
    def correct(head: Head, row: int, rows: int, sums: Array, arrays: tuple[Array, ...], scale: Real) -> None:
        k, dv, lse, dq = arrays
        by_warp, totals = cuda.shared.array(by_warp_shape, np.float32), cuda.shared.array(totals_shape, np.float32)
        mean, key = cuda.local.array(turns, np.float32), cuda.local.array(turns, np.float32)
        own = cuda.local.array(turns, np.float32)
        warp, (start, stop) = warp_number(), columns_seen_by(head.window, row, rows)
        seen = squares = deficit = tolerance = float32(0)
        if cuda.threadIdx.x < rows:
            query = _query_index(head, row + cuda.threadIdx.x)
            deficit, tolerance = float32(sums[query][P]), tolerance_of(lse[query])
        for turn in range(turns):
            mean[turn] = 0
        for sample in range(_SAMPLES):
            j = start + (stop - start) * (2 * (warp * _SAMPLES + sample) + 1) // (2 * WARPS * _SAMPLES)
            load_row(key, k, _key_index(head, j))
            is_seen = _is_seen(dv, _key_index(head, j))
            for turn in range(turns):
                number = key[turn] if is_seen else float32(0)
                mean[turn] += number
                squares += number * number
            seen += float32(is_seen)
        for turn in range(turns):
            by_warp[warp, lane() + WARP * turn] = mean[turn]
        own_totals = seen, sum_over_lanes(squares, WARP), sum_over_lanes(deficit, WARP), sum_over_lanes(tolerance, WARP)
        if lane() == 0:
            totals[warp, _SEEN], totals[warp, _SQUARES], totals[warp, _DEFICIT], totals[warp, _TOLERANCE] = own_totals
        cuda.syncthreads()
        for turn in range(turns):
            mean[turn] = _over_warps(by_warp, lane() + WARP * turn) / _over_warps(totals, _SEEN)
        length = dot(mean, mean)
        is_large = length * _over_warps(totals, _SEEN) > _LEAST_SHARE * _over_warps(totals, _SQUARES)
        has_all_keys = abs(_over_warps(totals, _DEFICIT)) <= _over_warps(totals, _TOLERANCE)
        cuda.syncthreads()
        if not (is_large and has_all_keys):
            return
        for i in range(row + warp, row + rows, WARPS):
            query, own_key = _query_index(head, i), _key_index(head, clamp(i + head.shift, start, stop - 1))
            error = float32(sums[query][DS]) * scale
            load_row(own, dq, query)
            load_row(key, k, own_key)
            # A mask may give the row keys of another kind, such as another document's. Its own key stands for those.
            if dot(key, mean) > float32(0.5) * length or not _is_seen(dv, own_key):
                for turn in range(turns):
                    if lane() + WARP * turn < dq.shape[3]:
                        dq[query][uint32(lane() + WARP * turn)] = narrowed(own[turn] - error * mean[turn], dq)

    @cuda.jit
    def subtract_key_mean(
        shape: ProblemShape, schedule: TileSchedule, query_block: int, offsets: KeyOffsets, arrays: Array, scale: Real
    ) -> None:
        """A block has at most as many query blocks as threads. `arrays` are K, dV, the LSE and dQ."""
        if uses_pdl:
            grid_dependency_wait()
        own = min(cuda.blockIdx.x + cuda.threadIdx.x * cuda.gridDim.x, schedule.work_tiles - 1)
        if not any_in_block(_is_summed(offsets, query_block_at(schedule, shape, int32(own), query_block)[0])):
            return
        for number in range(cuda.blockIdx.x, schedule.work_tiles, cuda.gridDim.x):
            head, row = query_block_at(schedule, shape, number, query_block)
            rows = min(int32(head.queries.length - row), query_block)
            start, stop = columns_seen_by(head.window, row, rows)
            if rows > 0 and start < stop and _is_summed(offsets, head):
                correct(head, row, rows, offsets.sums, arrays, scale)

    return Kernel(subtract_key_mean, THREADS, resident_blocks=4, uses_pdl=uses_pdl)


@inline
def _is_summed(offsets: KeyOffsets, head: Head) -> bool:
    return not offsets.flags.size or offsets.flags[uint32(head.sequence), uint32(head.number)] != 0


@inline
def _is_seen(dv: Array, key: tuple[int, int, int]) -> bool:
    """Whether any query sees a key. One that a mask hides from all, such as padding, has no gradient."""
    if not dv.size:
        return True
    is_touched = False
    for feature in range(lane(), dv.shape[3], WARP):
        is_touched |= widened(dv[key][uint32(feature)]) != 0
    return cuda.any_sync(EVERY_LANE, is_touched) != 0


@inline
def _over_warps(array: Array, column: int) -> Real:
    total = float32(0)
    for warp in range(WARPS):
        total += array[warp, column]
    return total


@inline
def _query_index(head: Head, i: int) -> tuple[int, int, int]:
    return uint32(head.queries.batch), uint32(head.number), uint32(head.queries.start + i)


@inline
def _key_index(head: Head, j: int) -> tuple[int, int, int]:
    return uint32(head.keys.batch), uint32(head.kv_number), uint32(head.keys.start + j)
