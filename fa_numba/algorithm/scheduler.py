"""From a job's number to its tile of rows."""

from __future__ import annotations

from typing import NamedTuple

from fa_numba.algorithm.params import Array, Geometry, Order, Sequences
from fa_numba.algorithm.sequences import Head, Span, head_of, span_of
from fa_numba.dsl.numbers import clamp, inline, int32, quotient, uint32


class Job(NamedTuple):
    """`row` counts from the sequence's start. With lengths that vary, it may be past the sequence's end."""

    sequence: int
    head: int
    row: int


@inline
def job_at(order: Order, side: Sequences, sequences: int, number: int, rows: int) -> Job:
    """`side` is the queries or the keys, whichever are cut into tiles of `rows`."""
    first_pair = min(int32(quotient(number, order.section * order.tiles) * order.section), order.last_section)
    pairs = order.section if first_pair < order.last_section else int32(order.heads * order.batches - first_pair)
    within = int32(number - first_pair * order.tiles)
    rank = quotient(within, pairs)
    pair = int32(first_pair + within - rank * pairs)
    fastest = order.batches if order.batch_first else order.heads
    slow = quotient(pair, fastest)
    fast = int32(pair - slow * fastest)
    batch, head = (fast, slow) if order.batch_first else (slow, fast)
    tile = int32(order.tiles - 1 - rank) if order.backwards else rank
    sequence = _owner(side.offsets, side.tokens, sequences, batch, tile, rows)
    own_tile = int32(tile - first_slot(side.offsets, span_of(side, sequence), sequence, rows))
    return Job(sequence, head, int32(own_tile * rows) if own_tile >= 0 else side.tokens)


@inline
def granule_at(order: Order, geometry: Geometry, number: int, rows: int) -> tuple[Head, int]:
    """The head and the first query of a short kernel's job.

    They go last to first: what the main kernel touches first, and what it touched last, is then in the L2 cache.
    """
    job = job_at(order, geometry.queries, geometry.sequences, order.jobs - 1 - number, rows)
    return head_of(geometry, job.sequence, job.head), job.row


@inline
def first_slot(offsets: Array | None, span: Span, sequence: int, rows: int) -> int:
    """Each packed sequence starts a new tile. Leaving it a spare slot makes their numbers known without a scan."""
    if offsets is None:
        return int32(0)
    return int32(quotient(span.start, rows) + sequence)


@inline
def _owner(offsets: Array | None, tokens: int, sequences: int, batch: int, slot: int, rows: int) -> int:
    if offsets is None:
        return batch
    low, high = int32(0), int32(sequences - 1)
    while low < high:
        middle = int32(uint32(low + high + 1) >> 1)
        if int32(quotient(clamp(offsets[uint32(middle)], 0, tokens), rows) + middle) <= slot:
            low = middle
        else:
            high = int32(middle - 1)
    return low
