"""The frame of every Hopper kernel: one block stays on each multiprocessor, and its warps have roles.

| Warp | Role |
|---|---|
| 0 | Picks the jobs, tells the others, and loads the first side's tiles |
| 1 | Loads the second side's tiles |
| 2, 3 | Couriers, which carry results to global memory |
| 4 and up | Consumers: warpgroups that do the arithmetic for 64 rows each |
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numba import cuda

from fa_numba.algorithm.mainloop import Tiling
from fa_numba.algorithm.params import Array, Sequences
from fa_numba.algorithm.scheduler import WorkTile, work_tile_at
from fa_numba.algorithm.sequences import seq_info_of
from fa_numba.backends.hopper.params import Call
from fa_numba.backends.hopper.producer import Rings, feed
from fa_numba.dsl.numbers import inline, int32
from fa_numba.hardware.gmem import next_ticket
from fa_numba.hardware.pipeline import Layout, Mailbox, SharedMemory
from fa_numba.hardware.warps import (
    WARP,
    WARPGROUP,
    Turns,
    elected,
    give_up_registers,
    grid_dependency_wait,
    take_registers,
    warp_number,
)
from fa_numba.runtime.program import Kernel

WARP_ROWS, GROUP_WARPS = 16, 4


class Crew(NamedTuple):
    """The roles that differ from kernel to kernel. Both functions take (call, rings, job, number in that role)."""

    consume: Callable[..., None]  # the number is the warp's
    consumers: int  # warpgroups
    deliver: Callable[..., None]
    couriers: int
    loader_registers: int
    turns: Turns = Turns(0, 0)  # by default the consumers take none


def hopper_kernel(name: str, memory: SharedMemory, rings: Rings, tiling: Tiling, crew: Crew) -> Kernel:
    consume, consumers, deliver, couriers, loader_registers, turns = crew
    layout = Layout((memory.mailbox(WorkTile, readers=1 + couriers + GROUP_WARPS * consumers), rings))
    threads, by_keys = WARPGROUP * (1 + consumers), tiling.by_keys
    registers, spare_registers = _share_registers(consumers, loader_registers)

    def kernel(call: Call) -> None:
        work_tiles, rings = layout.open()
        grid_dependency_wait()
        warp = warp_number()
        if warp < GROUP_WARPS:
            give_up_registers(spare_registers)
            if warp < 2 + couriers and elected():
                if warp == 0:
                    _lead(call, call.shape.keys if by_keys else call.shape.queries, rings, work_tiles, tiling)
                    return
                work = work_tiles.receive()
                while work.sequence >= 0:
                    if warp == 1:
                        feed(call, call.second, rings.second, None, tiling, work)
                    else:
                        deliver(call, rings, work, int32(warp - 2))
                    work = work_tiles.receive()
        else:
            take_registers(registers)
            turns.begin((warp >> 2) - 1)
            work = work_tiles.receive(whole_warp=True)
            while work.sequence >= 0:
                consume(call, rings, work, int32(warp - GROUP_WARPS))
                work = work_tiles.receive(whole_warp=True)

    kernel.__name__ = name
    return Kernel(cuda.jit(kernel), threads, memory.nbytes, uses_pdl=True)


def _share_registers(consumers: int, loader_wants: int) -> tuple[int, int]:
    """For each thread of a consumer, and of the first warpgroup. A block has 65,536, which come in eights."""
    pool = 2**16 // WARPGROUP // (1 + consumers) // 8 * 8 * (1 + consumers)
    least_for_loader = loader_wants if consumers == 2 else 24  # more consumers have none to spare
    each = (pool - least_for_loader) // consumers // 8 * 8
    return each, pool - each * consumers


def build_counter() -> Kernel:
    """Zero the counter that hands out jobs. Unlike a plain fill, this overlaps the kernels on either side."""

    @cuda.jit
    def hopper_counter(counter: Array) -> None:
        grid_dependency_wait()
        counter[0] = 0  # by every lane alike

    return Kernel(hopper_counter, WARP, uses_pdl=True)


@inline
def _lead(call: Call, side: Sequences, rings: Rings, work_tiles: Mailbox, tiling: Tiling) -> None:
    number = cuda.blockIdx.x
    while number < call.schedule.work_tiles:
        work = work_tile_at(call.schedule, side, call.shape.sequences, number, tiling.rows)
        if work.row < seq_info_of(side, work.sequence).length:
            work_tiles.send(work)
            feed(call, call.first, rings.first, rings.bias, tiling, work)
        if call.counter.size:
            number = work_tiles.uniform(next_ticket(call.counter))
        number = int32(number + cuda.gridDim.x)
    work_tiles.send((-1, 0, 0))
