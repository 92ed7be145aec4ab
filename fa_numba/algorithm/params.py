"""A call's options as kernels receive them. This file needs no Numba, so a cached kernel launches without it.

An option that is off is `None`, and Numba then compiles none of its code. All else is a run-time value.
"""

from __future__ import annotations

from typing import Any, NamedTuple

Array = Any  # a Tensor while planning, and an array inside a kernel
Real = Any  # float32, or float64 in a float64 call


class Divisor(NamedTuple):
    """Dividing by it takes a multiplication and a shift, where a GPU's division takes twenty dependent steps."""

    value: int
    multiplier: Any  # uint32
    shift: int


class Sequences(NamedTuple):
    """Where the queries, or the keys, of each sequence lie along the token axis."""

    tokens: int
    offsets: Array | None  # packed
    lengths: Array | None  # padded
    skipped: tuple[int, ...] = ()  # a sequence with up to this many tokens seems to have none: another kernel takes it


class KvCache(NamedTuple):
    """Says which tokens of a KV cache each sequence has. An option that is off is an empty array."""

    seqlens: Any  # the tokens held before the call: an array, or a uint64 for all
    appended: int  # negative for as many as a sequence has queries
    batch_idx: Array
    slot_count: int
    leftpad: Array


class PagedKv(NamedTuple):
    """Stands for k or v."""

    pool: Array  # (page, head, row, feature)
    table: Array  # (sequence, page)
    size: Divisor  # of a page


class Rotation(NamedTuple):
    cos: Array  # (position, pair). Without rotary embedding there are no pairs
    sin: Array
    interleaved: int


class ProblemShape(NamedTuple):
    sequences: int
    heads: int
    group: int  # query heads for each key head
    queries: Sequences
    keys: Sequences
    left: int  # an open side of the window is wider than any sequence
    right: int
    bottom_right: int  # 1 or 0
    cache: Any = ()  # `Cached`. Unlike None, () takes up no parameter


class BlockSparsity(NamedTuple):
    live: Array  # (batch, head, query block, key block)
    queries: int  # in a block
    keys: int


class Bias(NamedTuple):
    values: Array  # (batch, head, query, key)
    floor: Real  # a value at or under this masks


class Dropout(NamedTuple):
    seed: Any  # a uint64, or an array of one integer
    threshold: int  # an entry is dropped when its 16 random bits are under this
    scale: Real  # 1 / (1 - p)


class ScoreMods(NamedTuple):
    """The pieces of the score pipeline, in the order in which they act."""

    scale: Real
    softcap: Real | None
    alibi_slopes: Array | None  # (batch, head)
    bias: Bias | None
    mask: Array | None  # (batch, head, query, key)
    blocks: BlockSparsity | None
    sinks: Array | None  # (head,)
    dropout: Dropout | None


class TileSchedule(NamedTuple):
    """Numbers the jobs of a kernel: one for each tile of rows in each head of each sequence."""

    work_tiles: int
    heads: int
    batches: int  # 1 for packed sequences
    tiles: int  # in one head
    l2_group: int  # heads that take turns, tile by tile, while their data stays in the L2 cache
    last_l2_group: int  # its first head; it takes all the rest, and is larger so that the blocks end together
    backwards: int  # 1 to take a head's last tile first
    batch_first: int  # 1 to take a head in every batch entry before the next head


class Statistics(NamedTuple):
    """What the backward pass knows of each query, as (batch, head, row). Each sequence is padded to whole granules."""

    lse: Array  # for 16-bit inputs, as an exponent of two; plus infinity in a row that sees nothing, so its P is zero
    delta: Array  # D = dO · O - dLSE
    query_block: int
