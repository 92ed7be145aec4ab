"""Shared memory, with vector clocks that tell whether two accesses are ordered.

An agent is a warp or a queue of asynchronous work. Each access is stamped with its agent and that agent's time, and
is ordered before a warp whose clock has reached the stamp. Barriers and waits pass clocks on. So a race is found
whether or not this run's order made it do harm, and asynchronous copies can move their data at once.

A warp has two clocks. The second is what the first showed at the last `fence.proxy.async`, here or in a warp heard
from since; TMA and wgmma are ordered only after the ordinary reads and writes that it covers.

The loops over cells are compiled, because each access must see the stamp of the one before.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numba import njit

from tools.ptx_interpreter.fault import Fault

AGENTS = 128
ORDINARY, FENCED = 0, 1  # a warp's clocks
WRITER, TIME, LANE = 0, 1, 2  # the columns of a cell's last write
UNWRITTEN, UNMAPPED = -1, -2  # in place of a writer
SEVERAL, ATOMIC = 32, 33  # in place of a lane
IN_FLIGHT = 2**31 - 1  # in place of a time: a cp.async that its thread has not waited for
FINE, OUTSIDE, MISALIGNED, NOTHING_WROTE, AFTER_WRITE, AFTER_READ, UNFENCED, UNFENCED_READ, BEFORE_WAIT = range(9)
PROBLEMS = {
    OUTSIDE: "access outside shared memory",
    MISALIGNED: "misaligned access to shared memory",
    NOTHING_WROTE: "read of shared memory that nothing wrote",
    AFTER_WRITE: "race: no barrier, fence or wait orders this after a write by {}",
    AFTER_READ: "race: no barrier or wait orders this after a read by {}",
    UNFENCED: "race: no fence.proxy.async orders this after a write by {}",
    UNFENCED_READ: "race: no fence.proxy.async orders this after a read by {}",
    BEFORE_WAIT: "race: no wait orders this after a cp.async by {}",
}


@njit(cache=True)
def _thread_reads(addresses, size, threads, shift, writes, reads, clocks):
    for row in range(addresses.shape[0]):
        for column in range(len(threads)):
            address, warp, lane = addresses[row, column], threads[column] >> 5, threads[column] & 31
            if address < 0 or (address + size - 1) >> shift >= len(writes):
                return OUTSIDE, address, 0
            if address & (size - 1):
                return MISALIGNED, address, 0
            now = clocks[warp, ORDINARY, warp] + 1
            for cell in range(np.uint64(address >> shift), np.uint64((address + size) >> shift)):
                writer, time = writes[cell, WRITER], writes[cell, TIME]
                if writer < 0:
                    return (NOTHING_WROTE if writer == UNWRITTEN else OUTSIDE), address, 0
                if time > clocks[warp, ORDINARY, writer]:
                    if time == IN_FLIGHT:
                        return BEFORE_WAIT, address, writer
                    if writer != warp or (writes[cell, LANE] != lane and writes[cell, LANE] != SEVERAL):
                        return AFTER_WRITE, address, writer
                before = reads[warp, cell]
                reads[warp, cell] = now << 6 | (lane if before >> 6 != now or before & 63 == lane else SEVERAL)
    return FINE, 0, 0


@njit(cache=True)
def _thread_writes(addresses, values, threads, atomic, in_flight, data, shift, writes, reads, readers, clocks):
    size = values.shape[2]
    for row in range(addresses.shape[0]):
        for column in range(len(threads)):
            address, warp, lane = addresses[row, column], threads[column] >> 5, threads[column] & 31
            if address < 0 or (address + size - 1) >> shift >= len(writes):
                return OUTSIDE, address, 0
            if address & (size - 1):
                return MISALIGNED, address, 0
            changed = atomic
            for byte in range(0 if atomic else size):
                changed |= data[address + byte] != values[row, column, byte]
            for cell in range(address >> shift, (address + size) >> shift):
                writer, time, mark = writes[cell, WRITER], writes[cell, TIME], ATOMIC if atomic else lane
                if writer == UNMAPPED:
                    return OUTSIDE, address, 0
                if atomic and writer == UNWRITTEN:
                    return NOTHING_WROTE, address, 0
                if writer >= 0 and time > clocks[warp, ORDINARY, writer]:
                    if time == IN_FLIGHT and (changed or not in_flight):
                        return BEFORE_WAIT, address, writer
                    if writes[cell, LANE] != mark or (writer != warp and not atomic):
                        if changed or writer >= len(clocks):
                            return AFTER_WRITE, address, writer
                        mark = SEVERAL  # threads may race to store the same value
                for index in range(len(readers)):
                    reader, stamp = readers[index], reads[index, cell]
                    if stamp >> 6 > clocks[warp, ORDINARY, reader] and (reader != warp or stamp & 63 != lane):
                        return AFTER_READ, address, reader
                writes[cell, WRITER], writes[cell, LANE] = warp, mark
                writes[cell, TIME] = IN_FLIGHT if in_flight else clocks[warp, ORDINARY, warp] + 1
            for byte in range(0 if atomic else size):
                data[address + byte] = values[row, column, byte]
    return FINE, 0, 0


@njit(cache=True)
def _engine_accesses(chunks, clock, agent, time, reader_index, warps, shift, writes, reads, readers):
    """A write if `reader_index` is negative."""
    for chunk in chunks:
        address = 16 * chunk
        if address < 0 or (address + 15) >> shift >= len(writes):
            return OUTSIDE, address, 0
        for cell in range(address >> shift, (address + 16) >> shift):
            writer, written = writes[cell, WRITER], writes[cell, TIME]
            if writer == UNMAPPED:
                return OUTSIDE, address, 0
            if writer >= 0 and written > clock[ORDINARY, writer]:
                return (BEFORE_WAIT if written == IN_FLIGHT else AFTER_WRITE), address, writer
            if 0 <= writer < warps and written > clock[FENCED, writer]:
                return UNFENCED, address, writer
            if reader_index >= 0:
                if writer == UNWRITTEN:
                    return NOTHING_WROTE, address, 0
                reads[reader_index, cell] = time << 6
                continue
            for index in range(len(readers)):
                if reads[index, cell] >> 6 > clock[ORDINARY, readers[index]]:
                    return AFTER_READ, address, readers[index]
                if index < warps and reads[index, cell] >> 6 > clock[FENCED, index]:
                    return UNFENCED_READ, address, index
            writes[cell, WRITER], writes[cell, TIME], writes[cell, LANE] = agent, time, SEVERAL
    return FINE, 0, 0


def swizzled_chunks(addresses: np.ndarray) -> np.ndarray:
    """The indices of the 16-byte chunks at which the 128-byte swizzle puts these addresses."""
    return (addresses >> 4) ^ (addresses >> 7 & 7)


class SharedMemory:
    """`cell_bytes` is the kernel's narrowest access, so that tracking cells is as exact as tracking bytes."""

    def __init__(self, arrays: Sequence[range], cell_bytes: int, warps: int):
        size = -(-max(array.stop for array in arrays) // 16) * 16
        self.bytes = np.full(size, 0xFF, np.uint8)
        self.chunks = self.bytes.view("V16")
        self.clocks = np.zeros((warps, 2, AGENTS), np.int32)
        self._shift = cell_bytes.bit_length() - 1
        self._writes = np.full((size // cell_bytes, 3), UNMAPPED, np.int32)
        for array in arrays:
            self._writes[array.start // cell_bytes : array.stop // cell_bytes] = UNWRITTEN
        self._agents = {f"warp {warp}": warp for warp in range(warps)}
        self._readers = np.arange(warps)  # the agent of each row of `_reads`
        self._reads = np.zeros((warps, len(self._writes)), np.int32)  # the time of the last, and its lane
        self._reader_rows: dict[int, int] = {}

    def agent(self, name: str) -> int:
        if name not in self._agents and len(self._agents) == AGENTS:
            raise NotImplementedError(f"more than {AGENTS} warps and queues of asynchronous work")
        return self._agents.setdefault(name, len(self._agents))

    def tick(self, warps: np.ndarray) -> None:
        """Order what these warps' lanes have done before what they do next, and let barriers pass it on."""
        self.clocks[warps, ORDINARY, warps] += 1

    def release(self, warps: np.ndarray) -> np.ndarray:
        self.tick(warps)
        return np.maximum.reduce(self.clocks[warps])

    def acquire(self, warps: np.ndarray | list[int], clock: np.ndarray) -> None:
        self.clocks[warps] = np.maximum(self.clocks[warps], clock)

    def fence(self, warps: np.ndarray) -> None:
        self.tick(warps)
        self.clocks[warps, FENCED] = self.clocks[warps, ORDINARY]

    def is_mapped(self, address: int) -> bool:
        return 0 <= address < len(self.bytes) and self._writes[address >> self._shift, WRITER] != UNMAPPED

    def load(self, addresses: np.ndarray, size: int, threads: np.ndarray) -> np.ndarray:
        """`addresses` has a column for each thread. The result has an opaque element for each address."""
        self._report(*_thread_reads(addresses, size, threads, self._shift, self._writes, self._reads, self.clocks))
        return self.bytes.view(f"V{size}").take(addresses >> (size.bit_length() - 1))

    def store(self, addresses: np.ndarray, values: np.ndarray, threads: np.ndarray, in_flight: bool = False) -> None:
        self._write(addresses, values, threads, False, in_flight)

    def land(self, addresses: np.ndarray, size: int, threads: np.ndarray) -> None:
        """Stores that were in flight become ordinary ones, made now."""
        cells, warps = (addresses >> self._shift)[:, None] + np.arange(size >> self._shift), threads[:, None] >> 5
        self._writes[cells, TIME] = self.clocks[warps, ORDINARY, warps] + 1

    def elements(self, addresses: np.ndarray, dtype: np.dtype, threads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For an atomic operation: the memory as an array, and the indices of these addresses in it."""
        self._write(addresses, np.empty(addresses.shape, dtype), threads, True, False)
        return self.bytes.view(dtype), addresses // dtype.itemsize

    def engine_read(self, chunks: np.ndarray, clock: np.ndarray, agent: int, time: int) -> np.ndarray:
        """A read by TMA or wgmma, started by a warp with this clock."""
        if agent not in self._reader_rows:
            self._reader_rows[agent] = len(self._readers)
            self._readers = np.append(self._readers, agent)
            self._reads = np.concatenate([self._reads, np.zeros_like(self._reads[:1])])
        self._engine(chunks, clock, agent, time, self._reader_rows[agent])
        return self.chunks.take(chunks)

    def engine_write(self, chunks: np.ndarray, values: np.ndarray, clock: np.ndarray, agent: int, time: int) -> None:
        self._engine(chunks, clock, agent, time, -1)
        self.chunks[chunks] = values

    def _write(self, addresses: np.ndarray, values: np.ndarray, threads: np.ndarray, *modes: bool) -> None:
        values = np.ascontiguousarray(values).view(np.uint8).reshape(*addresses.shape, -1)
        state = self.bytes, self._shift, self._writes, self._reads, self._readers, self.clocks
        self._report(*_thread_writes(np.ascontiguousarray(addresses), values, threads, *modes, *state))

    def _engine(self, chunks: np.ndarray, clock: np.ndarray, agent: int, time: int, reader_row: int) -> None:
        state = len(self.clocks), self._shift, self._writes, self._reads, self._readers
        self._report(*_engine_accesses(chunks.ravel(), clock, agent, time, reader_row, *state))

    def _report(self, problem: int, address: int, agent: int) -> None:
        if problem != FINE:
            raise Fault(f"{PROBLEMS[problem].format(list(self._agents)[agent])}, at shared address {address}")
