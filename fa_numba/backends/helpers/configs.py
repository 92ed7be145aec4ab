"""The sizes that the helper kernels and their plans share."""

from fa_numba.hardware.constants import WARP

THREADS = 256  # in a block, for every kernel here
WARPS = THREADS // WARP
SHARE = 4  # elements that one thread of an elementwise kernel takes
PARTS = 4  # that one launch merges
STRIP_ROWS = 16  # of a dense mask, that a warp reads at once
LIVE, HIDDEN = 1, 2  # the bits of a tile's state: some score may take part, and some score may not
