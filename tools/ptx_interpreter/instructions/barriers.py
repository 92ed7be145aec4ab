"""Named barriers, mbarriers and fences."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from tools.ptx_interpreter.block import MBarrier
from tools.ptx_interpreter.fault import Fault
from tools.ptx_interpreter.instructions.warps import living_warp, members, whole_warpgroup
from tools.ptx_interpreter.memory import check_alignment
from tools.ptx_interpreter.operands import Operands
from tools.ptx_interpreter.registers import WARP, Lanes
from tools.ptx_interpreter.shared import ORDINARY
from tools.ptx_interpreter.table import Effect, instruction

SCOPE = r"(?:.(?:release|acquire|relaxed|cta|cluster))*.shared(?:::cta|::cluster)?.b64"
NAMED = r"bar(?:rier)?(?:.cta)?"


def _alike(lanes: Lanes, *operands: np.ndarray) -> Iterator[tuple]:
    """Group lanes by the values of some operands. Yields each group, then its values."""
    columns = np.concatenate(operands)
    if lanes.count == 1 or not np.count_nonzero(columns != columns[:, :1]):
        yield lanes, *columns[:, 0].tolist()
        return
    for values in np.unique(columns, axis=1).T:
        yield lanes.where((columns == values[:, None]).all(0)), *values.tolist()


def _arrival(op: Operands, operands: range, waits: bool, vote: Callable | None = None) -> Callable:
    """`operands` are the barrier's name and, if given, its number of threads."""
    sources = [op.source(position, "u32") for position in operands]

    def arrive(block, lanes):
        for group, name, *threads in _alike(lanes, *[read(lanes) for read in sources]):
            if name > 15 or (threads and (threads[0] % WARP or not threads[0])):
                raise Fault(f"there is no barrier {name} for {threads[0] if threads else 'all'} threads")
            expected, warps = threads[0] // WARP if threads else None, group.warps
            while len(warps):
                barrier = block.named_barriers[name]
                if barrier.arrived and (barrier.expected or len(block.alive)) != (expected or len(block.alive)):
                    raise Fault(f"warps disagree on the number of threads at barrier {name}")
                room = expected - barrier.arrived if expected else len(warps)
                entering, warps = warps[:room], warps[room:]
                barrier.expected, barrier.arrived = expected, barrier.arrived + len(entering)
                np.maximum(barrier.gathered, block.shared.release(entering), out=barrier.gathered)
                if vote:
                    barrier.votes += vote(group)[0, np.isin(group.threads // WARP, entering)].tolist()
                if waits:
                    barrier.waiting += entering.tolist()
                    block.at_barrier[entering] = True
                block.open_if_full(name)

    return arrive


def _enter_barrier(op: Operands, reduction: str | None = None, *_: str) -> Callable:
    """A gate that enters warps at a named barrier when it first sees them, and lets them through once it opens."""
    operands = range(1, len(op.first) - 1) if reduction else range(len(op.first))
    arrive, assembled = _arrival(op, operands, True, reduction and op.source(-1, "pred")), living_warp(op)

    def gate(block, lanes):
        if (ready := assembled(block, lanes)) is None:
            return None
        if new := ready.file.lanes(ready.bits & ~block.entered):
            block.entered |= new.bits
            arrive(block, new)
        return ready.where(~block.at_barrier[ready.threads // WARP])

    return gate


@instruction(rf"{NAMED}.sync(?:.aligned)?", gate=_enter_barrier)
def leave_barrier(op: Operands) -> Callable:
    def run(block, lanes):
        block.entered &= ~lanes.bits

    return run


@instruction(rf"{NAMED}.red.(popc|and|or)(?:.aligned)?.(u32|pred)", gate=_enter_barrier)
def reduce_at_barrier(op: Operands, reduction: str, kind: str) -> Callable:
    leave, write, function = leave_barrier(op), op.target(0, kind), {"popc": sum, "and": all, "or": any}[reduction]

    def run(block, lanes):
        leave(block, lanes)
        results = np.array([function(block.votes.get(warp, ())) for warp in range(len(block.alive))])
        write(lanes, results[None, lanes.threads // WARP])

    return run


@instruction(rf"{NAMED}.arrive(?:.aligned)?", gate=living_warp)
def arrive_at_barrier(op: Operands) -> Callable:
    return _arrival(op, range(2), waits=False)


@instruction(r"bar.warp.sync", gate=members)
def synchronise_warp(op: Operands) -> Callable:
    return lambda block, lanes: block.shared.tick(lanes.warps)


@instruction(rf"mbarrier.init{SCOPE}")
def initialise(op: Operands) -> Callable:
    address, count = op.address(0), op.source(1, "u32")

    def run(block, lanes):
        for group, at, expected in _alike(lanes, address(lanes), count(lanes)):
            check_alignment(at, 8)
            if not block.shared.is_mapped(at):
                raise Fault(f"access outside shared memory, at shared address {at}")
            if not 1 <= expected < 2**20:
                raise Fault(f"an mbarrier cannot expect {expected} arrivals")
            warp = int(group.warps[0])
            block.mbarriers[at] = MBarrier(expected, (warp, block.shared.clocks[warp, ORDINARY, warp] + 1))

    return run


@instruction(rf"mbarrier.arrive(.expect_tx)?{SCOPE}")
def arrive(op: Operands, expects: str) -> Callable:
    """The state that it returns is the phase."""
    address, write = op.address(1), op.target(0, "b64")
    amount = op.source(2, "u32") if len(op.first) > 2 else op.reader(["1"], np.dtype(np.uint32))

    def run(block, lanes):
        for group, at, each in _alike(lanes, address(lanes), amount(lanes)):
            barrier, total = block.mbarrier(at, group.warps), each * group.count
            write(group, np.array([[barrier.phase]]))
            np.maximum(barrier.gathered, block.shared.release(group.warps), out=barrier.gathered)
            block.advance(barrier, *((group.count, total) if expects else (total, 0)))

    return run


@instruction(rf"mbarrier.expect_tx{SCOPE}")
def expect(op: Operands) -> Callable:
    address, size = op.address(0), op.source(1, "u32")

    def run(block, lanes):
        for group, at, each in _alike(lanes, address(lanes), size(lanes)):
            block.advance(block.mbarrier(at, group.warps), owed_bytes=each * group.count)

    return run


def _phases(op: Operands) -> Callable:
    """Yields groups of lanes, their barrier, and whether the phase that they ask about is over."""
    address, phase = op.address(1), op.source(2, "u32")

    def phases(block, lanes):
        for group, at, asked in _alike(lanes, address(lanes), phase(lanes)):
            barrier = block.mbarrier(at, group.warps)
            yield group, barrier, (barrier.phase ^ asked) & 1

    return phases


def _phase_over(op: Operands) -> Callable:
    phases = _phases(op)
    return lambda block, lanes: lanes.file.lanes(sum(group.bits for group, _, over in phases(block, lanes) if over))


@instruction(rf"mbarrier.test_wait(?:.parity)?{SCOPE}")
@instruction(rf"mbarrier.try_wait(?:.parity)?{SCOPE}", gate=_phase_over)  # it may wait, and here always does
def wait(op: Operands) -> Callable:
    phases, write = _phases(op), op.target(0, "pred")

    def run(block, lanes):
        for group, barrier, over in phases(block, lanes):
            if over:
                block.shared.acquire(group.warps, barrier.released)
                block.note_wait(barrier, group.warps)
            write(group, np.array([[over]]))

    return run


@instruction(r"fence.proxy.async(?:.shared::cta|.shared::cluster)?")
def proxy_fence(op: Operands) -> Callable:
    return lambda block, lanes: block.shared.fence(lanes.warps)


@instruction(r"griddepcontrol.wait")
def wait_for_previous_kernel(op: Operands) -> Callable:
    def run(block, lanes):
        block.memory.is_stale = False

    return run


@instruction(r"setmaxnreg.(?:inc|dec).sync.aligned.u32", gate=whole_warpgroup)
@instruction(r"fence(?:.sc|.acq_rel)?.(?:cta|gpu|sys)|membar.(?:cta|gl|sys)|fence.proxy.async.global")
@instruction(r"fence.mbarrier_init.release.cluster|griddepcontrol.launch_dependents|nanosleep.u32")
@instruction(r"prefetch(?:.\w+)*(?:::\w+)?|cp.async.bulk.prefetch[\w:.]*|createpolicy[\w:.]*", Effect.STORE)
def no_effect(op: Operands) -> Callable:
    """Global memory is always coherent here, and neither caches nor register budgets are modelled."""
    return lambda block, lanes: None


@instruction(r"trap")
def trap(op: Operands) -> Callable:
    def run(block, lanes):
        raise Fault("the kernel traps")

    return run
