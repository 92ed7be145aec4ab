"""The two levels of memory: what each holds, for how long, and the tally of what has been done."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from simulator.errors import SramTooSmall

# The keys are "steps", "flops", "matmul_flops", "exponentials", "left_operand_words" (those of loaded tiles),
# ("reads", tensor) and ("writes", tensor). A loop subtracts two tallies to get the cost of an iteration.
Cost = dict[str | tuple[str, str], int]


@dataclass(slots=True)
class Level:
    """The occupancy of SRAM or of HBM, in words."""

    capacity: int | None = None
    used: int = 0
    peak: int = 0


@dataclass(slots=True)
class Allocation:
    """The room that one tile or tensor takes."""

    level: Level
    words: int
    loaded: bool = False  # a copy of words in HBM, rather than a result
    held: bool = True

    def release(self) -> None:
        if self.held:
            self.held = False
            self.level.used -= self.words


class Memory:
    """Allocates words of SRAM and HBM. An allocation is released when the scope in which it was made closes."""

    def __init__(self, capacity: int | None, *, computes: bool) -> None:
        self.sram = Level(capacity)
        self.hbm = Level()
        self.computes = computes
        self.scopes: list[list[Allocation]] = [[]]
        self.tally: Counter[str | tuple[str, str]] = Counter()
        self.on_allocation: Callable[[Memory], None] | None = None

    def allocate(self, level: Level, words: int, *, scoped: bool = True, loaded: bool = False) -> Allocation:
        level.used += words
        if level.used > level.peak:
            level.peak = level.used
            if level.capacity is not None and level.used > level.capacity:
                raise SramTooSmall(f"{level.used:,} words do not fit in an SRAM of {level.capacity:,}", level.used)
        allocation = Allocation(level, words, loaded)
        if scoped:
            self.scopes[-1].append(allocation)
        if self.on_allocation:
            self.on_allocation(self)
        return allocation

    def open_scope(self) -> int:
        self.scopes.append([])
        return len(self.scopes) - 1

    def close_scope(self, depth: int) -> None:
        """Releases the allocations of the scope at `depth`, and of any that an abandoned inner loop left open."""
        while len(self.scopes) > depth:
            for allocation in self.scopes.pop():
                allocation.release()
