"""The short kernels before and after the backward pass's main one. Each block takes one granule of queries."""

from __future__ import annotations

import math

from numba import cuda

from fa_numba.algorithm.numbers import LOG2_E, float32, inline, int32, uint32
from fa_numba.algorithm.routes import Tokens
from fa_numba.algorithm.rules import Array, Geometry, Order, Real, Statistics
from fa_numba.algorithm.sequences import Head, head_of
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.algorithm.work_order import job_at
from fa_numba.backends.hopper.call import Source
from fa_numba.backends.hopper.roles import store_rows
from fa_numba.backends.hopper.shapes import dq_share
from fa_numba.hardware.copy_engine import publish_writes
from fa_numba.hardware.memory import dot_of_words, load_eight, read_fragment, store_four_zeros, sum_over_lanes
from fa_numba.hardware.rings import Layout, SharedMemory
from fa_numba.hardware.shared import SharedTile
from fa_numba.hardware.warps import WARPGROUP, await_earlier_kernels
from fa_numba.runtime.program import Kernel

_THREADS = 2 * WARPGROUP
_HUGE = 2.0**20  # from here on, the rounding of the LSE could make a recomputed P overflow


def build_statistics(element: str, d_v: int, granule: int) -> Kernel:
    """Write each query's LSE and D, and zero whatever the main kernel adds to."""
    lanes = 1 << (d_v // 8 - 1).bit_length()  # that share a row, eight features each

    @cuda.jit
    def hopper_statistics(geometry: Geometry, order: Order, statistics: Statistics, sums: Array, inputs: Array) -> None:
        out, dout, lse, dlse = inputs
        await_earlier_kernels()
        head, first_row = _granule(geometry, order, granule)
        if first_row >= head.queries.length:
            return
        batch, number, first = first_statistic(statistics, geometry, head)
        _zero_rows(sums, (batch, number, first + first_row), granule)
        feature = int32(uint32(cuda.threadIdx.x) % lanes * 8)
        for start in range(0, granule, _THREADS // lanes):
            own = int32(start + uint32(cuda.threadIdx.x) // lanes)
            live = (own < granule) & (first_row + own < head.queries.length)
            token = uint32(batch), uint32(number), uint32(head.queries.start + first_row + own)
            a = load_eight(out, (*token, feature), live & (feature < out.shape[3]))
            b = load_eight(dout, (*token, feature), live & (feature < out.shape[3]))
            log_sum = lse[token] if live else float32(-math.inf)
            delta = sum_over_lanes(dot_of_words(a, b, element), lanes)
            if feature == 0 and own < granule:
                row, sees = (token[0], token[1], uint32(first + first_row + own)), log_sum != -math.inf
                statistics.lse[row] = _as_exponent(log_sum) if sees else math.inf
                statistics.delta[row] = delta - _gradient_at(dlse, token) if sees else 0

    return Kernel(hopper_statistics, _THREADS, resident_blocks=6, starts_early=True)


def build_dq(element: str, d: int, granule: int) -> Kernel:
    """Turn the fused kernel's sums, which are transposed and in register order, into rows of dQ."""
    queries = dq_share(d, granule)
    by_features = queries == granule
    memory = SharedMemory()
    layout = Layout(memory.tiles(SharedTile.of(element, granule, d), 1))

    @cuda.jit
    def hopper_dq(
        geometry: Geometry, order: Order, statistics: Statistics, sums: Array, scale: Real, dq: Source
    ) -> None:
        tile = layout.open().next()
        await_earlier_kernels()
        head, row = _granule(geometry, order, granule)
        if row >= head.queries.length:
            return
        batch, number, first = first_statistic(statistics, geometry, head)
        group = cuda.threadIdx.x >> 7
        fragment = read_fragment(sums, (batch, number, first + row + group * (granule // 2)), queries)
        share = tile.panel(group) if by_features else tile.row_block(group, queries)
        share.T.write((fragment * scale).rounded(element))
        publish_writes()
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            store_rows(tile, dq, Tokens(head.queries, number), row)

    return Kernel(hopper_dq, _THREADS, memory.nbytes, resident_blocks=4, starts_early=True)


@inline
def _granule(geometry: Geometry, order: Order, granule: int) -> tuple[Head, int]:
    """Last to first: what the main kernel touches first, and what it touched last, is then still in the L2 cache."""
    job = job_at(order, geometry.queries, geometry.sequences, order.jobs - 1 - cuda.blockIdx.x, granule)
    return head_of(geometry, job.sequence, job.head), job.row


@inline
def _zero_rows(sums: Array | None, index: tuple[int, int, int], rows: int) -> None:
    if sums is not None:
        for position in range(4 * cuda.threadIdx.x, rows * sums.shape[3], 4 * _THREADS):
            store_four_zeros(sums, (*index, position))


@inline
def _as_exponent(lse: Real) -> Real:
    exponent = lse * float32(LOG2_E)
    return exponent + abs(exponent) * float32(2 / _HUGE) if abs(exponent) > _HUGE else exponent


@inline
def _gradient_at(dlse: Array | None, token: tuple[int, int, int]) -> Real:
    if dlse is None:
        return float32(0)
    return float32(dlse[token])
