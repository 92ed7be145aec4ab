"""A producer warp's loop: TMA loads of one resident operand and one streamed operand, for one work tile."""

from __future__ import annotations

from typing import Any

from fa_numba.algorithm.mainloop import Mainloop, Tiling, Tokens, heads_per_work_tile, mainloop_of, tile_on
from fa_numba.algorithm.paged_kv import in_pool, is_in_pool, look_up
from fa_numba.algorithm.scheduler import WorkTile
from fa_numba.algorithm.sequences import SeqInfo
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.backends.hopper.params import Pages, Params, TmaArray
from fa_numba.dsl.numbers import clamp, inline, quotient
from fa_numba.dsl.structs import intrinsic, scalar
from fa_numba.dsl.values import i32, select
from fa_numba.hardware.constants import WARPGROUP_ROWS
from fa_numba.hardware.gmem import element_address
from fa_numba.hardware.pipeline import Pipeline
from fa_numba.hardware.tiles import Fragment

Operand = tuple[Pipeline, TmaArray]  # where its tiles go, and where they come from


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
                tokens = Tokens(loop.rows.seq, quotient(work.head, params.head_splits))
                _load_resident(resident, tokens, work.row, tiling.rows)
                started = True
            _load_bias(bias, params.bias, loop, (column, work.row) if tiling.by_keys else (work.row, column))
    if not started:
        _skip_resident(resident)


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
        _load_pages(streamed, params.pages, loop.columns, column, feature)
        return
    if pipeline.metadata_bytes:
        batch, head, first = scalar(first_statistic, params.statistics, params.shape, loop.head)
        statistics = params.statistics.lse, params.statistics.delta
        vectors = [element_address(each, (batch, head, first + column)) for each in statistics]
    pipeline.producer_acquire().load(array.tensor_map, corner_of(array, loop.columns, column, feature), vectors)


def _load_pages(streamed: Operand, pages: Pages, tokens: Tokens, column: Any, feature: Any) -> None:
    """Loads a tile in boxes that each lie within one page. They are looked up while the stage is still in use.

    Each box is addressed as a sequence of its own, which ends with the real one. So TMA writes zeros for the rows past
    that end, and does not read them. A box in a page that does not exist is empty.
    """
    (pipeline, array), rows, corners = streamed, pages.box_rows.type.instance_class.value, []
    for ahead in range(0, pipeline.buffer.rows, rows):
        page, row = scalar(look_up, pages.kv, tokens.seq.batch, column + ahead)
        length = select(
            scalar(is_in_pool, pages.kv, page), scalar(clamp, tokens.seq.length - column - ahead, 0, rows), 0
        )
        box = SeqInfo._make(map(i32, (scalar(in_pool, pages.kv, page), row, length)))
        corners.append(corner_of(array, Tokens(box, tokens.head), 0, feature))
    pipeline.producer_acquire().gather(array.tensor_map, corners)


@intrinsic
def _load_resident(resident: Operand | None, tokens: Tokens, row: Any, rows: Any) -> None:
    """Once the owners have all the `rows` of one head, they go on to the next head."""
    if resident is not None:
        pipeline, array = resident
        for owner in range(pipeline.owners):
            heads, ahead = i32(WARPGROUP_ROWS * owner) // rows, i32(WARPGROUP_ROWS * owner) % rows
            own = Tokens(tokens.seq, tokens.head + heads)
            pipeline.producer_acquire().load(array.tensor_map, corner_of(array, own, row + ahead))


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
    bias = own.warp_rows().read()
    stage.release_after_reads()
    return bias
