"""Which keys a query sees, element by element and tile by tile."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from simulator.model.blocks import KEYS, QUERIES, count_blocks

_RANDOM_GRID_SIDE = 64


@dataclass(frozen=True, eq=False)
class BlockGrid:
    live: np.ndarray
    block_size: tuple[int, int]

    def live_tiles(self, axis: int, rows: slice, size: int, among: range) -> list[range]:
        """The numbers of the tiles of `size` along `axis` that share a live block with `rows` of the other axis."""
        across, along = self.block_size[1 - axis], self.block_size[axis]
        grid = self.live if axis == KEYS else self.live.T
        live = grid[rows.start // across : count_blocks(rows.stop, across)].any(axis=0)
        edges = np.flatnonzero(np.diff(live, prepend=False, append=False)) * along
        first, runs = among.start, []
        for start, stop in edges.reshape(-1, 2).tolist():
            runs.append(range(max(first, start // size), min(among.stop, count_blocks(stop, size))))
            first = max(first, runs[-1].stop)  # a tile that spans two runs is visited once
        return runs

    def live_tiles_before(
        self, axis: int, start: np.ndarray, stop: np.ndarray, size: int, among: range, numbers: np.ndarray
    ) -> np.ndarray:
        """How many of the `live_tiles` of rows `start[n]:stop[n]` come before each of `numbers[:, n]`."""
        across, counts = self.block_size[1 - axis], np.zeros_like(numbers)
        changes = np.flatnonzero(np.diff(start // across) | np.diff(count_blocks(stop, across))) + 1
        for first, last in pairwise([0, *changes.tolist(), len(start)]):  # these rows meet the same blocks
            if runs := [run for run in self.live_tiles(axis, slice(start[first], stop[first]), size, among) if run]:
                edges = [edge for run in runs for edge in (run.start, run.stop)]
                totals = np.cumsum([count for run in runs for count in (0, len(run))])
                counts[:, first:last] = np.interp(numbers[:, first:last], edges, totals)
        return counts


@dataclass(frozen=True)
class Mask:
    """Key j is visible to query i if `lowest <= j - i <= highest` and its block of the grid is live."""

    shape: tuple[int, int]
    lowest: int | None = None
    highest: int | None = None
    grid: BlockGrid | None = None
    density: float = 1.0  # under 1, a random grid is generated for each loop's tile size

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
        return self.grid if self.density == 1 else _random_grid(self.shape, tile, self.density)

    def offsets_along(self, axis: int) -> tuple[int | None, int | None]:
        """The least and greatest offset from a row of the other axis to the rows along `axis` that it meets."""
        if axis == KEYS:
            return self.lowest, self.highest
        return None if self.highest is None else -self.highest, None if self.lowest is None else -self.lowest


@lru_cache(maxsize=8)
def _random_grid(shape: tuple[int, int], tile: tuple[int, int], density: float) -> BlockGrid:
    """A scattered, repeatable pattern whose blocks are whole tiles, as the paper's Proposition 4 assumes."""
    height, width = (size * count_blocks(n, size * _RANDOM_GRID_SIDE) for n, size in zip(shape, tile, strict=True))
    rows, columns = count_blocks(shape[QUERIES], height), count_blocks(shape[KEYS], width)
    # A shuffled cyclic band: all rows and columns get nearly the same share, so ragged edges do not bias it.
    shuffle = np.random.RandomState(0).permutation  # the generator whose stream NumPy has frozen
    phase = (shuffle(rows)[:, None] * columns + shuffle(columns) * rows) % (rows * columns)
    live = np.zeros(rows * columns, bool)
    live[np.argsort(phase, axis=None, kind="stable")[: round(density * live.size)]] = True
    return BlockGrid(live.reshape(rows, columns), (height, width))
