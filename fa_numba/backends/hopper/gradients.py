"""How the gradient of a resident tile leaves a backward kernel.

Usually a consumer rounds it into a slot, which a courier stores. Where several jobs share a key head, each has only a
part of dK and dV. Parts may cancel or overflow, so the consumer itself stores them, in float32.
"""

from __future__ import annotations

from fa_numba.algorithm.numbers import inline, int32
from fa_numba.algorithm.routes import Tokens
from fa_numba.algorithm.rules import Array
from fa_numba.algorithm.sequences import Span, span_of
from fa_numba.algorithm.work_order import Job
from fa_numba.backends.hopper.call import Call, Side
from fa_numba.backends.hopper.loading import store_rows
from fa_numba.backends.hopper.roles import WARP_ROWS
from fa_numba.hardware import transfers
from fa_numba.hardware.matrices import Fragments
from fa_numba.hardware.rings import Slot
from fa_numba.hardware.shared import SharedTile
from fa_numba.hardware.staging import primitive, scalar
from fa_numba.hardware.tiles import Tile
from fa_numba.hardware.values import extent_of, i32


@inline
def send_gradient(call: Call, side: Side, job: Job, warp: int, gradient: Tile, slot: Slot) -> None:
    """For dK or dV. `warp` counts the warps that share the job's keys."""
    if side.parts.size:
        keys = span_of(call.geometry.keys, job.sequence)
        _store_part(side.parts, keys, job.head, int32(job.row + WARP_ROWS * warp), gradient)
    else:
        _write(slot, gradient)
    slot.hand_over()


@primitive
def deliver_gradient(slot: Slot, width: int, side: Side, tokens: Tokens, row: int) -> None:
    scalar(_deliver, slot, slot.tile_of_width(width), side, tokens, row)


@inline
def _deliver(slot: Slot, tile: SharedTile, side: Side, tokens: Tokens, row: int) -> None:
    if not side.parts.size:
        store_rows(tile, side.result, tokens, row)
    slot.free()


@primitive
def _write(slot: Slot, gradient: Tile) -> None:
    slot.tile_of_width(gradient.columns).write(gradient.rounded(slot.tile.element))


@primitive
def _store_part(parts: Array, keys: Span, head: int, row: int, gradient: Tile) -> None:
    addresses = transfers.rows_from(parts, (keys.batch, head, keys.start + row))
    transfers.store_rows(Fragments.of_float32(gradient), addresses, i32(keys.length - row), extent_of(parts, 3))
