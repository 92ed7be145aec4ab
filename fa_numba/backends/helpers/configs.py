"""The sizes and the arguments that the helper kernels and their plans share."""

from typing import Any, NamedTuple

from fa_numba.hardware.constants import WARP

THREADS = 256  # in a block, for every kernel here
WARPS = THREADS // WARP
SHARE = 4  # elements that one thread of an elementwise kernel takes
PARTS = 4  # that one launch merges
KEY_MEAN_BLOCKS = 3  # on a multiprocessor; more would spill registers
STRIP_ROWS = 16  # of a dense mask, that a warp reads at once
LIVE, HIDDEN = 1, 2  # the bits of a tile's state: some score may take part, and some score may not


class Results(NamedTuple):
    """A pass's results. Each is a (batch, head, token, feature) array, and what its padding holds."""

    by_query: tuple[tuple[Any, Any], ...]
    by_key: tuple[tuple[Any, Any], ...] = ()
    sums: tuple[
        tuple[Any, Any], ...
    ] = ()  # over tokens, as one token. If they are over the batch too, it has one entry
