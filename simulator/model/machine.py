"""The machine that a schedule programs: HBM, an SRAM of M words, and transfers between them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from simulator.errors import ScheduleError, TooLarge
from simulator.model.blocks import KEYS, QUERIES, Band, Block, active, count_blocks
from simulator.model.inputs import input_shape, input_values
from simulator.model.loops import ExecutionMode, Loops
from simulator.model.memory import Allocation, Memory
from simulator.model.problem import Problem, whole_number
from simulator.model.tile import Shape, Tile, resident_values
from simulator.model.trace import Trace

MAX_MASKED_SPLITS = 1024


class Tiling(NamedTuple):
    """Block sizes as (query rows, key rows), for outer loops (resident) and for inner loops (streamed)."""

    resident: tuple[int, int]
    streamed: tuple[int, int]


class Visit(NamedTuple):
    """One tile of the score matrix, reached in the top-level loop numbered `loop`."""

    loop: int
    queries: slice
    keys: slice


@dataclass(eq=False)
class Tensor:
    """An array in HBM. It can only be loaded from and stored to."""

    name: str
    shape: tuple[int, ...]
    _allocation: Allocation = field(repr=False)
    _values: Any = field(repr=False)
    _zeroed: bool = field(default=False, repr=False)


class Machine:
    """The argument of a schedule. Tiles and tensors made in a loop's iteration are freed at its end."""

    def __init__(
        self,
        problem: Problem,
        tiling: Tiling,
        mode: ExecutionMode,
        *,
        enforce: bool,
        inputs: dict[str, np.ndarray] | None = None,
        visits: list[Visit] | None = None,
        trace: Trace | None = None,
    ) -> None:
        self.n, self.n_k, self.d, self.d_v = problem.n, problem.n_k, problem.d, problem.d_v
        self.sram, self.splits = problem.sram, problem.splits
        self.scale = problem.d**-0.5
        self.key_rows = tiling.streamed[KEYS]
        self._problem, self._tiling, self._inputs, self._visits = problem, tiling, inputs, visits
        self._memory = Memory(problem.sram if enforce else None, computes=inputs is not None)
        self._loops, self._trace = Loops(self._memory, mode, trace), trace
        self._memory.on_allocation = trace.note_occupancy if trace and trace.occupancy else None
        self._given: dict[str, Tensor] = {}
        self._allocated: dict[str, Tensor] = {}
        self._first_tile: tuple[int, int] | None = None

    # HBM

    def inputs(self, *names: str) -> tuple[Tensor, ...]:
        """Tensors already in HBM: q, k, v and dout, and a forward pass's out, lse, row_max, row_sum and probs."""
        for name in names:
            if name not in self._given:
                shape = input_shape(name, self._problem)
                values = None if self._inputs is None else input_values(name, self._problem, self._inputs)
                allocation = self._memory.allocate(self._memory.hbm, math.prod(shape), scoped=False)
                self._given[name] = Tensor(name, shape, allocation, values)
        return tuple(self._given[name] for name in names)

    def allocate(self, name: str, *shape: int, zeroed: bool = False) -> Tensor:
        """A new tensor of one, two or three axes. It holds NaN until stored to, so a missing store shows.

        A `zeroed` one starts at 0 with no traffic, like an accumulator whose first addition a kernel makes as a store.
        """
        if not isinstance(name, str) or not name.isidentifier():
            raise ScheduleError(f"a tensor's name must be an identifier, such as 'out', got {name!r}")
        if name in self._given or (name in self._allocated and self._allocated[name]._allocation.held):
            raise ScheduleError(f"HBM already holds a tensor named {name!r}")
        if not 1 <= len(shape) <= 3:
            raise ScheduleError(f"{name} must have one, two or three axes, got shape {shape}")
        shape = tuple(whole_number(f"an axis of {name}", size) for size in shape)
        allocation = self._memory.allocate(self._memory.hbm, math.prod(shape))
        values = np.full(shape, 0.0 if zeroed else np.nan) if self._memory.computes else None
        self._allocated[name] = Tensor(name, shape, allocation, values, zeroed)
        return self._allocated[name]

    # Transfers

    def load(self, tensor: Tensor, *blocks: Block) -> Tile:
        """Copies one block per leading axis into SRAM. Axes left out come whole; a 1-D tensor gives a column."""
        shape, region = _locate(tensor, blocks)
        self._memory.tally["reads", tensor.name] += shape[0] * shape[1]
        if self._trace:
            self._trace.add_transfer("load", tensor, blocks, self._loops.open)
        allocation = self._memory.allocate(self._memory.sram, shape[0] * shape[1], loaded=True)
        return Tile(self._memory, shape, None if region is None else region.copy(), allocation)

    def store(self, tile: Tile, tensor: Tensor, *blocks: Block, add: bool = False) -> None:
        """Copies a tile to HBM. With `add`, HBM adds it to what is there, as for a GPU's atomics: still one write."""
        values = resident_values(tile)
        shape, region = _locate(tensor, blocks)
        if shape != tile.shape:
            raise ScheduleError(f"cannot store a tile of shape {tile.shape} in a {shape} part of {tensor.name}")
        self._memory.tally["writes", tensor.name] += shape[0] * shape[1]
        if self._trace:
            self._trace.add_transfer("add" if add else "store", tensor, blocks, self._loops.open)
        if region is not None:
            region[...] = region + values if add else values

    # SRAM

    def tile(self, rows: int, columns: int = 1, fill: float = 0.0) -> Tile:
        """A new tile, made on chip."""
        shape = whole_number("rows", rows), whole_number("columns", columns)
        return Tile(self._memory, shape, np.full(shape, float(fill)) if self._memory.computes else None)

    def free(self, *held: Tile | Tensor) -> None:
        """Frees tiles or tensors before their iteration ends."""
        for item in held:
            if not isinstance(item, Tile | Tensor):
                raise ScheduleError(f"only tiles and tensors can be freed, not a {type(item).__name__}")
            item._allocation.release()

    def mask(self, scores: Tile, queries: Block, keys: Block) -> None:
        """Sets the scores that are not visible to minus infinity. Masks take no room and no traffic."""
        values = resident_values(scores)
        if scores.shape != (len(active(queries)), len(active(keys))):
            raise ScheduleError(f"scores of shape {scores.shape} are not {len(queries)} queries by {len(keys)} keys")
        if values is not None and not self._problem.mask.hides_nothing:
            values[~self._problem.mask.visible(queries._span, keys._span)] = -np.inf

    # Loops

    def query_blocks(self, keys: Block | None = None, *, skip: bool = True, rows: int | None = None) -> Iterator[Block]:
        """Loops over the resident blocks of queries; or, given a block of keys, the streamed blocks that see any of it.

        `rows` sets the size of this loop's blocks, in place of the block rule.
        """
        return self._blocks_along(QUERIES, keys, skip, None, rows)

    def key_blocks(
        self, queries: Block | None = None, *, skip: bool = True, within: Block | None = None, rows: int | None = None
    ) -> Iterator[Block]:
        """As `query_blocks`, for keys. `within` keeps the blocks that start in that range of keys."""
        return self._blocks_along(KEYS, queries, skip, within, rows)

    def blocks(self, length: int, size: int) -> Iterator[Block]:
        """Any other loop: `length` rows or columns, `size` at a time."""
        return self._loops.over(whole_number("length", length), whole_number("size", size))

    def _blocks_along(
        self, axis: int, outer: Block | None, skip: bool, within: Block | None, rows: int | None
    ) -> Iterator[Block]:
        mask, sizes = self._problem.mask, self._tiling.resident if outer is None else self._tiling.streamed
        length, size = mask.shape[axis], sizes[axis] if rows is None else whole_number("rows", rows)
        allowed = range(count_blocks(length, size))
        if within is not None:
            allowed = allowed[count_blocks(active(within)._span.start, size) : count_blocks(within._span.stop, size)]
            self._note_split(within, length, size, outer)
        if outer is None:
            return _inside(within, self._loops.over(length, size, [allowed], axis))

        if active(outer)._length != mask.shape[1 - axis]:
            raise ScheduleError("key_blocks takes a block of queries, and query_blocks a block of keys")
        tile = (outer._size, size) if axis == KEYS else (size, outer._size)
        self._first_tile = self._first_tile or tile
        offsets, grid = (mask.offsets_along(axis), mask.grid_for(tile)) if skip else ((None, None), None)
        band = Band(length, size, *offsets, allowed, grid, axis)
        if self._trace:
            self._trace.set_band(band)
        if band.varies:
            outer._bands.add(band)
        blocks = _inside(within, self._loops.over(length, size, band.numbers(outer._span), axis))
        return blocks if self._visits is None else self._recording_visits(blocks, axis, outer, self._visits)

    def _note_split(self, split: Block, length: int, size: int, outer: Block | None) -> None:
        """Splits that hold whole blocks cost the same, unless a mask tells them apart. Then each is executed."""
        is_masked = not self._problem.mask.hides_nothing
        if is_masked or split._size % size or split._length != length:
            split._mark_position_read()
        splits = count_blocks(split._length, split._size)
        if is_masked and splits > MAX_MASKED_SPLITS and outer is not None and outer._size < outer._length:
            raise TooLarge(f"this has {splits:,} splits, and under a mask the limit is {MAX_MASKED_SPLITS:,}")

    def _recording_visits(
        self, blocks: Iterator[Block], axis: int, outer: Block, visits: list[Visit]
    ) -> Iterator[Block]:
        for block in blocks:
            queries, keys = (outer, block) if axis == KEYS else (block, outer)
            visits.append(Visit(self._loops.passes, queries._span, keys._span))
            yield block


