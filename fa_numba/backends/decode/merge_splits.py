"""Joins the parts of the sequences that several teams shared. A block takes one query of one head, a thread a feature.

Nothing else is running, so latency is what counts: a warp asks for 32 parts at once. Each lane weighs one of those.
"""

from __future__ import annotations

import math

from numba import cuda

from fa_numba.algorithm.params import Array, Real
from fa_numba.algorithm.scalar_softmax import weight
from fa_numba.algorithm.score_mods import sink_of
from fa_numba.algorithm.sequences import head_of
from fa_numba.algorithm.softmax import finish_row
from fa_numba.backends.decode.configs import PART_SPARE
from fa_numba.backends.decode.params import DecodingCall
from fa_numba.backends.decode.split_kv import is_balanced, is_served
from fa_numba.dsl.numbers import float32, inline, int32, narrowed, quotient, uint32
from fa_numba.hardware.gmem import dot_with_lanes, load_floats, max_over_lanes, sum_over_lanes
from fa_numba.hardware.warps import WARP, grid_dependency_wait
from fa_numba.runtime.program import Kernel

_RESIDENT_THREADS = 768  # each then has 80 registers, and with fewer it spills


def build(width: int, uses_pdl: bool) -> Kernel:
    stride, width_and_one = width + PART_SPARE, width + 1

    @inline
    def joined(parts: Array, first_slot: int, teams: int, feature: int) -> tuple[Real, Real, Real]:
        """The reference, the total and one feature of the unnormalised output, from one row's parts."""
        top, total, o = float32(-math.inf), float32(0), float32(0)
        for done in range(0, teams, WARP):
            slot, count = uint32(first_slot + done), int32(teams - done)
            own = parts[uint32(slot + min(int32(cuda.laneid), int32(count - 1)))]
            if uses_pdl:
                grid_dependency_wait()  # as late as can be, so that all the setting up overlaps the decoding kernel
            row_max, own_total = own[width], own[width_and_one]
            values = load_floats(parts, (slot, feature), stride, count)
            new_top = max(top, max_over_lanes(row_max))
            alpha, share = weight(top, new_top), weight(row_max, new_top) if cuda.laneid < count else float32(0)
            top, o = new_top, o * alpha + dot_with_lanes(values, share)
            total = total * alpha + sum_over_lanes(own_total * share, WARP)
        return top, total, o

    @cuda.jit
    def merge_splits(call: DecodingCall, usual_queries: int) -> None:
        """There are blocks for `usual_queries` of each sequence. Where one has more, they take several in turn."""
        shape, division = call.shape, call.division
        row, feature = cuda.blockIdx.x, uint32(cuda.threadIdx.x)
        query = quotient(row, shape.heads)
        sequence = quotient(query, usual_queries)
        number, i = uint32(row - query * shape.heads), int32(query - sequence * usual_queries)
        queries_vary = shape.queries.offsets is not None or shape.queries.lengths is not None
        if uses_pdl and (queries_vary or is_balanced(division)):
            grid_dependency_wait()
        head = head_of(shape, sequence, number)
        if not is_served(division, head.queries.length):
            return
        first_team, teams = int32(sequence * division.splits.value), division.splits.value
        if is_balanced(division):
            first_team, teams = call.crews[uint32(sequence), 0], call.crews[uint32(sequence), 1]
        while i < head.queries.length and teams > 1:
            top, total, o = joined(call.parts[number, uint32(i)], int32(sequence + first_team), teams, feature)
            factor, lse = finish_row(top, total, sink_of(call.mods.sinks, head, top))
            batch, token = uint32(head.queries.batch), uint32(head.queries.start + i)
            if feature < call.out.shape[3]:
                call.out[batch, number, token, feature] = narrowed(o * factor, call.out)
            if feature == 0 and call.lse.size:
                call.lse[batch, number, token] = lse
            i = int32(i + usual_queries)

    return Kernel(merge_splits, width, resident_blocks=_RESIDENT_THREADS // width, uses_pdl=uses_pdl)
