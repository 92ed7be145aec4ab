"""Blocks of rows, and the range of them that a mask leaves to an inner loop."""

from typing import Any, NamedTuple

import numpy as np

from simulator.errors import ScheduleError

QUERIES, KEYS = 0, 1  # the axes of the score matrix


class Band(NamedTuple):
    """The blocks that an inner loop visits, as a function of the outer block's rows.

    Outer row r needs the inner rows from r + behind to r + ahead. None leaves a side open. A block mask may
    leave gaps in that range.
    """

    length: int
    size: int
    behind: int | None
    ahead: int | None
    allowed: range  # block numbers
    grid: Any = None  # a `BlockGrid`
    axis: int = KEYS  # of the inner loop

    @property
    def varies(self) -> bool:
        return self.behind is not None or self.ahead is not None or self.grid is not None

    def bounds(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """The first block's number and one past the last, for outer rows start:stop. Takes numbers or arrays."""
        low = 0 * start if self.behind is None else np.maximum(start + self.behind, 0)
        high = 0 * stop + self.length if self.ahead is None else np.minimum(stop + self.ahead, self.length)
        first = np.maximum(low // self.size, self.allowed.start)
        end = np.minimum(count_blocks(high, self.size), self.allowed.stop)
        return first, np.where(low < high, np.maximum(first, end), first)

    def numbers(self, rows: slice) -> list[range]:
        """The blocks that these outer rows visit."""
        among = range(*self.bounds(rows.start, rows.stop)) if self.varies else self.allowed
        return [among] if self.grid is None else self.grid.live_tiles(self.axis, rows, self.size, among)

    def steps(self, start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For outer blocks in rising order, how many blocks each visits, and whether the last of those is ragged."""
        first, end = self.bounds(start, stop)
        edges = np.stack([first, end, end - 1])
        if self.grid is not None:
            edges = self.grid.live_tiles_before(self.axis, start, stop, self.size, self.allowed, edges)
        return edges[1] - edges[0], (end * self.size > self.length) & (edges[1] > edges[2])


class Block:
    """Consecutive rows or columns, valid during one iteration of a loop. `len(block)` is how many."""

    __slots__ = ("_active", "_bands", "_depends_on_position", "_length", "_number", "_size", "_span", "_within")

    def __init__(self, number: int, size: int, length: int) -> None:
        self._number = number
        self._size = size
        self._length = length
        self._span = slice(number * size, min((number + 1) * size, length))
        self._active = True
        self._depends_on_position = False  # if so, this iteration's cost says nothing about the others'
        self._bands: set[Band] = set()  # of its inner loops, if they vary
        self._within: Block | None = None  # a block whose position decides this one's

    def __len__(self) -> int:
        return self._span.stop - self._span.start

    def _mark_position_read(self) -> None:
        self._depends_on_position = True
        if self._within is not None:
            self._within._mark_position_read()

    @property
    def start(self) -> int:
        self._mark_position_read()
        return self._span.start

    @property
    def stop(self) -> int:
        return self.start + len(self)

    def __repr__(self) -> str:
        return f"<Block {self.start}:{self.stop}>"


def active(block: object) -> Block:
    """Returns its argument, after checking that it is a block whose iteration has not ended."""
    if not isinstance(block, Block):
        raise ScheduleError(f"expected a block from one of the machine's loops, got {block!r}")
    if not block._active:
        raise ScheduleError("a block was used after its iteration: loop over the blocks directly, not over a list")
    return block


def count_blocks(length: Any, size: int) -> Any:
    return -(-length // size)
