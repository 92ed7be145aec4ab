"""Float32 sums in global memory that many blocks add to, and that nobody has to zero.

Each run of sums has a word of state, which starts as zero. The first block to come stores its numbers, and the others
add theirs once that is done. The first waits for nothing meanwhile, so this cannot deadlock.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import I32, Value, address_of, ptx, select
from fa_numba.hardware.pipeline import Ring
from fa_numba.hardware.smem import fragment_at
from fa_numba.hardware.tiles import Tile, broadcast
from fa_numba.hardware.tma import await_reads

_UNTOUCHED, _STORED = 0, 1
_BEING_STORED = 0x7FA5C3E1  # which stale memory will not hold, should wrong offsets leave a state unzeroed


@intrinsic
def add_next_slot(ring: Ring, consumer: Any, sums: Value, states: Value, index: Sequence[Any], floats: int) -> None:
    """Collect a slot, add its fragment to the sums from `index` on, and free it."""
    index = tuple(index)
    state = address_of(states, *index)
    ptx("prefetch.global.L2 [$0];", state)
    slot = ring.collect(consumer)
    claim = f"atom.acquire.gpu.global.cas.b32 $0, [$1], {_UNTOUCHED}, {_BEING_STORED};"
    uniform = "st.volatile.shared.b32 [$2], $0; ld.volatile.shared.b32 $0, [$2];"  # as in `Mailbox.uniform`
    poll = f"{{ .reg .pred p; again: {claim} {uniform} setp.eq.s32 p, $0, {_BEING_STORED}; @p bra again; }}"
    (found,) = ptx(poll, state, slot.spare_word, outputs=[I32])
    is_first, is_later = found.equals(_UNTOUCHED), found.equals(_STORED)
    ptx("fence.proxy.async.global;")
    places, operands = (address_of(sums, *index), slot.tile.address), f"[$0], [$1], {4 * floats};"
    ptx(f"cp.async.bulk.global.shared::cta.bulk_group {operands}", *places, when=is_first)
    ptx(f"cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 {operands}", *places, when=is_later)
    await_reads()
    slot.free()
    ptx("cp.async.bulk.wait_group 0;", when=is_first)
    ptx("fence.proxy.async.global;", when=is_first)
    ptx(f"st.release.gpu.global.b32 [$0], {_STORED};", state, when=is_first)


@intrinsic
def read_sums(sums: Value, states: Value, index: Sequence[Any], columns: int) -> Tile:
    """In a later kernel: a warpgroup's fragment, which is zero if no block came."""
    index = tuple(index)
    (state,) = ptx("ld.global.b32 $0, [$1];", address_of(states, *index), outputs=[I32])
    return broadcast(select, state.equals(_STORED), fragment_at("global", address_of(sums, *index), columns), 0.0)
