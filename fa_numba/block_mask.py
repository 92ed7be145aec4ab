"""Sparsity in blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fa_numba.problem import MAX_LENGTH

_GRAIN = 16  # the side of a tensor-core fragment


def is_block_side(side: int) -> bool:
    return 0 < side <= MAX_LENGTH and side % _GRAIN == 0


@dataclass(frozen=True, eq=False, init=False)
class BlockMask:
    """Cuts the scores into blocks, of which those marked True take part.

    `blocks` is a boolean grid, `(query blocks, key blocks)`, with optional leading axes that broadcast to
    `(batch, heads)`. The last block on each side may be ragged. `block_size` is a multiple of 16, or a
    `(queries, keys)` pair of them.
    """

    blocks: Any
    block_size: tuple[int, int]

    def __init__(self, blocks: Any, block_size: int | tuple[int, int]):
        sides = tuple(block_size) if isinstance(block_size, tuple | list) else (block_size, block_size)
        if len(sides) != 2 or not all(isinstance(side, int | np.integer) for side in sides):
            raise TypeError(f"block_size must be an integer or a (queries, keys) pair of integers, not {block_size!r}")
        if not all(map(is_block_side, sides)):
            raise ValueError(
                f"block_size must be a positive multiple of {_GRAIN} under 2**29, not {block_size!r}; "
                "for a finer pattern, pass mask"
            )
        object.__setattr__(self, "blocks", blocks)
        object.__setattr__(self, "block_size", (int(sides[0]), int(sides[1])))
