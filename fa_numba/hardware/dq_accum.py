"""dq_accum: the unrounded sums of dQ in global memory, which many blocks add to. They lie in register order.

With mma.sync, warps add atomically to sums that an earlier kernel zeroed. On Hopper a store warp adds by TMA, and
nothing is zeroed but a word of state for each run of sums. The first block to come stores its numbers, and the others
add theirs once that is done. The first waits for nothing meanwhile, so this cannot deadlock.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import I32, Value, address_of, i64, operand_list, ptx, select
from fa_numba.hardware.constants import HOPPER, WARP
from fa_numba.hardware.elements import Element
from fa_numba.hardware.pipeline import Pipeline
from fa_numba.hardware.smem import accumulators_at
from fa_numba.hardware.tiles import Tile, broadcast
from fa_numba.hardware.tma import wait_for_store_reads
from fa_numba.hardware.warps import lane

_UNTOUCHED, _STORED = 0, 1
_BEING_STORED = 0x7FA5C3E1  # which stale memory will not hold, should wrong offsets leave a state unzeroed


@intrinsic
def add_next_stage(
    pipeline: Pipeline, owner: Any, sums: Value, states: Value, index: Sequence[Any], floats: int
) -> None:
    """Waits for the next result, adds it to the sums from `index` on, and releases its stage."""
    index = tuple(index)
    state = address_of(states, *index)
    ptx("prefetch.global.L2 [$0];", state)
    stage = pipeline.result_wait(owner)
    claim = f"atom.acquire.gpu.global.cas.b32 $0, [$1], {_UNTOUCHED}, {_BEING_STORED};"
    uniform = "st.volatile.shared.b32 [$2], $0; ld.volatile.shared.b32 $0, [$2];"  # as in `MessagePipeline.uniform`
    poll = f"{{ .reg .pred p; again: {claim} {uniform} setp.eq.s32 p, $0, {_BEING_STORED}; @p bra again; }}"
    (found,) = ptx(poll, state, stage.spare_word, outputs=[I32])
    is_first, is_later = found.equals(_UNTOUCHED), found.equals(_STORED)
    ptx("fence.proxy.async.global;")
    places, operands = (address_of(sums, *index), stage.tile.address), f"[$0], [$1], {4 * floats};"
    ptx(f"cp.async.bulk.global.shared::cta.bulk_group {operands}", *places, when=is_first)
    ptx(f"cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 {operands}", *places, when=is_later)
    wait_for_store_reads()
    stage.release()
    ptx("cp.async.bulk.wait_group 0;", when=is_first)
    ptx("fence.proxy.async.global;", when=is_first)
    ptx(f"st.release.gpu.global.b32 [$0], {_STORED};", state, when=is_first)


@intrinsic
def read_stage_sums(sums: Value, states: Value, index: Sequence[Any], columns: int) -> Tile:
    """In a later kernel, a warpgroup reads what `add_next_stage` summed. It is zero if no block came."""
    index = tuple(index)
    (state,) = ptx("ld.global.b32 $0, [$1];", address_of(states, *index), outputs=[I32])
    return broadcast(select, state.equals(_STORED), accumulators_at("global", address_of(sums, *index), columns), 0.0)


@intrinsic
def add_warp_tile(sums: Value, index: Sequence[Any], tile: Tile, element: Element) -> None:
    """A warp adds its tile to the sums from `index` on, atomically."""
    values = [value for m_tile in range(tile.rows // 16) for value in tile.accumulators(m_tile)]
    address, count, size = _own_sums(sums, index, element.capability)
    for first in range(0, len(values), count):
        shape, operand = (".v4", operand_list(1, 4)) if count == 4 else ("", "$1")
        add = f"red.global.add{shape}.f{8 * size} [$0 + {size * WARP * first}], {operand};"
        ptx(add, address, *values[first : first + count])


@intrinsic
def read_warp_sums(sums: Value, index: Sequence[Any], rows: int, columns: int, element: Element) -> Tile:
    """In a later kernel, a warp reads what `add_warp_tile` summed."""
    address, count, size = _own_sums(sums, index, element.capability)
    shape, operand = (".v4", operand_list(0, 4)) if count == 4 else ("", "$0")
    firsts = range(0, rows * columns // WARP, count)
    loads = (f"ld.global{shape}.f{8 * size} {operand}, [${count} + {size * WARP * first}];" for first in firsts)
    values = [value for load in loads for value in ptx(load, address, outputs=[sums.type.dtype] * count)]
    return Tile.from_accumulators(*(values[at : at + columns // 2] for at in range(0, len(values), columns // 2)))


def _own_sums(sums: Value, index: Sequence[Any], capability: tuple[int, int]) -> tuple[Value, int, int]:
    """This lane's first sum, how many one instruction adds to, and the bytes in each."""
    size = sums.type.dtype.bitwidth // 8
    count = 4 if capability >= HOPPER and size == 4 else 1
    return address_of(sums, *index) + i64(lane() * (size * count)), count, size
