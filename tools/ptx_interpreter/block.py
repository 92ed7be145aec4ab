"""The state of one thread block."""

from __future__ import annotations

import random
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from tools.ptx_interpreter.fault import Fault
from tools.ptx_interpreter.memory import GlobalMemory, LocalMemory
from tools.ptx_interpreter.registers import WARP, WARPGROUP
from tools.ptx_interpreter.shared import AGENTS, ORDINARY, SharedMemory


def _no_time() -> np.ndarray:
    return np.zeros((2, AGENTS), np.int32)


@dataclass(eq=False)
class MBarrier:
    expected: int
    initialised: tuple[int, int]  # by which warp, and when
    arrived: int = 0
    owed_bytes: int = 0
    phase: int = 0
    copies_started: int = 0
    copies_in_flight: list[tuple[int, int]] = field(default_factory=list)  # agent and bytes, oldest first
    gathered: np.ndarray = field(default_factory=_no_time)
    released: np.ndarray = field(default_factory=_no_time)  # by the last complete phase
    waits: dict[int, tuple[int, int]] = field(default_factory=dict)  # for that phase: see `Block.note_wait`


@dataclass
class NamedBarrier:
    expected: int | None = None  # warps; None for all that have not exited
    arrived: int = 0
    waiting: list[int] = field(default_factory=list)
    votes: list[bool] = field(default_factory=list)
    gathered: np.ndarray = field(default_factory=_no_time)


@dataclass
class Queue:
    """Asynchronous work in commit groups. Its time is the number of the group, counted from 1."""

    agent: int
    committed: int = 0
    retired: int = 0
    last_used: int = 0

    def add(self) -> int:
        self.last_used = self.committed + 1
        return self.last_used

    def wait(self, may_remain: int, shared: SharedMemory, warps: np.ndarray | int) -> None:
        self.retired = max(self.retired, self.committed - may_remain)
        shared.clocks[warps, ORDINARY, self.agent] = self.retired


@dataclass
class Warpgroup:
    """The wgmma that a warpgroup has in flight, and the group that holds each of their registers."""

    queue: Queue
    bits: int
    fenced: bool = False
    accumulators: dict[str, int] = field(default_factory=dict)
    inputs: dict[str, int] = field(default_factory=dict)


class Block:
    def __init__(self, threads: int, memory: GlobalMemory, shared: SharedMemory, local_bytes: int, rng: random.Random):
        self.memory, self.shared, self.local, self.rng = memory, shared, LocalMemory(threads, local_bytes), rng
        self.alive = np.full(threads // WARP, 2**32 - 1, np.uint32)  # each warp's lanes that have not exited
        self.events = 0  # grows whenever a blocked thread may have become free
        self.mbarriers: dict[int, MBarrier] = {}
        self.named_barriers: dict[int, NamedBarrier] = defaultdict(NamedBarrier)
        self.entered = 0  # the bits of the threads that have entered a named barrier and not left it
        self.at_barrier = np.zeros(threads // WARP, bool)  # the warps for which it has yet to open
        self.votes: dict[int, list[bool]] = {}  # what each warp's last named barrier collected
        self.warpgroups: dict[int, Warpgroup] = {}
        self.bulk_stores: dict[int, Queue] = {}  # by thread
        self.copy_groups = np.zeros(threads, int)  # how many each thread has committed, of cp.async
        self.copies: list[tuple[np.ndarray, np.ndarray, np.ndarray, int]] = []  # addresses, threads, groups, size

    def mbarrier(self, address: int, warps: np.ndarray) -> MBarrier:
        barrier = self.mbarriers.get(address)
        if barrier is None:
            raise Fault(f"no mbarrier.init has made a barrier at shared address {address}")
        warp, time = barrier.initialised
        if any(self.shared.clocks[other, ORDINARY, warp] < time and other != warp for other in warps.tolist()):
            raise Fault(f"race: no barrier orders this after the mbarrier.init by warp {warp}")
        return barrier

    def advance(self, barrier: MBarrier, arrivals: int = 0, owed_bytes: int = 0) -> None:
        barrier.arrived += arrivals
        barrier.owed_bytes += owed_bytes
        if barrier.arrived > barrier.expected and barrier.owed_bytes:
            raise Fault(f"more than the expected {barrier.expected} arrivals in one phase of an mbarrier")
        if barrier.arrived >= barrier.expected and not barrier.owed_bytes:
            self._check_waits(barrier)
            phases, barrier.arrived = divmod(barrier.arrived, barrier.expected)
            barrier.phase, barrier.released = barrier.phase + phases, barrier.gathered.copy()
            self.events += 1

    def note_wait(self, barrier: MBarrier, warps: np.ndarray) -> None:
        """Records each warp's time, and the number of its warpgroup's next group of wgmma."""
        for warp in warps.tolist():
            warpgroup = self.warpgroups.get(warp * WARP // WARPGROUP)
            next_group = warpgroup.queue.committed + 1 if warpgroup else 1
            barrier.waits[warp] = self.shared.clocks[warp, ORDINARY, warp] + 1, next_group

    def _check_waits(self, barrier: MBarrier) -> None:
        """A warp that waits too late sees the same parity again, and hangs. So each wait must precede the next phase.

        The end of a later wgmma shows that too, since all four warps have issued it.
        """
        known = barrier.gathered[ORDINARY]
        for warp, (time, next_group) in barrier.waits.items():
            warpgroup = self.warpgroups.get(warp * WARP // WARPGROUP)
            if known[warp] < time and not (warpgroup and known[warpgroup.queue.agent] >= next_group):
                raise Fault(f"race: warp {warp} may miss a phase, as nothing orders the next one after its wait")
        barrier.waits.clear()

    def finish_a_copy(self) -> bool:
        """Let one bulk load report to its mbarrier, if any is in flight."""
        busy = [barrier for barrier in self.mbarriers.values() if barrier.copies_in_flight]
        if busy:
            barrier = self.rng.choice(busy)
            agent, size = barrier.copies_in_flight.pop(0)
            barrier.gathered[ORDINARY, agent] = barrier.copies_started - len(barrier.copies_in_flight)
            self.advance(barrier, owed_bytes=-size)
        return bool(busy)

    def open_if_full(self, name: int) -> None:
        barrier = self.named_barriers[name]
        if barrier.arrived >= (barrier.expected or np.count_nonzero(self.alive)):
            self.shared.acquire(barrier.waiting, barrier.gathered)
            self.at_barrier[barrier.waiting] = False
            self.votes.update(dict.fromkeys(barrier.waiting, barrier.votes))
            del self.named_barriers[name]
            self.events += 1

    def exit(self, warp_bits: np.ndarray) -> None:
        self.alive &= ~warp_bits
        self.events += 1
        for name, barrier in list(self.named_barriers.items()):
            if barrier.expected is None:  # it counts the warp as arrived, and so orders what the warp did
                np.maximum(barrier.gathered, self.shared.release(np.flatnonzero(warp_bits)), out=barrier.gathered)
                self.open_if_full(name)

    def check_end(self) -> None:
        """The next block gets this one's shared memory."""
        if any(queue.retired < queue.last_used for queue in self.bulk_stores.values()):
            raise Fault("the block ends before the wait for a bulk store, which still reads its shared memory")
