"""Pipelines: rings of shared-memory slots that pass from role to role.

    producer:  ring.claim().load(...)        consumer:  slot = ring.acquire(); ...; slot.release()

A consumer can also send a slot on with a result in it, and a third role then frees it:

    consumer:  slot.hand_over()              courier:   slot = ring.collect(); ...; slot.free()

Every thread counts the slots that it has taken from each ring; stages and barrier phases follow from that count.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fa_numba.dsl.structs import Struct
from fa_numba.dsl.values import I32, Value, count_up, i32, new_counter, ptx, shared_base
from fa_numba.hardware import tma
from fa_numba.hardware.smem import SharedTile, read_row_vector
from fa_numba.hardware.tiles import Tile
from fa_numba.hardware.warps import WARP, WARPGROUP, from_first_lane, lane, sync_warp, thread

_LOADED, _WRITTEN, _FREE = 0, 8, 16  # each slot's three barriers
_SPARE_WORD, _BARRIER_BYTES = 24, 32
_SMALL_BYTES = 3 * 1024  # leaves 224 KiB for tiles


@dataclass(frozen=True)
class Ring(Struct):
    """Offsets count from the start of shared memory."""

    tile: SharedTile | None
    stages: int
    readers: int  # releases that free a slot
    dealt: int  # slots are dealt in turn to this many consumers, each of which takes only its own
    start: int
    slot_bytes: int
    notes: int  # each slot also has a few bytes of notes: row vectors, or a message
    note_bytes: int
    barriers: int
    taken: Any = None  # this thread's count

    def claim(self, consumer: Any = None) -> Slot:
        """The next slot, once it is free."""
        return self._next(consumer).wait(_FREE)

    def acquire(self, consumer: Any = None) -> Slot:
        """The next slot, once it is loaded."""
        return self._next(consumer).wait(_LOADED)

    def collect(self, consumer: Any = None) -> Slot:
        """The next slot, once a result is handed over in it."""
        return self._next(consumer).wait(_WRITTEN)

    def _next(self, consumer: Any) -> Slot:
        count, ring = count_up(self.taken), replace(self, taken=None)
        if consumer is None:
            return Slot(ring, count % self.stages, count // self.stages & 1)
        depth = self.stages // self.dealt
        return Slot(ring, count % depth * self.dealt + consumer, count // depth & 1)


@dataclass(frozen=True)
class Slot(Struct):
    ring: Ring
    stage: Value
    lap: Value

    @property
    def tile(self) -> SharedTile:
        assert self.ring.tile is not None
        return replace(self.ring.tile, address=shared_base() + self.ring.start + self.stage * self.ring.slot_bytes)

    def tile_of_width(self, columns: int) -> SharedTile:
        """The slot's memory as the tile of a result."""
        tile = replace(self.tile, columns=columns)
        assert tile.nbytes <= self.ring.slot_bytes
        return tile

    @property
    def notes(self) -> Value:
        return shared_base() + self.ring.notes + self.stage * self.ring.note_bytes

    @property
    def spare_word(self) -> Value:
        return self._barrier(_SPARE_WORD)

    def load(self, tensor_map: Value, corner: Sequence[Any], vectors: Sequence[Value] = ()) -> None:
        """Start to fill the slot. `vectors` are addresses of a float32 for each of the tile's rows."""
        tile, barrier, vectors = self.tile, self._barrier(_LOADED), [*vectors]
        nbytes = tile.nbytes + 4 * tile.rows * len(vectors)
        ptx(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {nbytes};", barrier)
        tma.load_tile(tile, tensor_map, corner, barrier)
        for index, source in enumerate(vectors):
            tma.load_bytes(self.notes + 4 * tile.rows * index, source, 4 * tile.rows, barrier)

    def vector(self, index: int) -> Tile:
        """One of the vectors that came with the tile, as a row vector."""
        return read_row_vector(self.notes + 4 * self.tile.rows * index, self.tile.rows)

    def skip(self) -> None:
        """Pass the slot on with no tile in it."""
        self._arrive(_LOADED)

    def release(self, when: Any = True) -> None:
        """For a warpgroup whose last use of the slot was a matmul, which its four warps end together."""
        self._arrive(_FREE, (thread() % WARPGROUP).equals(0) & when)

    def release_by_warp(self) -> None:
        sync_warp()
        self._arrive(_FREE, lane().equals(0))

    def free(self) -> None:
        """For a role of one thread."""
        self._arrive(_FREE)

    def hand_over(self) -> None:
        """A warpgroup has written its result."""
        tma.publish_writes()
        sync_warp()
        self._arrive(_WRITTEN, lane().equals(0))

    def wait(self, event: int) -> Slot:
        """A new barrier counts as having ended the lap before the first, so every slot starts free."""
        lap = self.lap ^ 1 if event == _FREE else self.lap
        poll = "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra again; }"
        ptx(poll, self._barrier(event), lap)
        return self

    def _barrier(self, event: int) -> Value:
        return shared_base() + (self.ring.barriers + event) + self.stage * _BARRIER_BYTES

    def _arrive(self, event: int, when: Value | None = None) -> None:
        ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", self._barrier(event), when=when)


@dataclass(frozen=True)
class Mailbox(Struct):
    """Passes a named tuple of a few integers from one thread to all its readers."""

    ring: Ring
    message: Any  # the tuple's class

    def send(self, message: Sequence[Any]) -> None:
        slot = self.ring.claim()
        for index, number in enumerate(message):
            ptx("st.shared.b32 [$0], $1;", slot.notes + 4 * index, i32(number))
        slot.skip()

    def uniform(self, number: Value) -> Value:
        """Pass the sender's number through shared memory, after which ptxas lets it live in a uniform register."""
        spare = Slot(self.ring, i32(0), i32(0)).spare_word
        ptx("st.volatile.shared.b32 [$0], $1;", spare, i32(number))
        return ptx("ld.volatile.shared.b32 $0, [$1];", spare, outputs=[I32])[0]

    def receive(self, whole_warp: bool = False) -> Any:
        slot = self.ring.acquire()
        addresses = [slot.notes + 4 * index for index in range(len(self.message._fields))]
        numbers = [ptx("ld.shared.b32 $0, [$1];", address, outputs=[I32])[0] for address in addresses]
        if whole_warp:
            numbers = [*map(from_first_lane, numbers)]
            slot.release_by_warp()
        else:
            slot.free()
        return self.message(*numbers)


class SharedMemory:
    """Lays out a kernel's shared memory: barriers and notes in the first pages, and then the tiles."""

    def __init__(self) -> None:
        self._small, self.nbytes = 0, _SMALL_BYTES

    def tiles(self, tile: SharedTile, count: int) -> Buffers:
        """Plain buffers, with no barriers."""
        return Buffers(tile, count, self._take(count * tile.nbytes))

    def ring(
        self, tile: SharedTile, stages: int, readers: int, *, dealt: int = 1, vectors: int = 0, slot_bytes: int = 0
    ) -> Ring:
        """`stages` is for each consumer, if the slots are dealt."""
        stages, slot_bytes, note_bytes = stages * dealt, max(slot_bytes, tile.nbytes), 4 * tile.rows * vectors
        start, notes = self._take(stages * slot_bytes), self._take_small(stages * note_bytes)
        barriers = self._take_small(stages * _BARRIER_BYTES)
        return Ring(tile, stages, readers, dealt, start, slot_bytes, notes, note_bytes, barriers)

    def mailbox(self, message: Any, readers: int, stages: int = 2) -> Mailbox:
        note_bytes = 4 * len(message._fields)
        notes, barriers = self._take_small(stages * note_bytes), self._take_small(stages * _BARRIER_BYTES)
        return Mailbox(Ring(None, stages, readers, 1, 0, 0, notes, note_bytes, barriers), message)

    def _take(self, nbytes: int) -> int:
        assert nbytes % 1024 == 0, "the swizzle repeats every 1,024 bytes"
        self.nbytes += nbytes
        return self.nbytes - nbytes

    def _take_small(self, nbytes: int) -> int:
        start, self._small = self._small, self._small + -(-nbytes // 16) * 16
        assert self._small <= _SMALL_BYTES
        return start


@dataclass(frozen=True)
class Buffers(Struct):
    """Tiles that are used in rotation."""

    tile: SharedTile
    count: int
    start: int
    taken: Any = None

    def next(self) -> SharedTile:
        stage = count_up(self.taken) % self.count
        return replace(self.tile, address=shared_base() + self.start + stage * self.tile.nbytes)


@dataclass(frozen=True)
class Layout(Struct):
    """A named tuple, nested at will, of all the rings and buffers of a kernel."""

    parts: Any

    def open(self) -> Any:
        """The same tuple, ready for use. Every thread of the block calls this first."""
        opened = _opened(self.parts)
        tma.publish_writes()
        ptx("bar.sync 0;")
        return opened


def _opened(part: Any) -> Any:
    if isinstance(part, tuple):
        return getattr(part, "_make", tuple)(map(_opened, part))
    if isinstance(part, Mailbox):
        return replace(part, ring=_opened(part.ring))
    if isinstance(part, Ring):
        slot = Slot(part, thread(), i32(0))
        for event, arrivals in ((_LOADED, 1), (_WRITTEN, WARPGROUP // WARP), (_FREE, part.readers)):
            ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", slot._barrier(event), when=thread() < part.stages)
    return replace(part, taken=new_counter()) if isinstance(part, Ring | Buffers) else part
