"""How tiles travel between global memory and a kernel's rings."""

from __future__ import annotations

from typing import Any, NamedTuple

from fa_numba.algorithm.mainloop import Mainloop, Tiling, Tokens, heads_per_work_tile, mainloop_of, tile_on
from fa_numba.algorithm.scheduler import WorkTile
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.backends.hopper.configs import GROUP_ROWS
from fa_numba.backends.hopper.params import Call, Side, Source, Unused
from fa_numba.dsl.numbers import inline, quotient
from fa_numba.dsl.structs import intrinsic, scalar
from fa_numba.hardware.gmem import element_address
from fa_numba.hardware.pipeline import Buffers, Ring, Slot
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tiles import Fragment
from fa_numba.hardware.tma import store_tile


class SideRings(NamedTuple):
    resident: Ring | Unused
    streamed: Ring


class Rings(NamedTuple):
    first: SideRings
    second: SideRings
    bias: Ring | None = None
    outbox: Ring | Unused = None
    exchange: Buffers | Unused = None


@inline
def feed(call: Call, side: Side, rings: SideRings, bias: Ring | None, tiling: Tiling, work: WorkTile) -> None:
    """The resident tile comes after the first streamed one, since the previous job frees its slot last."""
    started = False
    for head_in_group in range(heads_per_work_tile(call.shape, tiling)):
        loop = mainloop_of(call.shape, call.sparse_tiles, tiling, work, head_in_group)
        for step in range(loop.tile_range.steps):
            column, _ = tile_on(loop, step)
            _load_streamed(rings.streamed, side.streamed, call, loop, column)
            if not started:
                own = Tokens(loop.rows.seq, quotient(work.head, side.sharing))
                _load_resident(rings.resident, side.resident, own, work.row)
                started = True
            _load_bias(bias, call.bias, loop, (column, work.row) if tiling.by_keys else (work.row, column))
    if not started:
        _skip_resident(rings.resident)


def _corner(source: Source, tokens: Tokens, row: Any, column: Any = 0) -> tuple[Any, ...]:
    seq, head = tokens.seq, source.head_step * tokens.head
    batch = source.batch_step * seq.batch
    if source.ragged is None:
        return batch, head, row, column
    return head, source.ragged, batch + seq.start + seq.length, source.ragged - seq.length + row, column


@intrinsic
def _load_streamed(ring: Ring, source: Source, call: Call, loop: Mainloop, column: Any) -> None:
    vectors = []
    if ring.note_bytes and call.statistics is not None:
        batch, head, first = scalar(first_statistic, call.statistics, call.shape, loop.head)
        arrays = call.statistics.lse, call.statistics.delta
        vectors = [element_address(array, (batch, head, first + column)) for array in arrays]
    ring.claim().load(source.tensor_map, _corner(source, loop.columns, column), vectors)


@intrinsic
def _load_resident(ring: Ring | None, source: Source, tokens: Tokens, row: Any) -> None:
    if ring is not None:
        for part in range(ring.dealt):
            ring.claim().load(source.tensor_map, _corner(source, tokens, row + GROUP_ROWS * part))


@intrinsic
def _skip_resident(ring: Ring | None) -> None:
    if ring is not None:
        for _ in range(ring.dealt):
            ring.claim().skip()


@intrinsic
def _load_bias(ring: Ring | None, source: Source, loop: Mainloop, corner: tuple[Any, Any]) -> None:
    if ring is not None:
        batch, head = source.batch_step * loop.head.sequence, source.head_step * loop.head.number
        ring.claim().load(source.tensor_map, (batch, head, *corner))


@intrinsic
def staged_bias(ring: Ring | None, group: Any, columns: int, by_keys: bool) -> Fragment | None:
    """This warp's part of the next tile of the bias, if the kernel stages it."""
    if ring is None:
        return None
    slot = ring.acquire()
    bias = (slot.tile.panel(group).T if by_keys else slot.tile.row_block(group, GROUP_ROWS)).read(columns)
    slot.release_by_warp()
    return bias


@intrinsic
def deliver_tile(slot: Slot, width: int, target: Source, tokens: Tokens, row: Any) -> None:
    store_rows(slot.tile_of_width(width), target, tokens, row)
    slot.free()


@intrinsic
def store_rows(tile: SharedTile, target: Source, tokens: Tokens, row: Any) -> None:
    store_tile(tile, target.tensor_map, _corner(target, tokens, row))
