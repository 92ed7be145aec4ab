"""The skeleton of every Hopper kernel. It is persistent, with one block on each multiprocessor, and warp-specialised.

| Warp | Role |
|---|---|
| 0 | Producer. It also draws the work tiles, and sends them to the other warps |
| 1 | Second producer |
| 2, 3 | Store warps, which write results to global memory |
| 4 and up | Consumers: warpgroups that do the arithmetic for 64 rows each |

A producer loads one resident and one streamed operand by TMA. A consumer rounds its result into a stage, and a store
warp writes that out by TMA. Where several work tiles share a tile of rows, each has only a part of its gradient. Parts
may cancel or overflow, so the consumer stores them itself, in float32, and `helpers.add_heads` sums them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from numba import cuda

from fa_numba.algorithm.mainloop import Mainloop, Tiling, Tokens, half_of, heads_per_work_tile, mainloop_of, tile_on
from fa_numba.algorithm.paged_kv import in_pool, is_in_pool, look_up
from fa_numba.algorithm.params import SCALE_BLOCK, Array, ProblemShape, Sequences
from fa_numba.algorithm.scheduler import WorkTile, first_tile, work_tile_at, work_tile_count
from fa_numba.algorithm.sequences import SeqInfo, seq_info_of
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.algorithm.tile_ranges import shared_steps
from fa_numba.backends.hopper.params import Pages, Params, TmaArray, Traits
from fa_numba.dsl.numbers import clamp, inline, int32, quotient
from fa_numba.dsl.structs import intrinsic, scalar
from fa_numba.dsl.values import extent_of, i32, select
from fa_numba.hardware.constants import WARP_ROWS, WARPGROUP, WARPGROUP_ROWS, WARPGROUP_WARPS
from fa_numba.hardware.elements import FLOAT32, Element
from fa_numba.hardware.gmem import element_address, rows_from, store_rows
from fa_numba.hardware.named_barriers import PingPong
from fa_numba.hardware.pipeline import MessagePipeline, Pipeline, PipelineLayout, SharedStorage, Stage
from fa_numba.hardware.tile_counter import draw_number, start_counter
from fa_numba.hardware.tiles import Fragment, Tile, is_dual
from fa_numba.hardware.tma import store_tile
from fa_numba.hardware.warps import elected, give_up_registers, grid_dependency_wait, take_registers, warp_number
from fa_numba.runtime.program import Kernel

Operand = tuple[Pipeline, TmaArray]  # where its tiles go, and where they come from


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

    @inline
    def draw(params: Params, work_tiles: MessagePipeline, is_first_draw: bool) -> int:
        """The number of the block's next work tile. Every block's last draw is past the end."""
        fixed = int32(0 if draws_all else cuda.gridDim.x)
        draws = int32(work_tile_count(params.schedule) - fixed + cuda.gridDim.x)
        if is_first_draw:
            start_counter(params.counter, draws)
        return int32(work_tiles.uniform(draw_number(params.counter, draws)) + fixed)

    @inline
    def schedule_and_produce(params: Params, smem: Any, work_tiles: MessagePipeline) -> None:
        row_seqs = params.shape.keys if by_keys else params.shape.queries
        number = draw(params, work_tiles, True) if draws_all else cuda.blockIdx.x
        while number < work_tile_count(params.schedule):
            work = work_tile_at(params.schedule, row_seqs, params.shape.sequences, number, rows)
            if work.row < seq_info_of(row_seqs, work.sequence).length:
                work_tiles.send(work)
                produce_first(params, smem, work)
            if not params.counter.size:
                break
            number = draw(params, work_tiles, not draws_all and number < cuda.gridDim.x)
        work_tiles.send((-1, 0, 0))

    def kernel(params: Params) -> None:
        work_tiles, smem = storage.open()
        grid_dependency_wait()
        warp = warp_number()
        if warp < WARPGROUP_WARPS:
            give_up_registers(producer_registers)
            if warp < 2 + store_warps and elected(reads_pages):
                if warp == 0:
                    schedule_and_produce(params, smem, work_tiles)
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


@inline
def load_tiles(
    params: Params,
    tiling: Tiling,
    work: WorkTile,
    streamed: Operand,
    resident: Operand | None,
    bias: Pipeline | None,
    feature: int = 0,
) -> None:
    """Loads the resident tile after the first streamed one, since the previous work tile releases its stage last.

    The streamed tiles start at this `feature`.
    """
    started = False
    for head_in_group in range(heads_per_work_tile(params.shape, tiling)):
        loop = mainloop_of(params.shape, params.sparse_tiles, tiling, work, head_in_group)
        for step in range(loop.tile_range.steps):
            column, _ = tile_on(loop, step)
            _load_streamed(streamed, params, loop, column, feature)
            if not started:
                tokens = Tokens(loop.rows.seq, quotient(work.head, params.parts))
                _load_resident(resident, params.shape, work, tokens, tiling.rows)
                started = True
            _load_bias(bias, params.bias, loop, (column, work.row) if tiling.by_keys else (work.row, column))
    if not started:
        _skip_resident(resident)


@inline
def load_tiles_by_halves(
    params: Params,
    tiling: Tiling,
    work: WorkTile,
    streamed: Operand,
    resident: Operand | None,
    bias: Pipeline | None,
    feature: int = 0,
) -> None:
    """`load_tiles` for two consumers with lists of their own. A stage has a tile for each, or one that both need."""
    first = mainloop_of(params.shape, params.sparse_tiles, tiling, work, 0)
    second, shared = half_of(first, 1), shared_steps(params.sparse_tiles, first.head, first.tile_range)
    steps = max(first.tile_range.steps, second.tile_range.steps)
    for step in range(steps):
        columns = tile_on(first, step)[0], tile_on(second, step)[0]
        wanted = step < first.tile_range.steps, shared <= step < second.tile_range.steps
        _load_halves(streamed, first.columns, columns, wanted, feature)
        if step == 0:
            _load_resident(resident, params.shape, work, first.rows, tiling.rows)
    if steps == 0:
        _skip_resident(resident)


@intrinsic
def _load_halves(streamed: Operand, tokens: Tokens, columns: Any, wanted: Any, feature: Any) -> None:
    pipeline, array = streamed
    corners = [corner_of(array, tokens, column, feature) for column in columns]
    pipeline.producer_acquire().gather(array.tensor_map, corners, [*wanted])


def bias_pipeline(layout: PipelineLayout, traits: Traits, tiling: Tiling, readers: int) -> Pipeline | None:
    """Takes what is left of shared memory to stage the bias, in tiles of queries by keys."""
    shape = (tiling.columns, tiling.rows) if tiling.by_keys else (tiling.rows, tiling.columns)
    return layout.pipeline_in_the_rest(Element(traits.staged_bias), *shape, readers) if traits.staged_bias else None


@intrinsic
def corner_of(array: TmaArray, tokens: Tokens, row: Any, feature: Any = 0) -> tuple[Any, ...]:
    """The TMA coordinates of the tile that starts at a sequence's `row`. See `tensor_maps.tma_array`."""
    seq, head = tokens.seq, array.head_step * tokens.head
    batch = array.batch_step * seq.batch
    if array.ragged is None:
        return batch, head, row, feature
    return head, array.ragged, batch + seq.start + seq.length, array.ragged - seq.length + row, feature


