"""Loads into shared memory that the threads issue themselves, 16 bytes each. Rows start on 16-byte boundaries."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from fa_numba.dsl.structs import Struct, intrinsic
from fa_numba.dsl.values import Value, i32, operand_list, ptx, select
from fa_numba.hardware.constants import AMPERE, CHUNK_BYTES, ROW_THREADS, SWIZZLE_BYTES
from fa_numba.hardware.elements import Element
from fa_numba.hardware.gmem import RowAddress
from fa_numba.hardware.smem import Buffer, SharedTile, read_row_vector, swizzled
from fa_numba.hardware.tiles import Dual
from fa_numba.hardware.tma import fence_async_proxy
from fa_numba.hardware.warps import thread

_COPY = "cp.async.cg.shared.global.L2::128B"
AbsentRows = dict[int, Value] | None  # for each of a thread's `own_rows`, whether it is zero and not read


@dataclass(frozen=True)
class PendingCopies(Struct):
    """Copies that are under way. Add two to wait for both.

    Turing has no cp.async, so there the data waits in registers: an address, a condition and the words for each copy.
    """

    asynchronous: bool
    held: tuple[tuple[Any, ...], ...] = ()

    def __add__(self, other: PendingCopies) -> PendingCopies:
        return PendingCopies(self.asynchronous, self.held + other.held)

    def wait(self) -> None:
        """Waits for the copies. Every thread of the block calls this, and it is also a barrier."""
        if self.asynchronous:
            ptx("cp.async.wait_all;")
        self.add_to_group()
        ptx("bar.sync 0;")

    def add_to_group(self) -> None:
        """Leaves the waiting to `wait_for_groups`, in a kernel that keeps several copy groups in flight."""
        for address, takes_part, *words in self.held:
            store = f"st.shared.v4.b32 [$0], {operand_list(1, 4)};" if len(words) == 4 else "st.shared.b32 [$0], $1;"
            ptx(store, address, *words, when=takes_part)


@intrinsic
def commit_group(element: Element) -> None:
    """Closes the current group of copies, which may be empty."""
    if element.capability >= AMPERE:
        ptx("cp.async.commit_group;")


@intrinsic
def wait_for_groups(element: Element, pending: int, for_wgmma: bool = False) -> None:
    """Waits for all but the `pending` newest groups. Every thread of the block calls this, and it is also a barrier."""
    if element.capability >= AMPERE:
        ptx(f"cp.async.wait_group {pending};")
    if for_wgmma:
        fence_async_proxy()
    ptx("bar.sync 0;")


@intrinsic
def wait_for_own_copies() -> None:
    """Waits for this thread's copies. After a barrier, wgmma may read what they wrote."""
    ptx("cp.async.wait_all;")
    fence_async_proxy()


def own_rows(rows: int, threads: int) -> dict[int, Value]:
    """The rows of which `load_rows` has this thread load a part, by their `ahead`."""
    return {ahead: thread() // ROW_THREADS + ahead for ahead in range(0, rows, threads // ROW_THREADS)}


def load_rows(
    tile: SharedTile, row_address: RowAddress, rows: Value, columns: Value, threads: int, absent: AbsentRows = None
) -> PendingCopies:
    """A block's `threads` start to fill a tile. All but its first `rows` and `columns` is zero, and is not read."""
    # An FP8 tile may be paged, and so must follow `own_rows`.
    row_threads = ROW_THREADS if tile.element.is_float8 else min(ROW_THREADS, tile.row_bytes // CHUNK_BYTES)
    own, byte, stride = thread() // row_threads, thread() % row_threads * CHUNK_BYTES, threads // row_threads
    row_bytes = i32(columns) * tile.element.nbytes
    places = {phase: swizzled(own + phase, byte) for phase in range(0, 8, math.gcd(stride, 8))}  # it repeats in 8 rows
    starts = range(0, tile.row_bytes, SWIZZLE_BYTES)
    limits = [select(byte + start < row_bytes, i32(rows) - own, 0) for start in starts]
    copies = PendingCopies(tile.element.capability >= AMPERE)
    for ahead in range(0, tile.rows, stride):
        source = row_address(own, ahead) + byte
        takes_part = own < tile.rows - ahead if ahead + stride > tile.rows else None
        for start, limit in zip(starts, limits, strict=True):
            target = tile.at(places[ahead % 8], start) + ahead // 8 * 8 * SWIZZLE_BYTES
            exists = limit > (ahead if absent is None else select(absent[ahead], i32(2**31 - 1), ahead))
            copies += _load_chunk(tile.element, target, source + start, exists, takes_part)
    return copies


def load_scales(tile: SharedTile, address: Value, rows: Value) -> PendingCopies:
    """Starts to load the scales of a tile of `pairs`, with a thread for each row. Those past `rows` are zero."""
    target, source, takes_part = tile.scales + 4 * thread(), address + 4 * thread(), thread() < tile.rows
    exists = takes_part & (thread() < i32(rows))
    if tile.element.capability < AMPERE:
        word = ptx("ld.global.b32 $0, [$1];", source, updated=[i32(0)], when=exists)
        return PendingCopies(False, ((target, takes_part, *word),))
    ptx("cp.async.ca.shared.global [$0], [$1], 4, $2;", target, source, i32(exists) * 4, when=takes_part)
    return PendingCopies(True)


def _load_chunk(
    element: Element, target: Value, source: Value, exists: Value, takes_part: Value | None
) -> PendingCopies:
    """Starts to copy 16 bytes, or to write zeros unless the source `exists`."""
    if element.capability < AMPERE:
        load = f"ld.global.v4.b32 {operand_list(0, 4)}, [$4];"
        words = ptx(load, source, updated=[i32(0)] * 4, when=exists if takes_part is None else exists & takes_part)
        return PendingCopies(False, ((target, takes_part, *words),))
    tests = "setp.eq.s32 absent, $2, 0; setp.ne.s32 run, $3, 0;"
    copy = f"{'@run ' * (takes_part is not None)}{_COPY} [$0], [$1], {CHUNK_BYTES}, absent;"
    flags = i32(exists), i32(1 if takes_part is None else takes_part)
    ptx(f"{{ .reg .pred absent, run; {tests} {copy} }}", target, source, *flags)
    return PendingCopies(True)


@dataclass(frozen=True)
class VectorPair(Struct):
    """Uses each stage of a buffer for two row vectors of sums, with `columns` numbers each."""

    buffer: Buffer
    columns: int

    @property
    def vector_bytes(self) -> int:
        return self.columns * self.buffer.element.sum_type.bitwidth // 8

    def load(self, stage: Any, addresses: Any, exist: Value) -> PendingCopies:
        """Starts to load the vectors from two addresses, and for dual numbers their tangents from two more."""
        addresses, copies = [*addresses], PendingCopies(self.buffer.element.capability >= AMPERE)
        byte, nbytes, target = thread() * CHUNK_BYTES, self.vector_bytes, self.buffer.stage(stage).address
        for index in range(0, len(addresses), 2):
            source = select(byte < nbytes, addresses[index], addresses[index + 1] - nbytes) + byte
            copies += _load_chunk(self.buffer.element, target + index * nbytes + byte, source, exist, byte < 2 * nbytes)
        return copies

    def read(self, stage: Any, index: int) -> Any:
        element, start = self.buffer.element, self.buffer.stage(stage).address
        found = [
            read_row_vector(start + self.vector_bytes * each, self.columns, element.sum_type)
            for each in ((index, index + 2) if element.is_dual else (index,))
        ]
        return Dual(*found) if element.is_dual else found[0]
