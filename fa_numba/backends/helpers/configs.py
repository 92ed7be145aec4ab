"""The sizes that the helper kernels and their plans share."""

from fa_numba.hardware.constants import WARP

THREADS = 256  # in a block, for every kernel here
WARPS = THREADS // WARP
SHARE = 4  # elements that one thread of an elementwise kernel takes
PARTS = 4  # that one launch merges