def _inside(split: Block | None, blocks: Iterator[Block]) -> Iterator[Block]:
    for block in blocks:
        block._within = split
        yield block


def _locate(tensor: Tensor, blocks: tuple[Block, ...]) -> tuple[Shape, Any]:
    """The shape of the part that the blocks select, and a 2-D view of it if the tensor has values."""
    if not isinstance(tensor, Tensor):
        raise ScheduleError(f"expected a tensor in HBM, got a {type(tensor).__name__}")
    if not tensor._allocation.held:
        raise ScheduleError(f"{tensor.name} is no longer in HBM: it was freed, or the iteration that made it has ended")
    sizes, values = list(tensor.shape), tensor._values
    if len(blocks) > len(sizes):
        raise ScheduleError(f"{tensor.name} has shape {tensor.shape}, so it cannot take {len(blocks)} blocks")
    if len(sizes) == 3:  # a stack, with one matrix for each block of some loop
        if not blocks or count_blocks(active(blocks[0])._length, blocks[0]._size) != sizes[0]:
            raise ScheduleError(f"{tensor.name} needs first a block from a loop of {sizes[0]}, to choose its matrix")
        values = None if values is None else values[blocks[0]._number]
        sizes, blocks = sizes[1:], blocks[1:]
    for axis, block in enumerate(blocks):
        if active(block)._length != sizes[axis]:
            raise ScheduleError(f"a block cut from {block._length} does not index {tensor.name}'s {sizes[axis]}")
        sizes[axis] = len(block)
    shape = sizes[0], sizes[1] if len(sizes) == 2 else 1
    if values is None:
        return shape, None
    region = values[tuple(block._span for block in blocks)]
    return shape, region if region.ndim == 2 else region[:, None]
