"""Moves tiles of one head's tokens between global memory and a block. No tile reaches past its sequence."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from numba import types

from fa_numba.algorithm.array_tiles import ScoreLayout
from fa_numba.algorithm.key_lists import entry_at, key_in, place_of_key
from fa_numba.algorithm.mainloop import Mainloop, Tokens, tile_on
from fa_numba.algorithm.paged_kv import is_in_pool, look_up
from fa_numba.algorithm.params import Array
from fa_numba.algorithm.sequences import Head
from fa_numba.dsl.numbers import clamp, inline, int32
from fa_numba.dsl.structs import Fields, Struct, intrinsic, scalar
from fa_numba.dsl.values import Value, address_of, cast, extent_of, i32, i64
from fa_numba.hardware.constants import in_atoms
from fa_numba.hardware.cp_async import PendingCopies, load_rows, load_scales, own_rows
from fa_numba.hardware.elements import Element
from fa_numba.hardware.gmem import rows_from, store_rows
from fa_numba.hardware.pairs import parts
from fa_numba.hardware.smem import Buffer, SharedTile, buffers
from fa_numba.hardware.tiles import Fragment, is_dual
from fa_numba.hardware.widening_loads import Float8Rows, load_float8_rows


@inline
def column_at(loop: Mainloop, step: int) -> int:
    """The first column of a step's tile. Past the last step it is the sequence's end, from which nothing is read."""
    column, _ = tile_on(loop, min(int32(step), int32(loop.tile_range.steps - 1)))
    return column if int32(step) < loop.tile_range.steps else loop.columns.seq.length


@inline
def keys_in_use(head: Head) -> tuple[int, int]:
    """The first and the last key that any query may see. Pages before a window may have been given to others."""
    return max(head.window.lowest, int32(0)), int32(head.keys.length - 1)


@intrinsic
def load_tokens(
    tile: SharedTile, array: Array, tokens: Tokens, first: Any, threads: int, in_use: Any = None
) -> PendingCopies:
    if tile.element.is_dual:
        value, tangent = (load_tokens(*each, tokens, first, threads) for each in zip(parts(tile), array, strict=True))
        return value + tangent
    if tile.scales is not None:
        seq, both_parts = tokens.seq, replace(tile, columns=in_atoms(tile.columns), scales=None)
        scales = address_of(array.scales, seq.batch, tokens.head, seq.start + first)
        pairs = load_tokens(both_parts, array.pairs, tokens, first, threads)
        return pairs + load_scales(tile, scales, seq.length - first)
    pages = find_pages(array, tokens, first, in_use, tile.rows, threads)
    return load_from_pages(tile, array, tokens, first, tokens.seq.length, pages, threads)


@dataclass(frozen=True)
class _Entries(Struct):
    """Entries of a list of keys. They become addresses only in `_load`, so that nothing waits for them sooner."""

    values: tuple[Value, ...]


@intrinsic
def find_pages(array: Array, tokens: Any, first: Any, in_use: Any, rows: int, threads: int) -> Any:
    """The page and the row of each token that this thread will load. None, unless the array is `PagedKv`.

    Given the first and the last token that are `in_use`, the nearest of those stands in for any other.
    For `ChosenTokens`, `first` is a slot of their list, and this finds the slots' entries.
    """
    if hasattr(tokens, "chosen"):
        slots = (row + first for row in own_rows(rows, threads).values())
        return _Entries(tuple(scalar(entry_at, tokens.chosen, slot) for slot in slots))
    if not isinstance(array, Fields):
        return None
    own = (row + first for row in own_rows(rows, threads).values())
    wanted = own if in_use is None else (scalar(clamp, token, *in_use) for token in own)
    return tuple(scalar(look_up, array, tokens.seq.batch, token) for token in wanted)


@intrinsic
def load_from_pages(
    tile: SharedTile, array: Array, tokens: Tokens, first: Any, stop: Any, pages: Any, threads: int
) -> PendingCopies:
    """Starts to load the tokens from `first` to `stop`, with what `find_pages` found."""
    return _load(load_rows, tile, array, tokens, first, stop, pages, threads)


@intrinsic
def load_float8_from_pages(
    tile: SharedTile, array: Array, tokens: Tokens, first: Any, stop: Any, pages: Any, threads: int
) -> Float8Rows:
    """Likewise into registers, for a 16-bit tile of this shape."""
    return _load(load_float8_rows, tile, array, tokens, first, stop, pages, threads)


def _load(
    load: Any, tile: SharedTile, array: Array, tokens: Tokens, first: Any, stop: Any, pages: Any, threads: int
) -> Any:
    if pages is None:
        rows = rows_from(array, (tokens.seq.batch, tokens.head, tokens.seq.start + first))
        return load(tile, rows, stop - first, extent_of(array, 3), threads)
    if isinstance(pages, _Entries):
        return _load_chosen(load, tile, array, tokens, first, pages, threads)
    places = dict(zip(own_rows(tile.rows, threads), map(tuple, pages), strict=True))
    addresses = {
        ahead: address_of(array.pool, _unsigned(page), tokens.head, row) for ahead, (page, row) in places.items()
    }
    absent = {ahead: scalar(is_in_pool, array, page) ^ True for ahead, (page, _) in places.items()}
    return load(tile, lambda _, ahead: addresses[ahead], stop - first, extent_of(array.pool, 3), threads, absent)


def _load_chosen(
    load: Any, tile: SharedTile, array: Array, tokens: Any, first: Any, entries: _Entries, threads: int
) -> Any:
    addresses, absent = {}, {}
    for (ahead, own), entry in zip(own_rows(tile.rows, threads).items(), entries.values, strict=True):
        key = scalar(key_in, tokens.chosen, own + first, entry)
        pool, place, row, exists = scalar(place_of_key, array, tokens.seq, key)
        addresses[ahead], absent[ahead] = address_of(pool, place, tokens.head, row), exists ^ True
    return load(tile, lambda _, ahead: addresses[ahead], i32(tile.rows), extent_of(pool, 3), threads, absent)


def _unsigned(page: Value) -> Value:
    """An unsigned index makes the shortest address arithmetic."""
    return cast(page, types.uint32)


@intrinsic
def has_wrong_page(array: Array, pages: Any) -> Any:
    """Whether any page that `find_pages` found is outside the pool."""
    if pages is None or isinstance(pages, _Entries):
        return False
    return reduce(operator.and_, (scalar(is_in_pool, array, page) for page, _ in pages)) ^ True


@dataclass(frozen=True)
class StagedBias(Struct):
    """Tiles of a bias in shared memory, as queries by keys. Without stages, it loads and reads nothing."""

    buffer: Buffer
    layout: ScoreLayout
    threads: int

    @classmethod
    def in_region(cls, traits: Any, memory: Any, layout: ScoreLayout, threads: int) -> StagedBias:
        (buffer,) = buffers(Element(traits.staged_bias or traits.element, traits.capability), memory, "bias")
        return cls(buffer, layout, threads)

    def load(self, stage: Any, mods: Any, head: Head, row: Any, column: Any) -> PendingCopies:
        """Starts to load the tile with its corner at a block's `row` and `column`."""
        if not self.buffer.region.stages:
            return PendingCopies(True)
        (i, j), values = self.layout.oriented(i32(row), i32(column)), mods.bias.values
        rows, skipped = rows_from(values, (head.sequence, head.number, i)), i64(j) * self.buffer.element.nbytes
        limits = head.queries.length - i, head.keys.length - j
        return load_rows(self.buffer.stage(stage), lambda *at: rows(*at) + skipped, *limits, self.threads)

    def read(self, stage: Any, warp: Any) -> Fragment | None:
        """A warp's rows."""
        if not self.buffer.region.stages:
            return None
        tile, rows = self.buffer.stage(stage), self.layout.rows
        return (tile.column_block(warp, rows).T if self.layout.by_keys else tile.row_block(warp, rows)).read_numbers()


@intrinsic
def store_tokens(tile: Any, array: Array, tokens: Tokens, first: Any, feature: Any = 0) -> None:
    """Stores a fragment, or both of a dual number's in a `DualArray`."""
    if is_dual(tile):
        for part, target in zip(tile, array, strict=True):
            store_tokens(part, target, tokens, first, feature)
        return
    seq, rows = tokens.seq, rows_from(array, (tokens.seq.batch, tokens.head, tokens.seq.start + first))
    skipped = i32(feature) * tile.element.nbytes
    store_rows(tile, lambda *row: rows(*row) + skipped, seq.length - first, extent_of(array, 3) - feature)
