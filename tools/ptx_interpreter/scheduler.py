"""Runs a grid: blocks one after another, and within a block as many threads at once as are at the same step.

Warps run in lockstep, in ranges, where they can. The ranges take turns in a seeded order that changes now
and then, so that one may get far ahead of the others.
"""

from __future__ import annotations

import itertools
import random
import time
from dataclasses import dataclass

import numpy as np

from tools.ptx_interpreter.batching import mentioned_by, written_by
from tools.ptx_interpreter.block import Block
from tools.ptx_interpreter.fault import Fault
from tools.ptx_interpreter.memory import GlobalMemory
from tools.ptx_interpreter.operands import Operands
from tools.ptx_interpreter.program import Program
from tools.ptx_interpreter.registers import WARP, WARPGROUP, Lanes, RegisterFile
from tools.ptx_interpreter.shared import SharedMemory
from tools.ptx_interpreter.steps import Step
from tools.ptx_interpreter.table import Effect

COPIES = ("mov.b32", "mov.f32", "mov.u32")
RESHUFFLE_CHANCE = 0.05  # after each turn
SPLIT_CHANCE = 0.1  # that a block without specialised warps runs as two ranges, which takes twice as long
PATIENCE = 2000  # backward branches in one turn, after which a path may be spinning and gives way


@dataclass(eq=False)
class Path:
    """Lanes that are at the same step."""

    position: int
    lanes: Lanes
    blocked_at: int | None = None  # the block's count of events when its gate was last found shut


class WarpRange:
    def __init__(self, program: Program, block: Block, lanes: Lanes, step_limit: int):
        self.steps, self.block, self.steps_left = program.steps, block, step_limit
        self.paths = {0: Path(0, lanes)}
        self.last_step = self.steps[0]

    def take_turn(self) -> bool:
        """Run one path to its next wait or divergence. False if none can move."""
        free = [position for position, path in self.paths.items() if path.blocked_at is None]
        if free:  # the earliest first, so that it catches up with those it parted from
            self._run(self.paths.pop(min(free)))
            return True
        woken = [position for position, path in self.paths.items() if path.blocked_at != self.block.events]
        if woken:
            self._run(self.paths.pop(self.block.rng.choice(woken)))
        return bool(woken)

    def _place(self, position: int, lanes: Lanes, blocked_at: int | None = None) -> None:
        if position == len(self.steps):
            self.block.exit(lanes.warp_bits)
        elif position in self.paths:
            self.paths[position] = Path(position, lanes.file.lanes(lanes.bits | self.paths[position].lanes.bits))
        else:
            self.paths[position] = Path(position, lanes, blocked_at)

    def _run(self, path: Path) -> None:
        steps, block, others, position, lanes = self.steps, self.block, self.paths, path.position, path.lanes
        warpgroups, end, loops, count, blocked_at = block.warpgroups, len(steps), 0, 0, None
        try:
            while True:
                step = steps[position]
                active = lanes.where(step.guard(lanes)[0]) if step.guard else lanes
                if step.gate and active and (ready := step.gate(block, active)) is not active:
                    held = active.without(ready)
                    if held is lanes:
                        blocked_at = block.events
                        break
                    self._place(position, held, block.events)
                    active, lanes = ready, lanes.without(held)
                count += len(step.batch)
                self.steps_left -= 1
                position += 1
                if active is None:
                    pass
                elif step.target is None:
                    if warpgroups:
                        _check_registers(block, step, active)
                    step.run(block, active)
                    if block.mbarriers and step.rule.effect is Effect.ALONE and block.rng.random() < 0.3:
                        break
                elif active is not lanes:
                    self._place(step.target, active)
                    lanes = lanes.without(active)
                    break
                else:
                    loops, position = loops + (step.target < position), step.target
                    if self.steps_left < 0:
                        raise Fault("the kernel does not end: the limit on steps is reached")
                    if loops > PATIENCE:
                        blocked_at = -1
                        break
                    if others and any(other.blocked_at is None and at < position for at, other in others.items()):
                        break
                if position == end or position in others:
                    break
        except (Fault, NotImplementedError) as error:
            error, step = _culprit(block, step, active, error)
            raise type(error)(f"{error} ({step})") from None
        block.memory.record.instructions += count
        self.last_step = step
        self._place(position, lanes, blocked_at)


