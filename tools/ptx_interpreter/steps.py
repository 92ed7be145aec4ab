"""The units that the scheduler runs. Their functions are built when first needed, as much of a kernel never runs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from tools.ptx_interpreter.batching import mentioned_by, written_by
from tools.ptx_interpreter.block import Block
from tools.ptx_interpreter.operands import TYPES, Operands
from tools.ptx_interpreter.parser import Instruction
from tools.ptx_interpreter.registers import Lanes
from tools.ptx_interpreter.table import rule_for


class Step:
    """One batch."""

    def __init__(self, operands: Operands):
        self.operands, self.batch, first = operands, operands.batch, operands.batch[0]
        self.rule = rule_for(first.opcode)
        self.guard = first.guard and operands.reader([first.guard], TYPES["pred"])
        self.gate = self.rule and self.rule.gate and self.rule.gate(operands, *self.rule.fields)
        self.target: int | None = None  # of a branch

    @functools.cached_property
    def run(self) -> Callable[[Block, Lanes], None]:
        return self.rule.build(self.operands, *self.rule.fields)

    @functools.cached_property
    def mentioned(self) -> frozenset[str]:
        return frozenset(name for instruction in self.batch for name in mentioned_by(instruction))

    @functools.cached_property
    def written(self) -> frozenset[str]:
        return frozenset(name for instruction in self.batch for name in written_by(instruction))

    def __str__(self) -> str:
        return f"line {self.batch[0].line}: {self.batch[0].opcode}"


class Trace(Step):
    """Batches of plain arithmetic, one after another. They become a list of NumPy calls on views made in advance."""

    def __init__(self, parts: list[Operands], uses: dict[str, int]):
        """`uses` counts the mentions of each register in the whole kernel."""
        super().__init__(parts[0])
        self.parts, self.uses = parts, uses
        self.batch: list[Instruction] = [instruction for part in parts for instruction in part.batch]
        self._calls: dict[Lanes, list[Callable[[], object]]] = {}

    def run(self, block: Block, lanes: Lanes) -> None:
        # Views cannot skip lanes. So the lanes in between compute too, and then get their values back.
        span, saved = lanes.span, []
        if span is not lanes:
            saved = [(span.views[dtype], rows, span.views[dtype][rows]) for dtype, rows in self._lasting]
        if span not in self._calls:
            self._calls[span] = [call for function in self._functions for call in _bound(function, span)]
        for call in self._calls[span]:
            call()
        for view, rows, before in saved:
            view[rows] = np.where(lanes.mask[span.views.columns], view[rows], before)

    @functools.cached_property
    def _functions(self) -> list[Callable]:
        return [Step(part).run for part in self.parts]

    @functools.cached_property
    def _lasting(self) -> list[tuple[np.dtype, np.ndarray]]:
        """The rows of the results that outlive one run of the trace."""
        here, carried, defined = defaultdict(int), set(), set()
        for instruction in self.batch:
            written, mentioned = written_by(instruction), mentioned_by(instruction)
            carried.update(name for name in mentioned[len(written) :] if name not in defined)
            defined.update(written)
            for name in mentioned:
                here[name] += 1
        rows = defaultdict(list)
        for name in defined - {"_"}:
            if name in carried or here[name] < self.uses[name]:
                width, row = self.operands.places[name]
                rows[TYPES[f"u{8 * width}"]].append(row)
        return [(dtype, np.array(own)) for dtype, own in rows.items()]


def _bound(function: Callable, lanes: Lanes) -> list[Callable[[], object]]:
    return function.bind(lanes) if hasattr(function, "bind") else [functools.partial(function, None, lanes)]
