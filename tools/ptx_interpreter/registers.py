"""A block's registers, as arrays with a row for each register and a column for each thread."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

WARP, WARPGROUP = 32, 128


class RegisterFile:
    def __init__(self, counts: dict[int, int], threads: int):
        """`counts` has the number of registers of each width."""
        self.threads = threads
        self.arrays = {width: np.empty((count, threads), f"u{width}") for width, count in counts.items()}
        self._lanes: dict[int, Lanes] = {}

    def poison(self) -> None:
        """All ones is NaN in every float format, so that a register which nothing wrote shows in the result."""
        for width, array in self.arrays.items():
            array.fill(256**width - 1 if width > 1 else 0)

    def lanes(self, bits: int) -> Lanes | None:
        """The threads whose bits are set, or None if there are none."""
        if bits and bits not in self._lanes:
            self._lanes[bits] = Lanes(self, bits)
        return self._lanes.get(bits)


class _Views(dict):
    """A range of the register file's columns, seen as each type that is asked for."""

    def __init__(self, arrays: dict[int, np.ndarray], columns: slice):
        self.arrays, self.columns = arrays, columns

    def __missing__(self, dtype: np.dtype) -> np.ndarray:
        self[dtype] = self.arrays[dtype.itemsize].view(dtype)[:, self.columns]
        return self[dtype]


class Lanes:
    """Threads that run an instruction together. Operands have one column for each, in the order of `threads`."""

    def __init__(self, file: RegisterFile, bits: int):
        self.file, self.bits = file, bits
        packed = np.frombuffer(bits.to_bytes(file.threads // 8, "little"), np.uint8)
        self.mask = np.unpackbits(packed, bitorder="little").view(bool)
        self.warp_bits = packed.view(np.uint32)
        self.threads = np.flatnonzero(self.mask)
        self.count, first, last = len(self.threads), int(self.threads[0]), int(self.threads[-1])
        self.views = _Views(file.arrays, slice(first, last + 1))
        self.scattered = None if self.count == last + 1 - first else self.threads - first

    @cached_property
    def warps(self) -> np.ndarray:
        return np.flatnonzero(self.warp_bits)

    @cached_property
    def whole_warps(self) -> bool:
        return self.count == WARP * len(self.warps)

    @cached_property
    def span(self) -> Lanes:
        """Adjacent lanes that include these. It is made of whole warpgroups, so that there are few different ones."""
        if self.scattered is None:
            return self
        stop = min((int(self.threads[-1]) | WARPGROUP - 1) + 1, self.file.threads)
        return self.file.lanes(2**stop - 2 ** (int(self.threads[0]) & -WARPGROUP))

    def where(self, flags: np.ndarray) -> Lanes | None:
        """Those of these lanes whose flag is set."""
        count = np.count_nonzero(flags)
        if count in (0, self.count):
            return self if count else None
        mask = np.zeros(self.file.threads, bool)
        mask[self.threads] = flags
        return self.file.lanes(int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little"))

    def without(self, other: Lanes | None) -> Lanes | None:
        return self if other is None else self.file.lanes(self.bits & ~other.bits)


Reader = Callable[[Lanes], np.ndarray]
Writer = Callable[[Lanes, np.ndarray], None]


def row_index(rows: list[int]) -> slice | np.ndarray:
    """A slice where one will do, since it does not copy."""
    step = rows[1] - rows[0] if len(rows) > 1 else 1
    if step > 0 and rows == list(range(rows[0], rows[-1] + 1, step)):
        return slice(rows[0], rows[-1] + 1, step)
    return np.array(rows)


def reader(rows: list[int], dtype: np.dtype) -> Reader:
    """The result may be a view of the registers."""
    index = row_index(rows)

    def read(lanes: Lanes) -> np.ndarray:
        values = lanes.views[dtype][index]
        return values if lanes.scattered is None else values.take(lanes.scattered, 1)

    return read


def writer(rows: list[int], dtype: np.dtype) -> Writer:
    index, column = row_index(rows), np.array(rows)[:, None]

    def write(lanes: Lanes, values: np.ndarray) -> None:
        if lanes.scattered is None:
            lanes.views[dtype][index] = values
        else:
            lanes.views[dtype][column, lanes.scattered] = values

    return write