def _check_registers(block: Block, step: Step, lanes: Lanes) -> None:
    for warpgroup in block.warpgroups.values():
        if (held := warpgroup.accumulators) and warpgroup.bits & lanes.bits:
            if early := warpgroup.inputs.keys() & step.written:
                raise Fault(f"{min(early)} is written before the wait for a wgmma that reads it")
            for instruction in () if held.keys().isdisjoint(step.mentioned) else step.batch:
                names = mentioned_by(instruction)
                if instruction.opcode in COPIES and names[1] in held:
                    held[names[0]] = held[names[1]]  # NVVM's copies are no use of it: ptxas gives both one register
                    continue
                chained = len(written_by(instruction)) if step.rule.effect is Effect.CHAIN else 0
                if early := held.keys() & names[chained:]:
                    raise Fault(f"{min(early)} is used before the wait for the wgmma that writes it")


def _culprit(block: Block, step: Step, lanes: Lanes, error: Exception) -> tuple[Exception, Step]:
    """Find which instruction of a batch is at fault, by running them again one at a time."""
    for instruction in step.batch if len(step.batch) > 1 else ():
        single = Step(Operands([instruction], step.operands.places, step.operands.symbols))
        try:
            _check_registers(block, single, lanes)
            single.run(block, lanes)
        except (Fault, NotImplementedError) as own_error:
            return own_error, single
    return error, step


def _special_registers(threads: int, blocks: int, index: int, shared_bytes: int) -> dict[str, np.ndarray | int]:
    thread = np.arange(threads)
    own = 1 << thread % WARP
    return {
        **{f"%{name}.{axis}": int(name[0] == "n") for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "yz"},
        **{"%tid.x": thread, "%ntid.x": threads, "%ctaid.x": index, "%nctaid.x": blocks},
        **{"%laneid": thread % WARP, "%warpid": thread // WARP, "%dynamic_smem_size": shared_bytes},
        **{"%lanemask_eq": own, "%lanemask_lt": own - 1, "%lanemask_le": 2 * own - 1},
        **{"%lanemask_ge": -own, "%lanemask_gt": -2 * own},
        **{"%clock": time.perf_counter_ns() % 2**31, "%globaltimer_lo": time.time_ns() % 2**31},
    }


def _run_block(program: Program, block: Block, file: RegisterFile, step_limit: int) -> None:
    rng, cuts = block.rng, [0, file.threads]
    if program.specialised:
        cuts[1:1] = range(WARPGROUP, file.threads, WARPGROUP)
    elif file.threads > WARP and rng.random() < SPLIT_CHANCE:
        cuts.insert(1, rng.randrange(WARP, file.threads, WARP))
    ranges = [WarpRange(program, block, file.lanes(2**b - 2**a), step_limit) for a, b in itertools.pairwise(cuts)]
    actors = [*(warps.take_turn for warps in ranges), block.finish_a_copy]
    rng.shuffle(actors)
    while any(actor() for actor in actors):
        if rng.random() < RESHUFFLE_CHANCE:
            rng.shuffle(actors)
    stuck = [
        f"{path.lanes.count} threads of warps {path.lanes.warps.tolist()} wait ({program.steps[position]})"
        for warps in ranges
        for position, path in warps.paths.items()
    ]
    if stuck:
        raise Fault("deadlock: " + "; ".join(stuck))
    try:
        block.check_end()
    except Fault as fault:
        raise Fault(f"{fault} ({ranges[0].last_step})") from None


def run_grid(
    program: Program,
    threads: int,
    shared_bytes: int,
    memory: GlobalMemory,
    rng: random.Random,
    step_limit: int,
    uses_pdl: bool,
) -> None:
    idle, record = program.idle_registers[threads], memory.record
    file = idle.pop() if idle else RegisterFile(program.register_counts, threads)
    file.poison()
    arrays = [*program.ranges["shared"], range(program.dynamic_start, program.dynamic_start + shared_bytes)]
    for index in rng.sample(range(record.blocks), record.blocks):
        for name, value in _special_registers(threads, record.blocks, index, shared_bytes).items():
            if name in program.places:
                file.arrays[4][program.places[name][1]] = value
        memory.is_stale = uses_pdl
        shared = SharedMemory(arrays, program.cell_bytes, threads // WARP)
        try:
            with np.errstate(all="ignore"):
                _run_block(program, Block(threads, memory, shared, program.local_bytes, rng), file, step_limit)
        except Fault as fault:
            raise Fault(f"{record.name}, block {index}: {fault}") from None
    idle.append(file)
