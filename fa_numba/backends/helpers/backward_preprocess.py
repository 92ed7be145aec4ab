"""The kernel before a tensor-core backward pass. It writes each query's LSE and D, and zeroes what dQ is summed with.

A thread block takes one query block.
"""

from __future__ import annotations

import math

from numba import cuda

from fa_numba.algorithm.params import Array, ProblemShape, Real, Statistics, TileSchedule
from fa_numba.algorithm.scheduler import query_block_at
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.backends.helpers.configs import THREADS
from fa_numba.dsl.numbers import LOG2_E, cast_like, float32, inline, int32, uint32
from fa_numba.hardware.constants import CHUNK_BYTES, WARP
from fa_numba.hardware.elements import Element
from fa_numba.hardware.gmem import dot_of_words, load_chunk, store_four_zeros
from fa_numba.hardware.warps import grid_dependency_wait, sum_over_lanes
from fa_numba.runtime.program import Kernel

# By bits. From here on, the rounding of the LSE could make a recomputed P overflow.
HUGE_LSE = {32: 2.0**20, 64: 2.0**49}


def build(element_name: str, d_v: int, query_block: int, uses_pdl: bool) -> Kernel:
    element = Element(element_name)
    chunk = CHUNK_BYTES // element.nbytes
    lanes = min(WARP, 1 << (d_v // chunk - 1).bit_length())  # that share a row, a chunk each
    bits = element.sum_type.bitwidth
    huge, sums_in_chunk = HUGE_LSE[bits], 8 * CHUNK_BYTES // bits
    factor = 1.0 if element.is_wide else LOG2_E  # see `Statistics`

    @cuda.jit
    def row_statistics(
        shape: ProblemShape, schedule: TileSchedule, statistics: Statistics, inputs: Array, sums: Array
    ) -> None:
        out, dout, lse, dlse = inputs
        if uses_pdl:
            grid_dependency_wait()
        head, first_row = query_block_at(schedule, shape, cuda.blockIdx.x, query_block)
        if first_row >= head.queries.length:
            return
        batch, number, first = first_statistic(statistics, shape, head)
        _zero_rows(sums, (batch, number, first + first_row), query_block, sums_in_chunk)
        own_feature = int32(uint32(cuda.threadIdx.x) % lanes * chunk)
        for start in range(0, query_block, THREADS // lanes):
            own = int32(start + uint32(cuda.threadIdx.x) // lanes)
            live = (own < query_block) & (first_row + own < head.queries.length)
            token = uint32(batch), uint32(number), uint32(head.queries.start + first_row + own)
            log_sum, dot = lse[token] if live else float32(-math.inf), float32(0)
            for skipped in range(0, d_v, lanes * chunk):
                feature = int32(own_feature + skipped)
                a = load_chunk(out, (*token, feature), live & (feature < out.shape[3]))
                b = load_chunk(dout, (*token, feature), live & (feature < out.shape[3]))
                dot += dot_of_words(a, b, element)
            delta = sum_over_lanes(dot, lanes)
            if own_feature == 0 and own < query_block:
                row, sees = (token[0], token[1], uint32(first + first_row + own)), log_sum != -math.inf
                statistics.lse[row] = (
                    rounded_up_if_huge(log_sum * cast_like(factor, log_sum), huge) if sees else math.inf
                )
                statistics.delta[row] = delta - gradient_at(dlse, token) if sees else 0

    resident_blocks = 6 if uses_pdl else 4  # Turing's multiprocessors hold 1,024 threads
    return Kernel(row_statistics, THREADS, resident_blocks=resident_blocks, uses_pdl=uses_pdl)


@inline
def _zero_rows(sums: Array | None, index: tuple[int, int, int], rows: int, chunk: int) -> None:
    if sums is not None:
        for position in range(chunk * cuda.threadIdx.x, rows * sums.shape[3], chunk * THREADS):
            store_four_zeros(sums, (*index, position))


@inline
def rounded_up_if_huge(lse: Real, huge: float) -> Real:
    return lse + abs(lse) * cast_like(2 / huge, lse) if abs(lse) > huge else lse


@inline
def gradient_at(dlse: Array | None, token: tuple[int, int, int]) -> Real:
    if dlse is None:
        return float32(0)
    return dlse[token]
