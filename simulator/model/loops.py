"""Loops over blocks. Each iteration is a scope for its tiles. When counting, a few iterations stand for the rest."""

from collections.abc import Generator, Iterator
from enum import Enum, auto
from itertools import chain, islice
from typing import Any

import numpy as np

from simulator.errors import ScheduleError, TooLarge
from simulator.model.blocks import Band, Block, count_blocks
from simulator.model.memory import Cost, Memory
from simulator.model.trace import Trace

MAX_STEPS = 2_000_000
_WARM_UP = 3  # iterations of a loop that may cost more or less than its later ones
_FEW_BLOCKS = 8  # executing this many is quicker than sampling them


class ExecutionMode(Enum):
    EVERY_TILE = auto()
    EXTRAPOLATE = auto()  # executes iterations until their cost is predictable, and adds the rest without executing
    PROBE = auto()  # executes two iterations of each loop: the peak is right, and the counts are not


class Loops:
    def __init__(self, memory: Memory, mode: ExecutionMode, trace: Trace | None) -> None:
        self._memory, self._mode, self._trace = memory, mode, trace
        self._executed = 0
        self._irregular = 0  # iterations so far whose cost their neighbours did not predict
        self.open: list[Block] = []  # outermost first
        self.passes = 0  # top-level loops so far

    def over(
        self, length: int, size: int, numbers: list[range] | None = None, axis: int | None = None
    ) -> Iterator[Block]:
        """Cuts `length` into blocks of `size`, and yields those with the given numbers, by default all."""
        numbers = [range(count_blocks(length, size))] if numbers is None else [run for run in numbers if run]
        self.passes += not self.open
        if self._trace:
            self._trace.begin_loop(len(self.open), length, size, axis)
        if self._mode is not ExecutionMode.EXTRAPOLATE:
            for number in islice(chain(*numbers), 2 if self._mode is ExecutionMode.PROBE else None):
                yield from self._step(Block(number, size, length))
            return
        last = numbers[-1][-1] if numbers else -1
        ends_ragged = (last + 1) * size > length
        if ends_ragged:
            numbers[-1] = numbers[-1][:-1]
        yield from self._whole_blocks(numbers, size, length)
        if ends_ragged:
            yield from self._measured_step(Block(last, size, length))

    def _whole_blocks(self, numbers: list[range], size: int, length: int) -> Iterator[Block]:
        left, previous_cost = sum(map(len, numbers)), None
        for done, number in enumerate(chain(*numbers), 1):
            block, executed_before, left = Block(number, size, length), self._executed, left - 1
            cost: Cost | None = yield from self._measured_step(block)
            rest = range(number + 1, number + 1 + left)  # the true numbers, unless a block mask has left gaps
            if block._depends_on_position:
                cost = None
            elif block._bands:
                if len(block._bands) == len(numbers) == 1 and left > _FEW_BLOCKS:
                    yield from self._sampled_blocks(rest, size, length, *block._bands)
                    return
                cost = None
            # An iteration that costs nothing but its step may be collecting the blocks in a list, and needs them all.
            elif cost and cost == previous_cost and len(cost) > 1:
                self._memory.tally.update({key: spent * left for key, spent in cost.items()})
                self._record(slice(rest.start, rest.stop), cost)
                return
            previous_cost = cost
            if done >= _WARM_UP:  # expect every other iteration to be executed too, and to take as long
                self._irregular += done > _WARM_UP
                require_steps(self._executed + (self._executed - executed_before) * left)

    def _sampled_blocks(self, rest: range, size: int, length: int, band: Band) -> Iterator[Block]:
        """Counts outer blocks whose inner loops differ in length, as under a causal mask or a block mask.

        An iteration's cost should be linear in the number of inner steps. Samples give the line and test it. If they
        are not all on it, every block is executed.
        """
        require_steps(len(rest))
        numbers = np.arange(rest.start, rest.stop)
        steps, ends_ragged = band.steps(numbers * size, (numbers + 1) * size)
        kinds = 2 * np.minimum(steps, _WARM_UP + 1) + ends_ragged
        for kind in np.flatnonzero(np.bincount(kinds)):
            members = np.flatnonzero(kinds == kind)
            samples = sorted({*members[:2], members[len(members) // 2], *members[_extremes(steps[members])]})
            measured, predictable = [], True
            for sample in samples:
                block = Block(rest[sample], size, length)
                measured.append((int(steps[sample]), (yield from self._measured_step(block))))
                predictable &= block._bands == {band} and not block._depends_on_position
            others = np.delete(members, np.searchsorted(members, samples))
            if predictable and (line := _line_through(measured)):
                total_steps = int(steps[others].sum())
                self._memory.tally.update({key: a * len(others) + b * total_steps for key, (a, b) in line.items()})
                if self._trace:
                    self._record(numbers[others], {key: a + float(b) * steps[others] for key, (a, b) in line.items()})
            else:
                for other in others:
                    yield from self._measured_step(Block(rest[other], size, length))

    def _measured_step(self, block: Block) -> Generator[Block, None, Cost]:
        """Executes one iteration, and returns what it added to the tally."""
        before, irregular_before = dict(self._memory.tally), self._irregular
        yield from self._step(block)
        if block._bands and self._irregular > irregular_before:  # which inner steps it had matters, not only how many
            block._depends_on_position = True
        self._irregular += block._depends_on_position or bool(block._bands)
        cost = {key: spent for key, total in self._memory.tally.items() if (spent := total - before.get(key, 0))}
        self._record(block._number, cost)
        return cost

    def _step(self, block: Block) -> Iterator[Block]:
        self._executed += 1
        self._memory.tally["steps"] += 1
        require_steps(self._executed)
        depth = self._memory.open_scope()
        self.open.append(block)
        try:
            yield block
            if not block._active:
                raise ScheduleError("the machine's loops must nest: they cannot be zipped or resumed")
        finally:  # also reached by a `break` in the schedule
            if block._active:
                while block._active:
                    self.open.pop()._active = False
                self._memory.close_scope(depth)

    def _record(self, numbers: Any, cost: dict[Any, Any]) -> None:
        if self._trace and not self.open:
            self._trace.add_costs(numbers, cost)


def _extremes(values: np.ndarray) -> list[int]:
    return [int(values.argmin()), int(values.argmax())]


def _line_through(measured: list[tuple[int, Cost]]) -> dict[Any, tuple[int, int]] | None:
    """For each count, (a, b) such that it is a + b * steps in every sample; or None if there is no such line."""
    (fewest, low), *_, (most, high) = sorted(measured * 2, key=lambda sample: sample[0])
    line = {}
    for key in {key for _, cost in measured for key in cost}:
        slope = (high.get(key, 0) - low.get(key, 0)) // max(most - fewest, 1)
        line[key] = low.get(key, 0) - slope * fewest, slope
    fits = all(cost.get(key, 0) == a + b * steps for steps, cost in measured for key, (a, b) in line.items())
    return line if fits else None


def require_steps(steps: int) -> None:
    if steps > MAX_STEPS:
        raise TooLarge(
            f"this needs about {steps:,} steps, and the limit is {MAX_STEPS:,}. Use a smaller n, or larger blocks or "
            "SRAM. Counting without inputs or masks takes a few steps at any size"
        )
