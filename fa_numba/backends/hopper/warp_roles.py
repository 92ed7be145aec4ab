"""The skeleton of every Hopper kernel. It is persistent, with one block on each multiprocessor, and warp-specialised.

| Warp | Role |
|---|---|
| 0 | Producer. It also draws the work tiles, and sends them to the other warps |
| 1 | Second producer |
| 2, 3 | Store warps, which write results to global memory |
| 4 and up | Consumers: warpgroups that do the arithmetic for 64 rows each |
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda

from fa_numba.algorithm.mainloop import Tiling
from fa_numba.algorithm.prompt_scheduler import TileCounts, count_tiles, counted_tile_at, work_tile_count
from fa_numba.algorithm.scheduler import WorkTile
from fa_numba.algorithm.sequences import seq_info_of
from fa_numba.backends.hopper.params import Params, Traits
from fa_numba.dsl.numbers import inline, int32
from fa_numba.hardware.constants import WARPGROUP, WARPGROUP_WARPS
from fa_numba.hardware.named_barriers import PingPong
from fa_numba.hardware.pipeline import MessagePipeline, PipelineLayout, SharedStorage
from fa_numba.hardware.tile_counter import draw_number, start_counter
from fa_numba.hardware.warps import elected, give_up_registers, grid_dependency_wait, take_registers, warp_number
from fa_numba.runtime.program import Kernel


class WarpRoles(NamedTuple):
    """A kernel's functions. Each takes (params, smem, work), and the last two also the warp's number in its role."""

    producers: tuple[Callable[..., None], Callable[..., None]]
    consume: Callable[..., None]
    store: Callable[..., None]
    consumers: int = 2  # warpgroups
    store_warps: int = 1
    ping_pong: PingPong = PingPong(0, 0)  # by default the consumers take no turns


def hopper_kernel(
    name: str,
    traits: Traits,
    tiling: Tiling,
    layout: PipelineLayout,
    smem: Any,
    roles: WarpRoles,
    draws_all: bool = False,
) -> Kernel:
    """A block's first work tile is fixed. It draws the others, so a block that starts late takes fewer.

    With `draws_all` it draws the first too. A work tile may then wait for an earlier one, whose block is running.
    """
    (produce_first, produce_second), consume, store, consumers, store_warps, ping_pong = roles
    storage = SharedStorage((layout.messages(WorkTile, readers=1 + store_warps + WARPGROUP * consumers), smem))
    consumer_registers, producer_registers = _share_registers(consumers, traits.producer_registers)
    by_keys, rows, reads_pages = tiling.by_keys, tiling.rows, traits.reads_pages
    tile_counts = layout.lane_table()

    @inline
    def draw(params: Params, work_tiles: MessagePipeline, counts: TileCounts, is_first_draw: bool) -> int:
        """The number of the block's next work tile. Every block's last draw is past the end."""
        fixed = int32(0 if draws_all else cuda.gridDim.x)
        draws = int32(work_tile_count(params.schedule, counts) - fixed + cuda.gridDim.x)
        if is_first_draw:
            start_counter(params.counter, draws)
        return int32(work_tiles.uniform(draw_number(params.counter, draws)) + fixed)

    @inline
    def schedule_and_produce(params: Params, smem: Any, work_tiles: MessagePipeline, counts: TileCounts) -> None:
        row_seqs = params.shape.keys if by_keys else params.shape.queries
        number = draw(params, work_tiles, counts, True) if draws_all else cuda.blockIdx.x
        while number < work_tile_count(params.schedule, counts):
            work = counted_tile_at(params.schedule, counts, row_seqs, params.shape.sequences, number, rows)
            if work.row < seq_info_of(row_seqs, work.sequence).length:
                work_tiles.send(work)
                produce_first(params, smem, work)
            if not params.counter.size:
                break
            number = draw(params, work_tiles, counts, not draws_all and number < cuda.gridDim.x)
        work_tiles.send((-1, 0, 0))

    def kernel(params: Params) -> None:
        work_tiles, smem = storage.open()
        grid_dependency_wait()
        warp = warp_number()
        if warp < WARPGROUP_WARPS:
            counts = count_tiles(params.shape.queries, params.shape.sequences, rows, tile_counts)
            give_up_registers(producer_registers)
            if warp < 2 + store_warps and elected(reads_pages):
                if warp == 0:
                    schedule_and_produce(params, smem, work_tiles, counts)
                    return
                work = work_tiles.receive()
                while work.sequence >= 0:
                    if warp == 1:
                        produce_second(params, smem, work)
                    else:
                        store(params, smem, work, int32(warp - 2))
                    work = work_tiles.receive()
        else:
            take_registers(consumer_registers)
            ping_pong.begin((warp >> 2) - 1)
            work = work_tiles.receive(whole_warp=True)
            while work.sequence >= 0:
                consume(params, smem, work, int32(warp - WARPGROUP_WARPS))
                work = work_tiles.receive(whole_warp=True)

    kernel.__name__ = name
    return Kernel(cuda.jit(kernel), WARPGROUP * (1 + consumers), layout.nbytes, uses_pdl=True)


def _share_registers(consumers: int, producer_wants: int) -> tuple[int, int]:
    """The registers of a consumer's thread and of a producer's. A block has 65,536, which come in eights."""
    pool = 2**16 // WARPGROUP // (1 + consumers) // 8 * 8 * (1 + consumers)
    least_for_producer = producer_wants if consumers == 2 else 24  # more consumers have none to spare
    each = (pool - least_for_producer) // consumers // 8 * 8
    return each, pool - each * consumers
