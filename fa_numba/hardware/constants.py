"""Sizes that the hardware fixes."""

AMPERE, HOPPER = (8, 0), (9, 0)  # compute capabilities

WARP, WARPGROUP = 32, 128  # threads
WARPGROUP_WARPS = WARPGROUP // WARP
WARP_ROWS, WARPGROUP_ROWS = 16, 64  # of a matmul's result
SPAN = 64  # columns of a register tile. A lane has 16 of them in each of its rows
EVERY_LANE = 0xFFFFFFFF

CHUNK_BYTES = 16  # the widest load
SWIZZLE_BYTES = 128  # the width of a swizzle atom: see `smem`
ROW_THREADS = SWIZZLE_BYTES // CHUNK_BYTES  # that together load a row of an atom
ATOM_COLUMNS = SWIZZLE_BYTES // 2  # of 16-bit numbers
HOPPER_SHARED_BYTES = 227 * 1024  # for one block


def in_atoms(columns: int) -> int:
    """So many 16-bit columns, rounded up to whole swizzle atoms."""
    return -(-columns // ATOM_COLUMNS) * ATOM_COLUMNS
