"""A record of what each iteration of a schedule's top-level loops costs and touches. The GPU model is built on it."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from simulator.errors import ScheduleError
from simulator.model.blocks import Band, Block, count_blocks
from simulator.model.memory import Memory


@dataclass
class Use:
    """How one pass uses one tensor."""

    shape: tuple[int, ...]
    zeroed: bool
    by_outer: bool  # indexed by the outer block, so no other iteration touches the same words
    by_inner: bool
    actions: set[str] = field(default_factory=set)  # of "load", "store" and "add"


@dataclass
class Pass:
    """One top-level loop. `costs` has the tally's keys, and a value for each outer block."""

    length: int
    size: int
    axis: int | None
    costs: dict[Any, np.ndarray]
    band: Band | None = None
    uses: dict[str, Use] = field(default_factory=dict)
    # The most words held at once, by (loaded from HBM rather than computed, made in the inner loop).
    held: dict[tuple[bool, bool], int] = field(default_factory=lambda: defaultdict(int))


class Trace:
    """Takes schedules whose passes are a loop over blocks, with at most one loop over the other side's inside it."""

    def __init__(self, schedule: str, *, occupancy: bool) -> None:
        self._schedule = schedule
        self.occupancy = occupancy  # whether to fill in `held`, which is slow
        self.passes: list[Pass] = []

    def begin_loop(self, depth: int, length: int, size: int, axis: int | None) -> None:
        if depth == 0:
            self.passes.append(Pass(length, size, axis, defaultdict(partial(np.zeros, count_blocks(length, size)))))
        elif depth > 1 or axis is None or self.passes[-1].band is None:
            raise self._unsupported("nests its loops in another way")

    def set_band(self, band: Band) -> None:
        if self.passes[-1].band not in (None, band):
            raise self._unsupported("has inner loops over different ranges in one pass")
        self.passes[-1].band = band

    def add_costs(self, numbers: Any, cost: dict[Any, Any]) -> None:
        for key, spent in cost.items():
            self.passes[-1].costs[key][numbers] = spent

    def add_transfer(self, action: str, tensor: Any, blocks: tuple[Block, ...], open_blocks: list[Block]) -> None:
        if not blocks or len(tensor.shape) == 3:
            raise self._unsupported(f"moves {tensor.name} {'as a stack of matrices' if blocks else 'whole'}")
        indexing = open_blocks[0] in blocks, open_blocks[-1] in blocks and len(open_blocks) > 1
        use = self.passes[-1].uses.setdefault(tensor.name, Use(tensor.shape, tensor._zeroed, *indexing))
        if (use.by_outer, use.by_inner) != indexing:
            raise self._unsupported(f"indexes {tensor.name} in two ways in one pass")
        use.actions.add(action)

    def note_occupancy(self, memory: Memory) -> None:
        now: dict[tuple[bool, bool], int] = defaultdict(int)
        for depth, scope in enumerate(memory.scopes[1:]):
            for allocation in scope:
                if allocation.held and allocation.level is memory.sram:
                    now[allocation.loaded, depth > 0] += allocation.words
        for kind, words in now.items():
            self.passes[-1].held[kind] = max(self.passes[-1].held[kind], words)

    def _unsupported(self, reason: str) -> ScheduleError:
        return ScheduleError(
            f"{self._schedule} cannot be divided among multiprocessors: it {reason}. Each pass must loop over "
            "query_blocks() or key_blocks(), with at most one loop over the other side's blocks inside it"
        )
