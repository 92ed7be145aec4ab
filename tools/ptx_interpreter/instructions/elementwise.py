"""The common form of arithmetic: the first operand becomes a function of the others."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from tools.ptx_interpreter.block import Block
from tools.ptx_interpreter.operands import TYPES, Operands
from tools.ptx_interpreter.registers import Lanes, Reader, Writer

GATHER_FROM = 12  # instructions in a batch, from which gathering their rows costs less than a ufunc call for each


def unchanged(values: np.ndarray) -> np.ndarray:
    """Writing to a register converts the values to its type."""
    return values


class Elementwise:
    def __init__(self, op: Operands, function: Callable, *kinds: str):
        """`kinds` are the operands' types, the result's first. The last serves for any that remain."""
        self.op, self.function = op, function
        self.operands = [(op.names(i), TYPES[kinds[min(i, len(kinds) - 1)]]) for i in range(len(op.first))]

    @cached_property
    def _access(self) -> tuple[Writer, list[Reader]]:
        return self.op.writer(*self.operands[0]), [self.op.reader(*source) for source in self.operands[1:]]

    def __call__(self, block: Block | None, lanes: Lanes) -> None:
        write, sources = self._access
        write(lanes, self.function(*[read(lanes) for read in sources]))

    def bind(self, lanes: Lanes) -> list[Callable[[], object]]:
        """Calls with the same effect on adjacent lanes, that need not look for their operands."""
        count = len(self.op.batch)
        if call := self._on_views(lanes, slice(None)):
            return [call]
        cheap = isinstance(self.function, np.ufunc) or self.function is unchanged
        if 1 < count < (GATHER_FROM if cheap else GATHER_FROM // 3) and count == len(self.operands[0][0]):
            calls = [self._on_views(lanes, slice(index, index + 1)) for index in range(count)]
            if all(calls):
                return calls
        return [partial(self, None, lanes)]

    def _on_views(self, lanes: Lanes, part: slice) -> Callable[[], object] | None:
        views = [self.op.view(names[part], dtype, lanes) for names, dtype in self.operands]
        if any(view is None for view in views):
            return None
        function, (out, *sources) = self.function, views
        if isinstance(function, np.ufunc):
            return partial(function, *sources, out=out)
        if function is unchanged:
            return partial(out.__setitem__, ..., *sources)
        return lambda: out.__setitem__(..., function(*sources))