@intrinsic
def _load_streamed(streamed: Operand, params: Params, loop: Mainloop, column: Any, feature: Any) -> None:
    """A pipeline with room for vectors also gets the LSE and D of the tile's queries."""
    (pipeline, array), vectors = streamed, []
    if len(params.pages.type):
        _load_pages(streamed, params.pages, loop, column, feature)
        return
    if pipeline.vectors:
        batch, head, first = scalar(first_statistic, params.statistics, params.shape, loop.head)
        both = (params.statistics, params.tangents)[: pipeline.vectors // 2]
        arrays = [array for statistics in both for array in (statistics.lse, statistics.delta)]
        vectors = [element_address(each, (batch, head, first + column)) for each in arrays]
    vectors += _scales_of(array, params.shape.keys, loop.head.sequence, loop.columns, column)
    _load(pipeline, array, (loop.columns, column, feature), vectors)


def _load(pipeline: Pipeline, array: TmaArray, place: tuple[Any, ...], vectors: list[Any]) -> None:
    """`place` has the arguments of `corner_of`."""
    stage = pipeline.producer_acquire()
    tangent = [part for each in array.tangent for part in (each.tensor_map, corner_of(each, *place))]
    stage.load(array.tensor_map, corner_of(array, *place), vectors, tangent)


def _scales_of(array: TmaArray, seqs: Sequences, sequence: Any, tokens: Tokens, row: Any) -> list[Any]:
    """The address of a tile's scales, if it has any. Of `seqs`, it matters only whether they are packed."""
    if not len(array.scales.type):
        return []
    (scales,), block = array.scales, scalar(first_tile, seqs.offsets, tokens.seq, sequence, SCALE_BLOCK)
    return [element_address(scales, (tokens.seq.batch, tokens.head, block * SCALE_BLOCK + row))]


def _load_pages(streamed: Operand, pages: Pages, loop: Mainloop, column: Any, feature: Any) -> None:
    """Loads a tile in boxes that each lie within one page. They are looked up while the stage is still in use.

    Each box is addressed as a sequence of its own, which ends with the real one. So TMA writes zeros for the rows past
    that end, and does not read them. A box is empty in a page that does not exist, or before the window.
    """
    (pipeline, array), rows, corners = streamed, pages.box_rows.type.instance_class.value, []
    tokens, lowest = loop.columns, loop.head.window.lowest
    for ahead in range(0, pipeline.buffer.rows, rows):
        page, row = scalar(look_up, pages.kv, tokens.seq.batch, column + ahead)
        page = select(lowest - column < ahead + rows, page, -1)
        length = select(
            scalar(is_in_pool, pages.kv, page), scalar(clamp, tokens.seq.length - column - ahead, 0, rows), 0
        )
        box = SeqInfo._make(map(i32, (scalar(in_pool, pages.kv, page), row, length)))
        corners.append(corner_of(array, Tokens(box, tokens.head), 0, feature))
    pipeline.producer_acquire().gather(array.tensor_map, corners)


@intrinsic
def _load_resident(resident: Operand | None, shape: ProblemShape, work: WorkTile, tokens: Tokens, rows: Any) -> None:
    """Once the owners have all the `rows` of one head, they go on to the next head."""
    if resident is not None:
        pipeline, array = resident
        for owner in range(pipeline.owners):
            heads, ahead = i32(WARPGROUP_ROWS * owner) // rows, i32(WARPGROUP_ROWS * owner) % rows
            own, row = Tokens(tokens.seq, tokens.head + heads), work.row + ahead
            _load(pipeline, array, (own, row), _scales_of(array, shape.queries, work.sequence, own, row))


@intrinsic
def _skip_resident(resident: Operand | None) -> None:
    """Passes on the stages unloaded. The consumers have no steps, but still write results there."""
    if resident is not None:
        pipeline, _ = resident
        for _ in range(pipeline.owners):
            pipeline.producer_acquire().commit()


@intrinsic
def _load_bias(pipeline: Pipeline | None, array: TmaArray, loop: Mainloop, corner: tuple[Any, Any]) -> None:
    if pipeline is not None:
        batch, head = array.batch_step * loop.head.sequence, array.head_step * loop.head.number
        pipeline.producer_acquire().load(array.tensor_map, (batch, head, *corner))


@intrinsic
def read_bias(pipeline: Pipeline | None, consumer: Any, by_keys: bool) -> Fragment | None:
    """A consumer warp takes its rows of the next tile of the bias, if the kernel stages it."""
    if pipeline is None:
        return None
    stage = pipeline.consumer_wait()
    own = (
        stage.tile.column_block(consumer, WARPGROUP_ROWS).T
        if by_keys
        else stage.tile.row_block(consumer, WARPGROUP_ROWS)
    )
    bias = own.warp_rows().read_numbers()
    stage.release_after_reads()
    return bias


@intrinsic
def write_result(stage: Stage, result: Tile) -> None:
    """A consumer leaves its 64 rows of a result in a stage."""
    _write(stage, result, 0)
    stage.commit_result()


@inline
def write_gradient(
    stage: Stage, gradient: Tile, partials: Array, rows: Sequences, work: WorkTile, warp: int, feature_slice: int = 0
) -> None:
    """`write_result` for a gradient that may be in parts, or for one of the equal slices of its features.

    `warp` counts among the warps that share the work tile's rows.
    """
    if partials.size:
        seq = seq_info_of(rows, work.sequence)
        _store_partial(partials, seq, work.head, int32(work.row + WARP_ROWS * warp), gradient, feature_slice)
    else:
        _write(stage, gradient, feature_slice)
    stage.commit_result()


@intrinsic
def store_result(
    stage: Stage, columns: int, target: TmaArray, tokens: Tokens, row: Any, when: Any, feature: Any = 0
) -> None:
    """A store warp writes a stage's result to the `target`, from a sequence's `row` on, and releases the stage."""
    targets = target, *target.tangent
    for tile, each in zip(stage.result_tiles(columns, len(targets) > 1), targets, strict=True):
        store_tile(tile, each.tensor_map, corner_of(each, tokens, row, feature), when)
    stage.release()


@intrinsic
def _write(stage: Stage, result: Any, feature_slice: Any) -> None:
    results = (*result,) if is_dual(result) else (result,)
    for tile, each in zip(stage.result_tiles(results[0].columns, is_dual(result)), results, strict=True):
        own = replace(tile, address=tile.address + i32(feature_slice) * tile.nbytes)
        own.warp_rows().write(each.rounded(tile.element))


@intrinsic
def _store_partial(partials: Array, seq: SeqInfo, head: int, row: int, gradient: Tile, feature_slice: Any) -> None:
    rows, feature = rows_from(partials, (seq.batch, head, seq.start + row)), i32(feature_slice) * gradient.columns
    columns = extent_of(partials, 3) - feature
    store_rows(gradient.rounded(FLOAT32), lambda *at: rows(*at) + 4 * feature, i32(seq.length - row), columns)
