"""dq_accum: the unrounded sums of dQ in global memory, which many blocks add to. They lie in register order.

With mma.sync, warps add atomically to sums that an earlier kernel zeroed. On Hopper a store warp adds by TMA, and
nothing is zeroed but a word of state for each run of sums. The first block to come stores its numbers, and the others
add theirs once that is done.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import I32, Value, address_of, i32, i64, operand_list, ptx, select
from fa_numba.hardware.constants import HOPPER, WARP
from fa_numba.hardware.elements import Element
from fa_numba.hardware.pipeline import Pipeline, Stage
from fa_numba.hardware.smem import accumulators_at
from fa_numba.hardware.tiles import Tile, broadcast
from fa_numba.hardware.tma import fence_async_proxy, wait_for_store_reads
from fa_numba.hardware.warps import lane

_UNTOUCHED, _STORED = 0, 1
_BEING_STORED = 0x7FA5C3E1  # which stale memory will not hold, should wrong offsets leave a state unzeroed
_GLOBAL_FENCE = "fence.proxy.async.global;"


@intrinsic
def add_next_stage(pipeline: Pipeline, owner: Any, sums: Value, state: Value, floats: Any) -> None:
    """Waits for the next result, adds its first `floats` to the sums at an address, and releases its stage.

    Blocks come in any order. The one that claims the sums waits for nothing meanwhile, so this cannot deadlock.
    """
    ptx("prefetch.global.L2 [$0];", state)  # reading it here, to spare the claim, slows long causal calls by 8%
    stage = pipeline.result_wait(owner)
    claim = f"atom.acquire.gpu.global.cas.b32 $0, [$1], {_UNTOUCHED}, {_BEING_STORED};"
    uniform = "st.volatile.shared.b32 [$2], $0; ld.volatile.shared.b32 $0, [$2];"  # as in `MessagePipeline.uniform`
    poll = f"again: {claim} {uniform} setp.eq.s32 p, $0, {_BEING_STORED}; @p bra again;"
    (found,) = ptx(f"{{ .reg .pred p; {poll} {_GLOBAL_FENCE} }}", state, stage.spare_word, outputs=[I32])
    is_first = found.equals(_UNTOUCHED)
    _store_or_add(stage, sums, floats, is_first, found.equals(_STORED))
    _publish(state, i32(_STORED), is_first)


@intrinsic
def add_next_stage_in_turn(pipeline: Pipeline, owner: Any, sums: Value, state: Value, floats: Any, turn: Any) -> None:
    """`add_next_stage`, once `turn` other blocks have added. The state counts those that have."""
    turn, look = i32(turn), "ld.acquire.gpu.global.b32 count, [$0]; setp.ne.s32 p, count, $1;"
    ptx(f"{{ .reg .pred p; .reg .b32 count; again: {look} @p bra again; }}", state, turn)
    ptx(_GLOBAL_FENCE)
    _store_or_add(pipeline.result_wait(owner), sums, floats, turn.equals(0), turn > 0)
    _publish(state, turn + 1)


def _store_or_add(stage: Stage, target: Value, floats: Any, stores: Value, adds: Value) -> None:
    places, operands = (target, stage.tile.address, i32(floats) * 4), "[$0], [$1], $2;"
    stores, adds = (each & (i32(floats) > 0) for each in (stores, adds))
    fence_async_proxy()
    ptx(f"cp.async.bulk.global.shared::cta.bulk_group {operands}", *places, when=stores)
    ptx(f"cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 {operands}", *places, when=adds)
    wait_for_store_reads()
    stage.release()


def _publish(state: Value, value: Value, when: Value | None = None) -> None:
    """Sets the state once the sums have reached global memory."""
    ptx("cp.async.bulk.wait_group 0;", when=when)
    ptx(_GLOBAL_FENCE, when=when)
    ptx("st.release.gpu.global.b32 [$0], $1;", state, value, when=when)


@intrinsic
def read_stage_sums(sums: Value, state: Value, columns: int) -> Tile:
    """In a later kernel, a warpgroup reads what store warps summed. It is zero if no block came."""
    (found,) = ptx("ld.global.b32 $0, [$1];", state, outputs=[I32])
    return broadcast(select, found > _UNTOUCHED, accumulators_at("global", sums, columns), 0.0)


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
