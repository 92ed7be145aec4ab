"""The two levels of memory: what each holds, for how long, and the tally of what has been done."""

from collections import Counter
from dataclasses import dataclass

from simulator.errors import SramTooSmall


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
    held: bool = True

    def release(self) -> None:
        if self.held:
            self.held = False
            self.level.used -= self.words


class Memory:
    """Hands out room. A lease ends with the innermost scope that was open when it began."""

    def __init__(self, capacity: int | None, *, computes: bool) -> None:
        self.sram = Level(capacity)
        self.hbm = Level()
        self.computes = computes
        self.scopes: list[list[Allocation]] = [[]]
        # Keyed by "flops", "steps", ("reads", tensor) and ("writes", tensor): one mapping, so that a loop can
        # take the cost of an iteration as a difference and repeat it.
        self.tally: Counter[str | tuple[str, str]] = Counter()

    def allocation(self, level: Level, words: int, *, scoped: bool = True) -> Allocation:
        level.used += words
        if level.used > level.peak:
            level.peak = level.used
            if level.capacity is not None and level.used > level.capacity:
                raise SramTooSmall(f"{level.used:,} words do not fit in an SRAM of {level.capacity:,}", level.used)
        allocation = Allocation(level, words)
        if scoped:
            self.scopes[-1].append(allocation)
        return allocation

    def open_scope(self) -> int:
        self.scopes.append([])
        return len(self.scopes) - 1

    def close_scope(self, depth: int) -> None:
        """Closes that scope, and any that an abandoned inner loop left open."""
        while len(self.scopes) > depth:
            for allocation in self.scopes.pop():
                allocation.release()
