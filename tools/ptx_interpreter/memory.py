"""Global memory: buffers far apart in a 64-bit address space, and a count of the bytes that move."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tools.ptx_interpreter.fault import Fault

SLOT_BITS = 36  # a buffer sits in the middle of a slot of its own, so that a stray address still names it
SHARED_WINDOW, LOCAL_WINDOW = 1 << SLOT_BITS, 2 << SLOT_BITS  # where generic addresses find these spaces
SHARED_START = 1024  # the first kilobyte is the system's


def _middle(slot: int) -> int:
    return (2 * slot + 1) << (SLOT_BITS - 1)


PARAMETERS, CONSTANTS = _middle(3), _middle(4)
_slots = itertools.count(16)


class Buffer:
    """`size` bytes at `address`. `storage` starts at `origin`, the multiple of 256 at or before that."""

    def __init__(self, size: int, address: int):
        self.address, self.size, self.origin = address, size, address & ~255
        spare = np.full((address % 256 + size) // 256 * 256 + 512, 0xFF, np.uint8)
        self.storage = spare[-spare.ctypes.data % 256 :][: len(spare) - 256]
        self.bytes = self.storage[address % 256 :][:size]

    @staticmethod
    def holding(content: bytes, address: int) -> Buffer:
        buffer = Buffer(len(content), address)
        buffer.bytes[:] = np.frombuffer(content, np.uint8)
        return buffer

    def windows(self, size: int) -> np.ndarray:
        """Element i is the `size` bytes that start at `origin + i`."""
        return np.ndarray(len(self.storage) - size + 1, f"V{size}", self.storage, strides=(1,))


@dataclass
class Traffic:
    """Bytes of global memory, counted for each thread that asks, as if there were no cache."""

    read: int = 0
    written: int = 0
    added: int = 0  # by atomics and reductions


@dataclass
class Launch:
    """The record of one launch."""

    name: str
    blocks: int
    instructions: int = 0  # counted once for all the lanes that ran one together
    by_buffer: dict[int, Traffic] = field(default_factory=lambda: defaultdict(Traffic))  # by the buffer's address

    def traffic(self, array: Any) -> Traffic:
        """To and from the buffer that holds an array."""
        return self.by_buffer.get(array.buffer.address, Traffic())

    @property
    def read(self) -> int:
        return sum(traffic.read for traffic in self.by_buffer.values())

    @property
    def written(self) -> int:
        return sum(traffic.written for traffic in self.by_buffer.values())

    @property
    def added(self) -> int:
        return sum(traffic.added for traffic in self.by_buffer.values())


class Heap:
    """A device's buffers. Each lives as long as an array refers to it."""

    def __init__(self) -> None:
        self.buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()

    def allocate(self, size: int, misalignment: int = 0) -> Buffer:
        slot = next(_slots)
        buffer = self.buffers[slot] = Buffer(size, _middle(slot) + misalignment)
        return buffer


def check_alignment(addresses: np.ndarray | int, alignment: int) -> None:
    if np.bitwise_or.reduce(addresses, None) & (alignment - 1):
        raise Fault(f"misaligned access: the address must be a multiple of {alignment}")


class GlobalMemory:
    """What one launch can address. Values are arrays of opaque elements, one for each address.

    While it `is_stale`, the previous kernel may still be running. Loads then give zeros, and a store is a fault.
    """

    def __init__(self, heap: Heap, parameters: bytes, constants: bytes, record: Launch):
        self.heap, self.record, self.is_stale = heap, record, False
        own = Buffer.holding(parameters, PARAMETERS), Buffer.holding(constants, CONSTANTS)
        self.own = {buffer.address >> SLOT_BITS: buffer for buffer in own}

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        values = np.empty(addresses.shape, f"V{size}")
        for buffer, part, offsets in self._locate(addresses, size, "read"):
            is_stale = self.is_stale and buffer.address >> SLOT_BITS not in self.own
            values[part] = np.zeros((), values.dtype) if is_stale else buffer.windows(size)[offsets]
        return values

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        for buffer, part, offsets in self._locate(addresses, values.itemsize, "written"):
            buffer.windows(values.itemsize)[offsets] = values[part]

    def elements(self, addresses: np.ndarray, dtype: np.dtype) -> Iterator[tuple[np.ndarray, Any, np.ndarray]]:
        """For a reduction: each buffer as an array, which of the addresses are in it, and their indices there."""
        for buffer, part, offsets in self._locate(addresses, dtype.itemsize, "added"):
            yield buffer.storage.view(dtype), part, offsets // dtype.itemsize

    def _locate(self, addresses: np.ndarray, size: int, counter: str) -> Iterator[tuple[Buffer, Any, np.ndarray]]:
        low, high = int(np.minimum.reduce(addresses, None)), int(np.maximum.reduce(addresses, None))
        slot = low >> SLOT_BITS
        if slot != high >> SLOT_BITS:
            for slot in np.unique(addresses >> SLOT_BITS):
                part = addresses >> SLOT_BITS == slot
                for buffer, _, offsets in self._locate(addresses[part], size, counter):
                    yield buffer, part, offsets
            return
        buffer = self.own.get(slot) or self.heap.buffers.get(slot)
        if buffer is None:
            raise Fault(f"access outside every buffer, at {low % 2**64:#x}")
        if low < buffer.address or high + size > buffer.address + buffer.size:
            offset = (low if low < buffer.address else high) - buffer.address
            raise Fault(f"access outside a buffer of {buffer.size} bytes: {size} bytes {counter} at offset {offset}")
        if self.is_stale and counter != "read":
            raise Fault("race: a write to global memory before griddepcontrol.wait")
        if slot not in self.own:
            traffic = self.record.by_buffer[buffer.address]
            setattr(traffic, counter, getattr(traffic, counter) + addresses.size * size)
        yield buffer, ..., addresses - buffer.origin


class LocalMemory:
    """Each thread's own bytes."""

    def __init__(self, threads: int, size: int):
        self.size = size
        self.bytes = np.full((threads, -(-size // 16) * 16), 0xFF, np.uint8)

    def load(self, addresses: np.ndarray, size: int, threads: np.ndarray) -> np.ndarray:
        return self.bytes.view(f"V{size}")[threads, self._columns(addresses, size)]

    def store(self, addresses: np.ndarray, values: np.ndarray, threads: np.ndarray) -> None:
        self.bytes.view(values.dtype)[threads, self._columns(addresses, values.itemsize)] = values

    def _columns(self, addresses: np.ndarray, size: int) -> np.ndarray:
        if int(addresses.view(np.uint64).max()) + size > self.size:
            raise Fault("access outside local memory")
        check_alignment(addresses, size)
        return addresses // size
