"""Writes the rows that lie outside every sequence, and visits no others."""

from __future__ import annotations

from typing import Any

from numba import cuda
from numba.cuda import types

from fa_numba.algorithm.params import Array, Sequences
from fa_numba.algorithm.sequences import seq_info_of
from fa_numba.backends.helpers.configs import THREADS
from fa_numba.dsl.numbers import by_type, inline, narrowed, quotient, unravel, widened
from fa_numba.hardware.warps import grid_dependency_wait
from fa_numba.runtime.program import Kernel


def build(uses_pdl: bool) -> Kernel:
    @cuda.jit
    def clear_padding(rows: Array, value: Any, seqs: Sequences, sequences: int, shares: int) -> None:
        """Fills the padding rows. Each batch entry gets `shares` blocks."""
        if uses_pdl:
            grid_dependency_wait()
        batches, heads, tokens, width = rows.shape
        batch = quotient(cuda.blockIdx.x, shares)
        start, stop = tokens_in_use(seqs, sequences, batches, batch)
        padding = tokens - (stop - start)
        first = (cuda.blockIdx.x - batch * shares) * THREADS + cuda.threadIdx.x
        for number in range(first, padding * heads * width, shares * THREADS):
            row, head, column = unravel(number, (padding, heads, width))
            token = types.int64(row) + (stop - start if row >= start else 0)
            rows[batch, head, token, column] = _filling(value, head, rows)

    return Kernel(clear_padding, THREADS, uses_pdl=uses_pdl)


@inline
def tokens_in_use(seqs: Sequences, sequences: int, batches: int, batch: int) -> tuple[int, int]:
    """The start and the stop of a batch entry's sequences: its own, or all that are packed into it."""
    first, last = seq_info_of(seqs, batch), seq_info_of(seqs, batch + sequences - batches)
    return first.start, max(first.start, last.start + last.length)


@by_type
def _filling(value: Any, head: Any, rows: Any) -> Any:
    if isinstance(value, types.Array):
        return lambda value, head, rows: narrowed(widened(value[head]), rows)
    return lambda value, head, rows: value
