"""Joins the parts of the sequences that several teams shared. A warp takes 32 features of one query of one head.

Nothing else is running, so latency is what counts: a warp asks for 32 parts at once. Each lane weighs one of those.
"""

from __future__ import annotations

import math

from numba import cuda

from fa_numba.algorithm.numbers import float32, int32, narrowed, quotient, uint32
from fa_numba.algorithm.scores import sink_of
from fa_numba.algorithm.sequences import head_of
from fa_numba.algorithm.softmax import finish_row
from fa_numba.algorithm.weights import weight
from fa_numba.backends.mma.decoding.call import DecodingCall
from fa_numba.backends.mma.decoding.shapes import MERGE_THREADS, PART_SPARE
from fa_numba.backends.mma.decoding.shares import is_served
from fa_numba.hardware.memory import dot_with_lanes, load_floats, max_over_lanes, sum_over_lanes
from fa_numba.hardware.warps import WARP, await_earlier_kernels
from fa_numba.runtime.program import Kernel


def build(width: int, starts_early: bool) -> Kernel:
    stride, blocks_a_row, width_and_one = width + PART_SPARE, math.ceil(width / MERGE_THREADS), width + 1

    @cuda.jit
    def merge_splits(call: DecodingCall) -> None:
        geometry, division, parts = call.geometry, call.division, call.parts
        row = quotient(cuda.blockIdx.x, blocks_a_row)
        query = quotient(row, geometry.heads)
        sequence = quotient(query, division.most_queries)
        number, i = uint32(row - query * geometry.heads), uint32(query - sequence * division.most_queries)
        feature = uint32((cuda.blockIdx.x - row * blocks_a_row) * MERGE_THREADS + cuda.threadIdx.x)
        if starts_early:
            await_earlier_kernels()
        head = head_of(geometry, sequence, number)
        if feature >= width or i >= head.queries.length or not is_served(division, head.queries.length):
            return
        first_team, teams = int32(sequence * division.splits), division.splits
        if division.splits == 0:
            first_team, teams = call.crews[uint32(sequence), 0], call.crews[uint32(sequence), 1]
        if teams == 1:
            return

        top, total, o = float32(-math.inf), float32(0), float32(0)
        for done in range(0, teams, WARP):
            slot, count = uint32(sequence + first_team + done), int32(teams - done)
            values = load_floats(parts, (number, i, slot, feature), stride, count)
            own = uint32(slot + min(int32(cuda.laneid), int32(count - 1)))
            reference, own_total = parts[number, i, own, width], parts[number, i, own, width_and_one]
            new_top = max(top, max_over_lanes(reference))
            alpha, share = weight(top, new_top), weight(reference, new_top) if cuda.laneid < count else float32(0)
            top, o = new_top, o * alpha + dot_with_lanes(values, share)
            total = total * alpha + sum_over_lanes(own_total * share, WARP)

        factor, lse = finish_row(top, total, sink_of(call.scoring.sinks, head, top))
        batch, token = uint32(head.queries.batch), uint32(head.queries.start + i)
        if feature < call.out.shape[3]:
            call.out[batch, number, token, feature] = narrowed(o * factor, call.out)
        if feature == 0 and call.lse.size:
            call.lse[batch, number, token] = lse

    return Kernel(merge_splits, MERGE_THREADS, starts_early=starts_early)
