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
from fa_numba.algorithm.scheduler import Job, job_at
from fa_numba.algorithm.sequences import span_of
from fa_numba.backends.hopper.params import Call
from fa_numba.backends.hopper.producer import Rings, feed
from fa_numba.dsl.numbers import inline, int32
from fa_numba.hardware.gmem import next_ticket
from fa_numba.hardware.pipeline import Layout, Mailbox, SharedMemory
from fa_numba.hardware.warps import (
    WARP,
    WARPGROUP,
    Turns,
    await_earlier_kernels,
    elected,
    give_up_registers,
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
    layout = Layout((memory.mailbox(Job, readers=1 + couriers + GROUP_WARPS * consumers), rings))
    threads, by_keys = WARPGROUP * (1 + consumers), tiling.by_keys
    registers, spare_registers = _share_registers(consumers, loader_registers)

    def kernel(call: Call) -> None:
        jobs, rings = layout.open()
        await_earlier_kernels()
        warp = warp_number()
        if warp < GROUP_WARPS:
            give_up_registers(spare_registers)
            if warp < 2 + couriers and elected():
                if warp == 0:
                    _lead(call, call.geometry.keys if by_keys else call.geometry.queries, rings, jobs, tiling)
                    return
                job = jobs.receive()
                while job.sequence >= 0:
                    if warp == 1:
                        feed(call, call.second, rings.second, None, tiling, job)
                    else:
                        deliver(call, rings, job, int32(warp - 2))
                    job = jobs.receive()
        else:
            take_registers(registers)
            turns.begin((warp >> 2) - 1)
            job = jobs.receive(whole_warp=True)
            while job.sequence >= 0:
                consume(call, rings, job, int32(warp - GROUP_WARPS))
                job = jobs.receive(whole_warp=True)

    kernel.__name__ = name
    return Kernel(cuda.jit(kernel), threads, memory.nbytes, starts_early=True)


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
        await_earlier_kernels()
        counter[0] = 0  # by every lane alike

    return Kernel(hopper_counter, WARP, starts_early=True)


@inline
def _lead(call: Call, side: Sequences, rings: Rings, jobs: Mailbox, tiling: Tiling) -> None:
    number = cuda.blockIdx.x
    while number < call.order.jobs:
        job = job_at(call.order, side, call.geometry.sequences, number, tiling.rows)
        if job.row < span_of(side, job.sequence).length:
            jobs.send(job)
            feed(call, call.first, rings.first, rings.bias, tiling, job)
        if call.counter.size:
            number = jobs.uniform(next_ticket(call.counter))
        number = int32(number + cuda.gridDim.x)
    jobs.send((-1, 0, 0))
