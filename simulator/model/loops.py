"""Loops over blocks. An iteration is a scope for its tiles, and a run of like iterations is counted in one step."""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import chain, islice

from simulator.errors import ScheduleError, TooLarge
from simulator.model.memory import Memory

MAX_STEPS = 2_000_000


class ExecutionMode(Enum):
    EVERY_TILE = auto()
    RUNS = auto()  # once two like tiles in a row cost the same, the rest are charged without being executed
    PROBE = auto()  # two tiles of each loop: enough for the peak, and the counts mean nothing


class Block:
    """Consecutive rows or columns, valid during its iteration. `len(block)` is how many."""

    __slots__ = ("_active", "_length", "_located", "_number", "_size", "_span")

    def __init__(self, number: int, size: int, length: int) -> None:
        self._number = number
        self._size = size
        self._length = length
        self._span = slice(number * size, min((number + 1) * size, length))
        self._active = True
        self._located = False

    def __len__(self) -> int:
        return self._span.stop - self._span.start

    @property
    def start(self) -> int:
        # What a schedule does with a position may differ from tile to tile, so this one cannot stand for others.
        self._located = True
        return self._span.start

    @property
    def stop(self) -> int:
        return self.start + len(self)

    def __repr__(self) -> str:
        return f"<Block {self.start}:{self.stop}>"


def active(block: object) -> Block:
    if not isinstance(block, Block):
        raise ScheduleError(f"expected a block from one of the machine's loops, got {block!r}")
    if not block._active:
        raise ScheduleError("a block was used after its iteration: loop over the blocks directly, not over a list")
    return block


def count_blocks(length: int, size: int) -> int:
    return -(-length // size)


class Loops:
    def __init__(self, memory: Memory, mode: ExecutionMode) -> None:
        self._memory = memory
        self._pace = mode
        self._open: list[Block] = []
        self._executed = 0
        self.outermost = 0  # how many top-level loops have begun

    def over(self, length: int, size: int, numbers: list[range] | None = None) -> Iterator[Block]:
        """Cuts `length` into blocks of `size`, and yields those with the given numbers, by default all."""
        numbers = [range(count_blocks(length, size))] if numbers is None else [run for run in numbers if run]
        self.outermost += not self._open
        total = sum(map(len, numbers))
        if self._pace is ExecutionMode.PROBE:
            for number in islice(chain(*numbers), 2):
                yield from self._step(Block(number, size, length))
            return
        ends_ragged = bool(numbers) and (numbers[-1][-1] + 1) * size > length
        yield from self._like_blocks(chain(*numbers), total - ends_ragged, size, length)
        if ends_ragged:
            yield from self._step(Block(numbers[-1][-1], size, length))

    def _like_blocks(self, numbers: Iterator[int], count: int, size: int, length: int) -> Iterator[Block]:
        tally = self._memory.tally
        previous_cost = None
        for done, number in enumerate(islice(numbers, count), 1):
            block = Block(number, size, length)
            before, executed_before = dict(tally), self._executed
            yield from self._step(block)
            if self._pace is ExecutionMode.EVERY_TILE:
                continue
            cost = None
            if not block._located:
                cost = {key: spent for key, total in tally.items() if (spent := total - before.get(key, 0))}
                # An iteration that costs nothing but its step may be gathering the blocks, and needs them all.
                if cost == previous_cost and len(cost) > 1:
                    for key, spent in cost.items():
                        tally[key] += spent * (count - done)
                    return
            previous_cost = cost
            if done > 2:  # no run has formed, so expect the rest to take as long as this one
                require_steps(self._executed + (self._executed - executed_before) * (count - done))

    def _step(self, block: Block) -> Iterator[Block]:
        self._executed += 1
        self._memory.tally["steps"] += 1
        require_steps(self._executed)
        depth = self._memory.open_scope()
        self._open.append(block)
        try:
            yield block
            if not block._active:
                raise ScheduleError("the machine's loops must nest: they cannot be zipped or resumed")
        finally:  # also reached by a `break` in the schedule
            if block._active:
                while block._active:
                    self._open.pop()._active = False
                self._memory.close_scope(depth)


def require_steps(steps: int) -> None:
    if steps > MAX_STEPS:
        raise TooLarge(
            f"this needs about {steps:,} steps, and the limit is {MAX_STEPS:,}. Use a smaller n, or larger blocks or "
            "SRAM. Counting without inputs or masks takes a few steps at any size"
        )
