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
from typing import Any, NamedTuple

from numba import cuda

from fa_numba.algorithm.numbers import inline, int32, quotient
from fa_numba.algorithm.routes import Route, Tiling, Tokens, route_of, routes_in_job, tile_on
from fa_numba.algorithm.rules import Array, Sequences
from fa_numba.algorithm.sequences import span_of
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.algorithm.work_order import Job, job_at
from fa_numba.backends.hopper.call import Call, Side, Source, Unused
from fa_numba.backends.hopper.shapes import GROUP_ROWS
from fa_numba.hardware.copy_engine import store_tile
from fa_numba.hardware.memory import element_address, next_ticket
from fa_numba.hardware.rings import Buffers, Layout, Mailbox, Ring, SharedMemory, Slot
from fa_numba.hardware.shared import SharedTile
from fa_numba.hardware.staging import primitive, scalar
from fa_numba.hardware.tiles import Halves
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


class SideRings(NamedTuple):
    resident: Ring | Unused
    streamed: Ring


class Rings(NamedTuple):
    first: SideRings
    second: SideRings
    bias: Ring | None = None
    outbox: Ring | Unused = None
    exchange: Buffers | Unused = None


class Crew(NamedTuple):
    """The roles that differ from kernel to kernel. Both functions take (call, rings, job, number in that role)."""

    consume: Callable[..., None]  # the number is the warp's
    consumers: int  # warpgroups
    deliver: Callable[..., None]
    couriers: int
    loader_registers: int
    turns: Turns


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
                        _feed(call, call.second, rings.second, None, tiling, job)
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
            _feed(call, call.first, rings.first, rings.bias, tiling, job)
        number = int32(_after(number, call.counter, jobs) + cuda.gridDim.x)
    jobs.send((-1, 0, 0))


@inline
def _after(number: int, counter: Array | None, jobs: Mailbox) -> int:
    if counter is None:
        return number
    return int32(jobs.uniform(next_ticket(counter)))


@inline
def _feed(call: Call, side: Side, rings: SideRings, bias: Ring | None, tiling: Tiling, job: Job) -> None:
    """The resident tile comes after the first streamed one, since the previous job frees its slot last."""
    started = False
    for member in range(routes_in_job(call.geometry, tiling)):
        route = route_of(call.geometry, call.lists, tiling, job, member)
        for step in range(route.walk.steps):
            column, _ = tile_on(route, step)
            _load_streamed(rings.streamed, side.streamed, call, route, column)
            if not started:
                _load_resident(
                    rings.resident, side.resident, Tokens(route.rows.span, quotient(job.head, side.sharing)), job.row
                )
                started = True
            _load_bias(bias, call.bias, route, (column, job.row) if tiling.by_keys else (job.row, column))
    if not started:
        _skip_resident(rings.resident)


def _corner(source: Source, tokens: Tokens, row: Any, column: Any = 0) -> tuple[Any, ...]:
    span, head = tokens.span, source.head_step * tokens.head
    batch = source.batch_step * span.batch
    if source.ragged is None:
        return batch, head, row, column
    return head, source.ragged, batch + span.start + span.length, source.ragged - span.length + row, column


@primitive
def _load_streamed(ring: Ring, source: Source, call: Call, route: Route, column: Any) -> None:
    vectors = []
    if ring.note_bytes and call.statistics is not None:
        batch, head, first = scalar(first_statistic, call.statistics, call.geometry, route.head)
        arrays = call.statistics.lse, call.statistics.delta
        vectors = [element_address(array, (batch, head, first + column)) for array in arrays]
    ring.claim().load(source.tensor_map, _corner(source, route.columns, column), vectors)


@primitive
def _load_resident(ring: Ring | None, source: Source, tokens: Tokens, row: Any) -> None:
    if ring is not None:
        for part in range(ring.dealt):
            ring.claim().load(source.tensor_map, _corner(source, tokens, row + GROUP_ROWS * part))


@primitive
def _skip_resident(ring: Ring | None) -> None:
    if ring is not None:
        for _ in range(ring.dealt):
            ring.claim().skip()


@primitive
def _load_bias(ring: Ring | None, source: Source, route: Route, corner: tuple[Any, Any]) -> None:
    if ring is not None:
        batch, head = source.batch_step * route.head.sequence, source.head_step * route.head.number
        ring.claim().load(source.tensor_map, (batch, head, *corner))


@primitive
def staged_bias(ring: Ring | None, group: Any, columns: int, by_keys: bool) -> Halves | None:
    """This warp's part of the next tile of the bias, if the kernel stages it."""
    if ring is None:
        return None
    slot = ring.acquire()
    bias = (slot.tile.panel(group).T if by_keys else slot.tile.row_block(group, GROUP_ROWS)).read(columns)
    slot.release_by_warp()
    return bias


@primitive
def deliver_tile(slot: Slot, width: int, target: Source, tokens: Tokens, row: Any) -> None:
    store_rows(slot.tile_of_width(width), target, tokens, row)
    slot.free()


@primitive
def store_rows(tile: SharedTile, target: Source, tokens: Tokens, row: Any) -> None:
    store_tile(tile, target.tensor_map, _corner(target, tokens, row))
