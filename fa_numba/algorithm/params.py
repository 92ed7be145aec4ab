"""A call's options as kernels receive them. This file imports no Numba, so a cached kernel launches without it.

An option that is off is `None`, and Numba then compiles none of its code. Everything else is a run-time value.
"""

from __future__ import annotations

from typing import Any, NamedTuple

Array = Any  # a Tensor while planning, and an array inside a kernel
Real = Any  # float32, or float64 in a float64 call
FLAG_PARTS = 8  # of `KeyOffsets.flags`. They are bytes, and are read as one word
LIVE, HIDDEN = 1, 2  # the bits of a tile's state: some score may take part, and some score may not
QUERIES, KEYS = "queries", "keys"
SCALE_BLOCK = 128  # tokens, to which a sequence's scales of `hardware.pairs` are padded
SUMMED_APART = 128  # features, without tensor cores. One float32 sum of 512 products would miss the accuracy rule


class Divisor(NamedTuple):
    """A number that is divided by with a multiplication and a shift. A GPU's division takes twenty dependent steps."""

    value: int
    multiplier: Any  # uint32
    shift: int


class Sequences(NamedTuple):
    """Where the queries, or the keys, of each sequence lie along the token axis."""

    tokens: int
    offsets: Array | None  # of packed sequences
    lengths: Array | None  # of padded sequences
    skipped_up_to: tuple[int, ...] = ()  # a sequence with up to this many tokens is left to another kernel


class KvCache(NamedTuple):
    """Which tokens of a KV cache each sequence has. An option that is off is an empty array."""

    seqlens: Any  # the tokens held before the call: an array, or one uint64 for all
    appended: int  # negative for as many as a sequence has queries
    positions: int  # that the queries may reach: those of the rotary tables, if there are any
    batch_idx: Array
    slot_count: int
    leftpad: Array
    scales: tuple[Any, ...]  # of k and v, if they are FP8: each is (key head,), or the bits of a float64


class PagedKv(NamedTuple):
    """k or v, stored in pages."""

    pool: Array  # (page, head, row, feature)
    table: Array  # (sequence, page)
    size: Divisor  # of a page


class KeyLists(NamedTuple):
    """The blocks of keys that each query has chosen. Laid end to end, a list's blocks have `slots` places for keys."""

    entries: Array  # (batch, key head, token, entry)
    block: Divisor  # keys for each entry
    slots: int


class Rotation(NamedTuple):
    """The tables of rotary embedding. Without it, they have no pairs."""

    cos: Array  # (position, pair)
    sin: Array
    interleaved: int


class ProblemShape(NamedTuple):
    """The sequences, the heads and the window of a call."""

    sequences: int
    heads: int
    group: int  # query heads for each key head
    queries: Sequences
    keys: Sequences
    left: int  # an open side of the window is wider than any sequence
    right: int
    bottom_right: int  # 1 or 0
    splits: Divisor  # of each mainloop. The schedule then has so many heads for each real one
    cache: Any = ()  # a `KvCache`. Unlike None, () takes up no parameter


class BlockSparsity(NamedTuple):
    """A block mask, or the states of a dense array's blocks."""

    live: Array  # (batch, head, query block, key block)
    queries: Divisor  # in a block
    keys: Divisor


class Bias(NamedTuple):
    values: Array  # (batch, head, query, key)
    floor: Real  # a value at or under this masks
    axes: Any = ()  # on tensor cores, a `runtime.constants.constant`: which of QUERIES and KEYS it varies along
    tangent: Any = ()  # on dual numbers, one array like `values`, or none for zero


SHARED_DROPOUT = 2**32 - 1  # as an origin's first sequence: every head of every sequence drops what the first does


class Dropout(NamedTuple):
    seed: Any  # a uint64, or an array of one integer
    threshold: int  # an entry is dropped when its 16 random bits are under this
    scale: Real  # 1 / (1 - p)
    origin: Any = None  # see `Problem.dropout_origin`; held as the seed is


class Traced(NamedTuple):
    """What is known of a user's function when a kernel compiles."""

    graph: Any  # a `tracing.graph.Graph`
    precision: str  # of its floats
    rounding: str  # "exact", "fused" or "approximate": see `NodeEmitter`
    has_aligned_queries: bool = False  # whether it reads a table by blocks, and query i is known to be at position i


class UserFunction(NamedTuple):
    """A `score_mod` or a `mask_mod`."""

    traced: Any  # a `runtime.constants.constant` that holds a `Traced`
    arguments: tuple[Any, ...]  # arrays and the bits of numbers, in the order of `graph.arguments`
    gradients: tuple[Array | None, ...] = ()  # float64 sums for the wanted ones, in the kernel that adds to them


class MaskSummaries(NamedTuple):
    """A `mask_mod`, and the extremes of its one-sided parts as (sequence, head, tile, part and end)."""

    mask_mod: UserFunction
    queries: Array
    keys: Array
    tile: tuple[int, int]  # queries, keys


class ScoreMods(NamedTuple):
    """The parameters of the score pipeline."""

    scale: Real | None  # None where the softmax applies it
    softcap: Real | None = None
    bias: Bias | None = None
    mask: Array | None = None  # (batch, head, query, key). For a tensor-core kernel, its bits: see `array_tiles`
    blocks: BlockSparsity | None = None
    sinks: Array | None = None  # (head,)
    dropout: Dropout | None = None
    score_mod: UserFunction | None = None  # it includes ALiBi
    mask_mod: UserFunction | None = None


def has_mods_besides(mods: Any, *names: str) -> bool:
    """Whether any other field of a `ScoreMods` is on. Shortcuts name what they allow, so a new field gets none."""
    return any(getattr(mods, name) is not None for name in ScoreMods._fields if name not in names)


class TileSchedule(NamedTuple):
    """The order of a kernel's work tiles. There is one for each tile of rows in each head of each sequence.

    Heads go in L2 groups, whose data fits the L2 cache together. Within a group, they take turns tile by tile.
    """

    work_tiles: int
    heads: int
    batches: int  # 1 for packed sequences
    tiles: int  # in one head
    l2_group: int  # heads
    last_l2_group: int  # its first head. It takes all the rest, and is larger so that the blocks end together
    backwards: int  # 1 to take a head's last tile first
    batch_first: int  # 1 to take a head in every batch entry before the next head
    # A tuple of one array, if a kernel has listed the tiles of packed sequences. Its first row counts them, and each
    # further one has a tile's sequence and first row. `work_tiles` and `tiles` are then only upper bounds.
    table: tuple[Array, ...] = ()


class DualArray(NamedTuple):
    value: Array
    tangent: Array  # it has no features if it is zero


class PairedArray(NamedTuple):
    """A float32 array as `hardware.pairs`."""

    pairs: Array
    scales: Array  # (batch, head, token)


class RowTangents(NamedTuple):
    """The tangents that a forward kernel on dual numbers reads and writes besides those of its tiles."""

    sinks: Array | None
    lse: Array  # has no tokens if nobody wants it


class KeyOffsets(NamedTuple):
    """What `key_offsets` needs to keep the keys' mean out of dQ."""

    flags: Array  # (sequence, head, part): whether that part of the keys has a large mean. If empty, all count as set
    sums: Array  # (batch, head, token, 2), in float64


class Statistics(NamedTuple):
    """The LSE and D of each query, as (batch, head, row). Each sequence is padded to whole query blocks."""

    lse: Array  # in base 2 for 16-bit inputs. It is +inf in a row that sees no key, so that P is zero there
    delta: Array  # D = dO · O - dLSE
    query_block: int
    offsets: KeyOffsets | None = None
