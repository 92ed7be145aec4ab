"""How the gradient of a resident tile leaves a backward kernel.

Usually a consumer rounds it into a slot, which a courier stores. Where several jobs share a key head, each has only a
part of dK and dV. Parts may cancel or overflow, so the consumer itself stores them, in float32.
"""

from __future__ import annotations

from fa_numba.algorithm.mainloop import Tokens
from fa_numba.algorithm.params import Array
from fa_numba.algorithm.scheduler import WorkTile
from fa_numba.algorithm.sequences import SeqInfo, seq_info_of
from fa_numba.backends.hopper.params import Call, Side
from fa_numba.backends.hopper.producer import store_rows
from fa_numba.backends.hopper.warp_roles import WARP_ROWS
from fa_numba.dsl.numbers import inline, int32
from fa_numba.dsl.structs import intrinsic, scalar
from fa_numba.dsl.values import extent_of, i32
from fa_numba.hardware import cp_async
from fa_numba.hardware.matrices import Fragments
from fa_numba.hardware.pipeline import Slot
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tiles import Tile


@inline
def send_gradient(call: Call, side: Side, work: WorkTile, warp: int, gradient: Tile, slot: Slot) -> None:
    """For dK or dV. `warp` counts the warps that share the job's keys."""
    if side.parts.size:
        keys = seq_info_of(call.shape.keys, work.sequence)
        _store_part(side.parts, keys, work.head, int32(work.row + WARP_ROWS * warp), gradient)
    else:
        _write(slot, gradient)
    slot.hand_over()


@intrinsic
def deliver_gradient(slot: Slot, width: int, side: Side, tokens: Tokens, row: int) -> None:
    scalar(_deliver, slot, slot.tile_of_width(width), side, tokens, row)


@inline
def _deliver(slot: Slot, tile: SharedTile, side: Side, tokens: Tokens, row: int) -> None:
    if not side.parts.size:
        store_rows(tile, side.result, tokens, row)
    slot.free()


@intrinsic
def _write(slot: Slot, gradient: Tile) -> None:
    slot.tile_of_width(gradient.columns).write(gradient.rounded(slot.tile.element))


@intrinsic
def _store_part(parts: Array, keys: SeqInfo, head: int, row: int, gradient: Tile) -> None:
    addresses = cp_async.rows_from(parts, (keys.batch, head, keys.start + row))
    cp_async.store_rows(Fragments.of_float32(gradient), addresses, i32(keys.length - row), extent_of(parts, 3))
