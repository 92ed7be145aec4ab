"""A tiled kernel keeps a tile of rows and streams tiles of columns past it. Rows are queries, or else keys."""

from __future__ import annotations

from typing import NamedTuple

from fa_numba.algorithm.params import Array, Geometry
from fa_numba.algorithm.scheduler import Job
from fa_numba.algorithm.sequences import Band, Head, Span, head_of, transposed
from fa_numba.algorithm.tile_ranges import Walk, tile_at, tiles_in_band, walk_of
from fa_numba.dsl.numbers import inline, int32


class Tiling(NamedTuple):
    by_keys: bool
    rows: int
    columns: int


class Tokens(NamedTuple):
    """One head of one sequence, in q or in k."""

    span: Span
    head: int


class Route(NamedTuple):
    """What one query head adds to a job."""

    head: Head
    rows: Tokens
    columns: Tokens
    band: Band
    walk: Walk
    lists: Array | None
    width: int


@inline
def routes_in_job(geometry: Geometry, tiling: Tiling) -> int:
    """A tile of keys meets every query head of its group."""
    return geometry.group if tiling.by_keys else int32(1)


@inline
def route_of(geometry: Geometry, lists: Array | None, tiling: Tiling, job: Job, member: int) -> Route:
    head = head_of(geometry, job.sequence, int32(job.head * routes_in_job(geometry, tiling) + member))
    rows, columns, band = Tokens(head.queries, head.number), Tokens(head.keys, head.kv_number), head.band
    if tiling.by_keys:
        rows, columns, band = Tokens(head.keys, job.head), rows, transposed(band)
    walk = walk_of(lists, head, band, job.row, tiling.rows, tiling.columns)
    return Route(head, rows, columns, band, walk, lists, tiling.columns)


@inline
def tile_on(route: Route, step: int) -> tuple[int, bool]:
    """The first column of a step's tile, and whether the block mask hides part of it."""
    return tile_at(route.lists, route.head, route.walk, step, route.width)


@inline
def steps_needed(route: Route, row: int, rows: int) -> int:
    """The steps after these show nothing to a part of the job's rows."""
    own = tiles_in_band(route.band, row, rows, route.width)
    if own.steps == 0:
        return int32(0)
    return _steps_until(route.lists, route.walk, own.first + own.steps)


@inline
def _steps_until(lists: Array | None, walk: Walk, tile: int) -> int:
    if lists is None:
        return int32(tile - walk.first)
    return walk.steps
