"""Cuts a rank's scores into blocks, each an ordinary attention call, and leaves out those that are hidden."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

from fa_numba.integrations.distributed.shards import chunks_of

_ALL = slice(None)


class Block(NamedTuple):
    """Some of this rank's queries against some of the keys that it holds in a step."""

    queries: slice
    keys: slice
    options: dict[str, Any]  # that say which of its scores are visible
    origin: tuple[int, int, int] = (0, 0, 0)  # what its b, p and j lack of those in the whole sequence
    has_sinks: bool = False  # as the first block has, which covers every query


Schedule = dict[int, list[Block]]  # the steps in which a rank has work


def whole_shards(rank: int, ranks: int, n_q: int, *, causal: bool) -> Schedule:
    """One block in each step, for calls with no mask, or a causal one over as many keys as queries."""
    schedule, half = {0: [Block(_ALL, _ALL, {"causal": causal}, has_sinks=True)]}, n_q // 2
    for step in range(1, ranks):
        # An earlier rank's first chunk precedes both of ours, and its second follows both. A later rank's two chunks
        # lie between ours.
        queries, keys = (_ALL, slice(half)) if step <= rank else (slice(half, None), _ALL)
        schedule[step] = [Block(queries, keys, {}) if causal else Block(_ALL, _ALL, {})]
    return schedule


class Visibility(NamedTuple):
    """Which scores of the whole sequence are visible. A sequence that is not packed counts as one document."""

    offsets_q: list[int]
    offsets_k: list[int]
    causal: bool
    window: tuple[int | None, int | None]
    align: str
    may_see: Callable[[int, range, range], bool]  # whether `mask_mod` may keep a score, given a document, p and j


def chunk_pairs(rank: int, ranks: int, n_q: int, n_k: int, visibility: Visibility) -> Schedule:
    """The blocks of each chunk of queries against each chunk of keys, for shards of `n_q` queries and `n_k` keys."""
    own = chunks_of(rank, ranks, ranks * n_q)
    in_use = sum(len(range(chunk.start, min(chunk.stop, visibility.offsets_q[-1]))) for chunk in own)
    # With no keys, this gives each row its sink. Rows after the last document are padding, and add to no gradient.
    padding = {"seqlens_q": [in_use]} if in_use < n_q else {}
    schedule = {0: [Block(_ALL, slice(0), padding, has_sinks=True)]}
    for step in range(ranks):
        theirs = chunks_of((rank - step) % ranks, ranks, ranks * n_k)
        for queries, keys in product(_placed(own), _placed(theirs)):
            for block in _blocks_of(queries, keys, visibility):
                schedule.setdefault(step, []).append(block)
    return schedule


class _Chunk(NamedTuple):
    start: int  # in the whole sequence
    stop: int
    place: int  # where it starts in its shard

    def in_shard(self, start: int, stop: int) -> slice:
        return slice(start - self.start + self.place, stop - self.start + self.place)


def _placed(chunks: tuple[range, range]) -> list[_Chunk]:
    return [_Chunk(chunk.start, chunk.stop, number * len(chunk)) for number, chunk in enumerate(chunks)]


def _blocks_of(queries: _Chunk, keys: _Chunk, visibility: Visibility) -> Iterator[Block]:
    """Of the documents that reach both chunks, only the first and the last can be cut. The rest are one packed call."""
    offsets_q, offsets_k = visibility.offsets_q, visibility.offsets_k
    first = max(bisect_right(offsets_q, queries.start), bisect_right(offsets_k, keys.start)) - 1
    last = min(bisect_left(offsets_q, queries.stop), bisect_left(offsets_k, keys.stop), len(offsets_q) - 1) - 1
    if first > last:
        return
    for document in sorted({first, last}):
        if block := _cut_document(document, queries, keys, visibility):
            yield block
    inner_q, inner_k = offsets_q[first + 1 : last + 1], offsets_k[first + 1 : last + 1]
    if inner_q and inner_q[0] < inner_q[-1] and inner_k[0] < inner_k[-1]:
        options = {"causal": visibility.causal, "window": visibility.window, "align": visibility.align}
        options["cu_seqlens_q"], options["cu_seqlens_k"] = ([n - each[0] for n in each] for each in (inner_q, inner_k))
        rows, columns = queries.in_shard(inner_q[0], inner_q[-1]), keys.in_shard(inner_k[0], inner_k[-1])
        yield Block(rows, columns, options, (first + 1, 0, 0))


def _cut_document(document: int, queries: _Chunk, keys: _Chunk, visibility: Visibility) -> Block | None:
    """The part of a document that lies in both chunks, without the queries and keys that its window hides wholly."""
    (q_start, q_stop), (k_start, k_stop) = (offsets[document : document + 2] for offsets in visibility[:2])
    q_zero = q_start if visibility.align == "top_left" else q_stop - (k_stop - k_start)  # the query whose p is 0
    p = range(max(queries.start, q_start) - q_zero, min(queries.stop, q_stop) - q_zero)
    j = range(max(keys.start, k_start) - k_start, min(keys.stop, k_stop) - k_start)
    sides: list[Any] = [math.inf if side is None else side for side in visibility.window]
    left, right = sides[0], 0 if visibility.causal else sides[1]
    p, j = (
        range(max(p.start, j.start - right), min(p.stop, j.stop + left)),
        range(max(j.start, p.start - left), min(j.stop, p.stop + right)),
    )
    if not (p and j and visibility.may_see(document, p, j)):
        return None
    # The first query now sees the first key, so neither side is negative. A side that hides nothing is left open.
    left, right = left - (p.start - j.start), right + (p.start - j.start)
    window = left if left < len(p) - 1 else None, right if 0 < right < len(j) - 1 else None
    rows = queries.in_shard(q_zero + p.start, q_zero + p.stop)
    columns = keys.in_shard(k_start + j.start, k_start + j.stop)
    options = {"causal": right == 0, "window": window, "align": "top_left"}
    return Block(rows, columns, options, (document, p.start, j.start))
