"""A warp's tile of scores over the slots of a list. Its rows are heads of the list's query."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from fa_numba.algorithm.array_tiles import LaneVector
from fa_numba.algorithm.chosen_scores import logit_of, score_gradient
from fa_numba.algorithm.key_lists import KeyList, entry_at, key_in
from fa_numba.algorithm.params import ScoreMods
from fa_numba.algorithm.sequences import Head, SeqInfo
from fa_numba.backends.few_queries.pack_gqa import PackedRows, unpacked
from fa_numba.dsl.numbers import inline, int32
from fa_numba.dsl.structs import intrinsic, scalar
from fa_numba.hardware.constants import WARP, WARP_ROWS
from fa_numba.hardware.tiles import Tile, apply, broadcast
from fa_numba.hardware.warps import from_lane, lane


class Slots(NamedTuple):
    """A tile's columns."""

    keys: KeyList
    first: int
    entries: LaneVector


@inline
def ending_at(head: Head, i: int, earlier: int, keys: SeqInfo) -> Head:
    """The head with query `i` as its last, so that `pack_gqa` has no later rows, and with other `keys`.

    So many `earlier` tokens of q, those of other packed sequences, count among its queries. Positions do not change.
    """
    queries = SeqInfo(head.queries.batch, int32(head.queries.start - earlier), int32(earlier + i + 1))
    return Head(head.sequence, head.number, head.kv_number, queries, keys, int32(head.shift - earlier), head.window)


@intrinsic
def load_slots(keys: KeyList, first: Any, columns: int) -> Slots:
    """Starts to load a tile's entries. This needs no scores, so call it before their matmul."""
    own = (lane() + ahead + first for ahead in range(0, columns, WARP))
    return Slots(keys, first, LaneVector(tuple(scalar(entry_at, keys, slot) for slot in own)))


def _keys_in(slots: Slots) -> LaneVector:
    own = enumerate(slots.entries.values)
    return LaneVector(tuple(scalar(key_in, slots.keys, lane() + WARP * n + slots.first, entry) for n, entry in own))


@intrinsic
def _keys_of_columns(slots: Slots, tile: Tile) -> Tile:
    return _keys_in(slots).spread(tile.columns)


@intrinsic
def keys_as_column(slots: Slots) -> Tile:
    """The keys of 16 slots, with a row for each."""
    return broadcast(partial(from_lane, _keys_in(slots).values[0]), Tile.row_numbers(0, WARP_ROWS))


@inline
def logits(mods: ScoreMods, rows: PackedRows, slots: Slots, products: Tile) -> Tile:
    numbers, i = apply(unpacked, rows, products.numbered_rows(0))
    return apply(logit_of, mods, rows.head, numbers, i, _keys_of_columns(slots, products), products)


@inline
def score_gradients(mods: ScoreMods, rows: PackedRows, slots: Slots, products: Tile, dlogits: Tile) -> Tile:
    (numbers, i), keys = apply(unpacked, rows, products.numbered_rows(0)), _keys_of_columns(slots, products)
    return apply(score_gradient, mods, rows.head, numbers, i, keys, products, dlogits, True)
