"""Converts between the caller's axes and those of a `Problem`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fa_numba.runtime.tensor import Tensor

LAYOUTS = ("bshd", "bhsd", "bsd", "shd", "hsd")
_PROBLEM_AXES = "bhsd"


@dataclass(frozen=True)
class Layout:
    """A letter for each of the caller's axes: batch, head, sequence position, feature."""

    axes: str
    memory_order: str | None = None  # of the results' axes, if it is not that of `axes`

    @property
    def of_lse(self) -> Layout:
        return Layout("".join(axis for axis in "bhs" if axis in self.axes))

    @property
    def _problem_axes(self) -> str:
        return _PROBLEM_AXES if "d" in self.axes else _PROBLEM_AXES[:-1]

    def standardised(self, tensor: Tensor) -> Tensor:
        """The caller's tensor with a problem's axes. Those that it lacks have extent 1."""
        axes = self.axes
        for axis in self._problem_axes:
            if axis not in axes:
                tensor, axes = tensor.expand_dims(0), axis + axes
        return tensor.transpose(*map(axes.index, self._problem_axes))

    def result(self, name: str, dtype: np.dtype, shape: Sequence[int]) -> Tensor:
        """A new array of the caller's shape, with no gaps between its elements."""
        order = self.memory_order or self.axes
        stored = Tensor.compact(name, dtype, [shape[self.axes.index(axis)] for axis in order])
        return stored.transpose(*map(order.index, self.axes))

    def shape(self, extents: Sequence[int]) -> tuple[int, ...]:
        """The caller's shape, from the extents of a problem's axes."""
        return tuple(extents[_PROBLEM_AXES.index(axis)] for axis in self.axes)


def layout_of(tensor: Tensor, layout: str | None, *, packed: bool = False) -> Layout:
    """The layout of a tensor, from its number of axes and the `layout` option."""
    came = f"{tensor.buffer} has shape {tensor.shape}"
    if tensor.ndim == 2:
        return Layout("sd")
    if tensor.ndim not in (3, 4):
        raise ValueError(f"{came}; it must have 2, 3 or 4 axes, such as (batch, tokens, heads, head size)")
    axes = layout or "bshd"
    if tensor.ndim == 3 and axes == "bshd":
        if packed:
            return Layout("shd")
        raise ValueError(
            f"{came}, which is ambiguous: pass layout='bsd', 'shd' or 'hsd' "
            "(b: batch, s: tokens, h: heads, d: head size)"
        )
    if len(axes) != tensor.ndim:
        fitting = " or ".join(repr(other) for other in LAYOUTS if len(other) == tensor.ndim)
        raise ValueError(f"{came}, but layout={axes!r} has {len(axes)} axes; that shape takes {fitting}")
    return Layout(axes)
