"""Loads, stores and atomic operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tools.ptx_interpreter.block import Block
from tools.ptx_interpreter.instructions.conversions import by_lane, by_row
from tools.ptx_interpreter.memory import LOCAL_WINDOW, SHARED_WINDOW, SLOT_BITS, check_alignment
from tools.ptx_interpreter.operands import TYPE, TYPES, Operands
from tools.ptx_interpreter.table import Effect, instruction

ORDER = r"(?:.(?:weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys))*"
SPACE = r"(?:.(global|shared|local|const|param)(?:::cta)?)?"
HINTS = r"(?:.(?:nc|ca|cg|cs|lu|cv|wb|wt|L[12]::\w+))*"
VECTOR = r"(?:.v([248]))?"
ATOMIC: dict[str, Callable] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
}


def _spaces(space: str | None, addresses: np.ndarray, threads: np.ndarray) -> Iterator[tuple[str, Any, Any, Any]]:
    """Sort generic addresses by space: its name, which addresses are in it, those as it sees them, their threads."""
    if space or addresses.min() >> SLOT_BITS > LOCAL_WINDOW >> SLOT_BITS:
        yield space or "global", ..., addresses, threads
        return
    slots = addresses >> SLOT_BITS
    shared, local = slots == SHARED_WINDOW >> SLOT_BITS, slots == LOCAL_WINDOW >> SLOT_BITS
    windows = ("shared", shared, SHARED_WINDOW), ("local", local, LOCAL_WINDOW), ("global", ~shared & ~local, 0)
    for name, part, window in windows:
        if part.all():
            yield name, ..., addresses - window, threads
        elif part.any():
            yield name, part, addresses[part][None] - window, threads[np.nonzero(part)[1]]


def _load(block: Block, space: str, addresses: np.ndarray, size: int, threads: np.ndarray) -> np.ndarray:
    if space in ("shared", "local"):
        return getattr(block, space).load(addresses, size, threads)
    check_alignment(addresses, size)
    return block.memory.load(addresses, size)


@instruction(rf"ldu?{ORDER}{SPACE}{ORDER}{HINTS}{VECTOR}.{TYPE}", Effect.LOAD)
def load(op: Operands, space: str | None, count: str | None, kind: str) -> Callable:
    address, write, dtype = op.address(1), op.target(0, kind), TYPES[kind]
    size = dtype.itemsize * int(count or 1)

    def run(block, lanes):
        addresses = address(lanes)
        if space:
            values = _load(block, space, addresses, size, lanes.threads)
        else:
            values = np.empty(addresses.shape, f"V{size}")
            for name, part, own, threads in _spaces(None, addresses, lanes.threads):
                values[part] = _load(block, name, own, size, threads).reshape(values[part].shape)
        write(lanes, by_row(values, dtype))

    return run


@instruction(rf"st{ORDER}{SPACE}{ORDER}{HINTS}{VECTOR}.{TYPE}", Effect.STORE)
def store(op: Operands, space: str | None, count: str | None, kind: str) -> Callable:
    address, read, count = op.address(0), op.source(1, kind), int(count or 1)
    size = TYPES[kind].itemsize * count

    def run(block, lanes):
        values = by_lane(read(lanes), count).view(f"V{size}")[..., 0]
        for name, part, addresses, threads in _spaces(space, address(lanes), lanes.threads):
            own = values[part].reshape(addresses.shape)
            if name in ("shared", "local"):
                getattr(block, name).store(addresses, own, threads)
            else:
                check_alignment(addresses, size)
                block.memory.store(addresses, own)

    return run


def _elements(block: Block, space: str | None, addresses: np.ndarray, dtype: np.dtype, threads: np.ndarray) -> Iterator:
    """Each array that the addresses reach, the flat positions of those that reach it, and their indices in it."""
    positions = np.arange(addresses.size).reshape(addresses.shape)
    for name, part, own, own_threads in _spaces(space, addresses, threads):
        if name == "shared":
            array, indices = block.shared.elements(own, dtype, own_threads)
            yield array, positions[part].ravel(), indices.ravel()
        else:
            for array, inner, indices in block.memory.elements(own.ravel(), dtype):
                yield array, positions[part].ravel()[inner], indices


def _atomic(op: Operands, first: int, space: str | None, name: str, count: str | None, kind: str) -> Callable:
    """Operand `first` is the address. If it is not operand 0, that gets the old values."""
    count, dtype, function = int(count or 1), TYPES[kind.removesuffix("x2")], ATOMIC[name]
    address, write = op.address(first), first and op.target(0, kind)
    sources = [op.source(first + 1 + i, kind) for i in range(2 if name == "cas" else 1)]
    size = count * TYPES[kind].itemsize
    within = np.arange(0, size, dtype.itemsize)

    def run(block, lanes):
        starts = address(lanes)
        check_alignment(starts, size)
        addresses = (starts[..., None] + within).reshape(len(starts), -1)
        values = [by_lane(read(lanes), count).view(dtype).ravel() for read in sources]
        old = np.empty(addresses.size, dtype)
        for array, positions, indices in _elements(block, space, addresses, dtype, lanes.threads.repeat(len(within))):
            if not write and isinstance(function, np.ufunc):
                function.at(array, indices, values[0][positions])
                continue
            for turn in block.rng.sample(range(len(indices)), len(indices)):
                position, index = positions[turn], indices[turn]
                old[position] = array[index]
                array[index] = function(array[index], *(value[position] for value in values))
        if write:
            write(lanes, by_row(old.view(f"V{size}").reshape(starts.shape), TYPES[kind]))

    return run


OPERATION = rf"{ORDER}{SPACE}{ORDER}(?:.v([248]))?.({'|'.join(ATOMIC)})(?:.noftz)?{HINTS}{VECTOR}.{TYPE}"


@instruction(f"atom{OPERATION}")
def atomic(op: Operands, space: str | None, early_count: str, name: str, count: str, kind: str) -> Callable:
    return _atomic(op, 1, space, name, early_count or count, kind)


@instruction(f"red{OPERATION}", Effect.STORE)
def reduce(op: Operands, space: str | None, early_count: str, name: str, count: str, kind: str) -> Callable:
    return _atomic(op, 0, space, name, early_count or count, kind)
