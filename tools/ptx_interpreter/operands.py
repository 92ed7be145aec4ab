"""Access to the operands of a batch: instructions of one form that run as a single array operation."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from tools.ptx_interpreter import registers
from tools.ptx_interpreter.fault import Fault
from tools.ptx_interpreter.parser import Address, Instruction, Operand, literal
from tools.ptx_interpreter.registers import Lanes, Reader, Writer

TYPES = {
    **{f"{letter}{8 * n}": np.dtype(f"{kind}{n}") for letter, kind in ("bu", "uu", "si") for n in (1, 2, 4, 8)},
    **{f"f{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    **dict.fromkeys(("f16x2", "bf16x2", "tf32"), np.dtype(np.uint32)),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}
TYPE = f"({'|'.join(TYPES)})"  # for the patterns of opcodes


def unsigned(width: int) -> np.dtype:
    return TYPES[f"u{8 * width}"]


def words(operand: Operand) -> tuple[str, ...]:
    if isinstance(operand, Address):
        return (operand.base, *operand.coordinates)
    return (operand,) if isinstance(operand, str) else operand


def uniform(values: np.ndarray) -> list[int]:
    """The value in each row of an operand that all lanes must agree on."""
    if np.count_nonzero(values != values[:, :1]):
        raise Fault("an operand that must be uniform differs between lanes")
    return values[:, 0].tolist()


@functools.lru_cache(maxsize=4096)
def _spread(column: bytes, dtype: np.dtype, count: int) -> np.ndarray:
    return np.frombuffer(column, dtype)[:, None].repeat(count, 1)


class Operands:
    """Makes readers and writers of arrays with a row for each instruction and a column for each lane.

    A vector operand takes a row for each of its elements in turn.
    """

    def __init__(self, batch: Sequence[Instruction], places: dict[str, tuple[int, int]], symbols: dict[str, int]):
        """`places` has each register's width and row, and `symbols` each variable's address."""
        self.batch, self.places, self.symbols = batch, places, symbols
        self.first = batch[0].operands

    def names(self, position: int, element: int | None = None) -> list[str]:
        operands = [words(instruction.operands[position]) for instruction in self.batch]
        return [name for names in operands for name in (names if element is None else [names[element]])]

    def source(self, position: int, kind: str, element: int | None = None) -> Reader:
        return self.reader(self.names(position, element), TYPES[kind])

    def target(self, position: int, kind: str, element: int | None = None) -> Writer:
        return self.writer(self.names(position, element), TYPES[kind])

    def address(self, position: int) -> Reader:
        bases = self.names(position, 0)
        offsets = np.array([[instruction.operands[position].offset] for instruction in self.batch])
        if bases[0] in self.places and self.places[bases[0]][0] == 4:
            narrow, offsets = self.reader(bases, TYPES["s32"]), offsets.astype(np.int32)
            return lambda lanes: (narrow(lanes) + offsets).astype(np.int64)
        wide = self.reader(bases, TYPES["s64"])
        return lambda lanes: wide(lanes) + offsets

    def reader(self, names: list[str], dtype: np.dtype) -> Reader:
        if all(name in self.places for name in names):
            width, rows = self.places[names[0]][0], [self.places[name][1] for name in names]
            if width == dtype.itemsize:
                return registers.reader(rows, dtype)
            wide = registers.reader(rows, unsigned(width))
            return lambda lanes: wide(lanes).astype(unsigned(dtype.itemsize)).view(dtype)
        if all(name[0] == "!" for name in names):
            positive = self.reader([name[1:] for name in names], dtype)
            return lambda lanes: ~positive(lanes)
        if any(name.lstrip("!") in self.places for name in names):
            each = [self.reader([name], dtype) for name in names]
            return lambda lanes: np.concatenate([read(lanes) for read in each])
        column = b"".join(self._constant(name, dtype).tobytes() for name in names)
        return lambda lanes: _spread(column, dtype, lanes.count)

    def writer(self, names: list[str], dtype: np.dtype) -> Writer:
        if "_" in names:
            kept = [row for row, name in enumerate(names) if name != "_"]
            write = kept and self.writer([names[row] for row in kept], dtype)
            return lambda lanes, values: write(lanes, values[kept]) if kept else None
        width, rows = self.places[names[0]][0], [self.places[name][1] for name in names]
        if width == dtype.itemsize:
            return registers.writer(rows, dtype)
        wide, bits = registers.writer(rows, unsigned(width)), dtype if dtype.kind == "i" else unsigned(dtype.itemsize)
        return lambda lanes, values: wide(lanes, values.astype(dtype).view(bits))

    def view(self, names: list[str], dtype: np.dtype, lanes: Lanes) -> np.ndarray | None:
        """An array that always shows the operand, for adjacent lanes. None if NumPy cannot make one."""
        places = [self.places.get(name) for name in names]
        if all(place and place[0] == dtype.itemsize for place in places):
            rows = [row for _, row in places]
            if len(rows) > 1 and len(set(rows)) == 1:
                return np.broadcast_to(lanes.views[dtype][rows[0]], (len(rows), lanes.count))
            index = registers.row_index(rows)
            return lanes.views[dtype][index] if isinstance(index, slice) else None
        if "_" in names or any(name.lstrip("!") in self.places for name in names):
            return None
        return _spread(b"".join(self._constant(name, dtype).tobytes() for name in names), dtype, lanes.count)

    def _constant(self, word: str, dtype: np.dtype) -> np.ndarray:
        if word in self.symbols:
            bits = self.symbols[word]
        elif not word.lstrip("-")[0].isdigit():
            raise NotImplementedError(f"unknown name {word}")
        elif "." in word:
            return np.array([float(word)], dtype)
        elif word[:2].lower() == "0d" and dtype == np.float32:
            return np.array([literal(word)], np.uint64).view(np.float64).astype(dtype)
        else:
            bits = bool(literal(word)) if dtype.kind == "b" else literal(word)
        return np.array([bits % 256**dtype.itemsize], unsigned(dtype.itemsize)).view(dtype)
