"""Which keys a query sees, element by element and tile by tile."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from simulator.model.loops import count_blocks

QUERIES, KEYS = 0, 1  # the axes of the score matrix
_DRAWN_GRID_SIDE = 64


@dataclass(frozen=True, eq=False)
class BlockGrid:
    live: np.ndarray
    block_size: tuple[int, int]


@dataclass(frozen=True)
class Mask:
    """Key j is visible to query i if `lowest <= j - i <= highest` and its block of the grid is live."""

    shape: tuple[int, int]
    lowest: int | None = None
    highest: int | None = None
    grid: BlockGrid | None = None
    density: float = 1.0  # under 1, a grid is drawn to match the tiles of whichever loop asks

    @property
    def hides_nothing(self) -> bool:
        return self.lowest is None and self.highest is None and self.grid is None and self.density == 1

    def visible(self, queries: slice, keys: slice) -> np.ndarray:
        i, j = np.arange(queries.start, queries.stop)[:, None], np.arange(keys.start, keys.stop)
        seen = np.ones((len(i), len(j)), bool)
        if self.lowest is not None:
            seen &= j - i >= self.lowest
        if self.highest is not None:
            seen &= j - i <= self.highest
        if self.grid is not None:
            seen &= self.grid.live[i // self.grid.block_size[QUERIES], j // self.grid.block_size[KEYS]]
        return seen

    def grid_for(self, tile: tuple[int, int]) -> BlockGrid | None:
        return self.grid if self.density == 1 else _draw_grid(self.shape, tile, self.density)

    def tiles_along(self, axis: int, start: int, stop: int, tile: tuple[int, int]) -> list[range]:
        """The numbers of the tiles along `axis` that rows start:stop of the other axis have to visit."""
        behind, ahead = self.lowest, self.highest
        if axis == QUERIES:
            behind, ahead = (None if offset is None else -offset for offset in (ahead, behind))
        first = 0 if behind is None else max(0, start + behind)
        end = self.shape[axis] if ahead is None else min(self.shape[axis], stop + ahead)
        if first >= end:
            return []
        size = tile[axis]
        first, end = first // size, count_blocks(end, size)
        grid = self.grid_for(tile)
        if grid is None:
            return [range(first, end)]

        across, along = grid.block_size[1 - axis], grid.block_size[axis]
        rows = grid.live if axis == KEYS else grid.live.T
        live = rows[start // across : count_blocks(stop, across)].any(axis=0)
        edges = np.flatnonzero(np.diff(live, prepend=False, append=False)) * along
        runs = []
        for run_start, run_stop in edges.reshape(-1, 2).tolist():
            runs.append(range(max(first, run_start // size), min(end, count_blocks(run_stop, size))))
            first = max(first, runs[-1].stop)  # a tile that spans two runs is visited once
        return runs


@lru_cache(maxsize=8)
def _draw_grid(shape: tuple[int, int], tile: tuple[int, int], density: float) -> BlockGrid:
    """A scattered, repeatable pattern whose blocks are whole tiles, as the paper's Proposition 4 assumes."""
    height, width = (size * count_blocks(n, size * _DRAWN_GRID_SIDE) for n, size in zip(shape, tile, strict=True))
    rows, columns = count_blocks(shape[QUERIES], height), count_blocks(shape[KEYS], width)
    # A shuffled cyclic band: all rows and columns get nearly the same share, so ragged edges do not bias it.
    shuffle = np.random.RandomState(0).permutation  # the generator whose stream NumPy has frozen
    phase = (shuffle(rows)[:, None] * columns + shuffle(columns) * rows) % (rows * columns)
    live = np.zeros(rows * columns, bool)
    live[np.argsort(phase, axis=None, kind="stable")[: round(density * live.size)]] = True
    return BlockGrid(live.reshape(rows, columns), (height, width))
