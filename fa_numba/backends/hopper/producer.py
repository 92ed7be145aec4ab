"""How tiles travel between global memory and a kernel's rings."""

from __future__ import annotations

from typing import Any, NamedTuple

from fa_numba.algorithm.mainloop import Route, Tiling, Tokens, route_of, routes_in_job, tile_on
from fa_numba.algorithm.scheduler import Job
from fa_numba.algorithm.statistics import first_statistic
from fa_numba.backends.hopper.configs import GROUP_ROWS
from fa_numba.backends.hopper.params import Call, Side, Source, Unused
from fa_numba.dsl.numbers import inline, quotient
from fa_numba.dsl.structs import primitive, scalar
from fa_numba.hardware.gmem import element_address
from fa_numba.hardware.pipeline import Buffers, Ring, Slot
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tiles import Halves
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
def feed(call: Call, side: Side, rings: SideRings, bias: Ring | None, tiling: Tiling, job: Job) -> None:
    """The resident tile comes after the first streamed one, since the previous job frees its slot last."""
    started = False
    for member in range(routes_in_job(call.geometry, tiling)):
        route = route_of(call.geometry, call.lists, tiling, job, member)
        for step in range(route.walk.steps):
            column, _ = tile_on(route, step)
            _load_streamed(rings.streamed, side.streamed, call, route, column)
            if not started:
                own = Tokens(route.rows.span, quotient(job.head, side.sharing))
                _load_resident(rings.resident, side.resident, own, job.row)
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
