"""The sizes and the arguments that the helper kernels and their plans share."""

from typing import Any, NamedTuple

from fa_numba.algorithm.params import Array, BlockSparsity, MaskSummaries, ProblemShape, TileSchedule
from fa_numba.hardware.constants import WARP

THREADS = 256  # in a block, for every kernel here
WARPS = THREADS // WARP
SHARE = 4  # elements that one thread of an elementwise kernel takes
PARTS = 4  # that one launch merges
KEY_MEAN_BLOCKS = 3  # on a multiprocessor; more would spill registers
SINK_ROWS = 8 * WARP  # whose terms of a sink's gradient one warp adds up
COPY_BITS = 12  # a block of the tiled copy takes 2**12 elements
PARTIAL_SPARE = 8  # floats after each row of a partial output: its row_max, its row_sum, and padding to a whole sector
LEVELS = 4  # of a tree of shared pages
MERGE_THREADS = 768  # of the merge, on a multiprocessor. Each then has 80 registers, and with fewer it spills


class Results(NamedTuple):
    """A pass's results. Each is a (batch, head, token, feature) array, and what its padding holds."""

    by_query: tuple[tuple[Any, Any], ...]
    by_key: tuple[tuple[Any, Any], ...] = ()
    sums: tuple[
        tuple[Any, Any], ...
    ] = ()  # over tokens, as one token. If they are over the batch too, it has one entry


class CopyConfig(NamedTuple):
    """One of the arrays of `copy_tokens`."""

    name: str
    source: str  # a dtype's name
    target: str
    width: int  # features, in whole swizzle atoms
    pads_scales: bool  # to `SCALE_BLOCK` for each sequence, since TMA loads those of whole tiles
    is_narrow: bool  # see `pairs.with_further_terms`


class TokenCopy(NamedTuple):
    """Its arguments. A part that is not wanted is empty."""

    schedule: TileSchedule
    source: Any  # an array, or `PagedKv`
    tokens: Array  # (batch, head, token, feature)
    scales: Array  # of `hardware.pairs`, as (batch, head, token)
    lengths: Array  # of a cache's sequences


class Listing(NamedTuple):
    """The tiles that a kernel wants listed. See `sparse_plan.tile_rules`."""

    rows: int
    columns: int
    by_keys: int
    heads: int = 1  # that share a list, which is the first one's
    halves: int = 0  # 1 if two lists serve a work tile of twice the rows


class Masks(NamedTuple):
    block_mask: BlockSparsity | None
    mask: BlockSparsity | None  # the states of its blocks
    bias: BlockSparsity | None  # likewise
    summaries: MaskSummaries | None
    unscanned_bias: int  # the state of each tile under a bias that has no states


class SharedKeys(NamedTuple):
    """What the stacks of `few_queries.find_stacks` have done for each sequence."""

    counts: Array  # (sequence,): how many of its first keys they took
    partials_at: Array  # (sequence, level, 2): where its first query's partial outputs start, and how many a query has
    partials: Array  # (head, partial output, feature)


class MergeParams(NamedTuple):
    shape: ProblemShape
    sinks: Array | None
    splits: int  # of each sequence, or 0 under stream-K
    most_queries: int  # a sequence with more is not split
    usual_queries: int  # that each sequence has blocks for. Where one has more, its blocks take several in turn
    partials: Array  # (head, query, sequence + worker, feature): an unnormalised output, its row_max and its row_sum
    sequence_workers: Array  # (sequence, 2): under stream-K, the first worker that has a split of it, and how many do
    out: Array
    lse: Array
    shared: Any = ()  # `SharedKeys`
