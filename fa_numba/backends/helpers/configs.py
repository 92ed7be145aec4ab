"""The sizes and the arguments that the helper kernels and their plans share."""

from typing import Any, NamedTuple

from fa_numba.algorithm.params import Array, ProblemShape
from fa_numba.hardware.constants import WARP

THREADS = 256  # in a block, for every kernel here
WARPS = THREADS // WARP
SHARE = 4  # elements that one thread of an elementwise kernel takes
PARTS = 4  # that one launch merges
KEY_MEAN_BLOCKS = 3  # on a multiprocessor; more would spill registers
STRIP_ROWS = 16  # of a dense mask, that a warp reads at once
LIVE, HIDDEN = 1, 2  # the bits of a tile's state: some score may take part, and some score may not
PARTIAL_SPARE = 8  # floats after each row of a partial output: its row_max, its row_sum, and padding to a whole sector
MERGE_THREADS = 768  # of the merge, on a multiprocessor. Each then has 80 registers, and with fewer it spills


class Results(NamedTuple):
    """A pass's results. Each is a (batch, head, token, feature) array, and what its padding holds."""

    by_query: tuple[tuple[Any, Any], ...]
    by_key: tuple[tuple[Any, Any], ...] = ()
    sums: tuple[
        tuple[Any, Any], ...
    ] = ()  # over tokens, as one token. If they are over the batch too, it has one entry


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
