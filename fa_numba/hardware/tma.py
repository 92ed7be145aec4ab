"""Hopper's copy engine (TMA), which moves whole tiles between global and shared memory at one thread's request."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import I64, Value, i32, i64, operand_list, ptx
from fa_numba.hardware.smem import PANEL_COLUMNS, SharedTile


def _descriptor(tensor_map: Value) -> Value:
    return ptx("cvta.param.u64 $0, tensor_maps;", outputs=[I64], pure=True)[0] + i64(tensor_map)


def _panels(tile: SharedTile, corner: Sequence[Any]) -> list[tuple[Value, list[Value]]]:
    """The address of each panel with its coordinates, which the hardware takes innermost first."""
    *outer, column = map(i32, corner)
    return [(tile.panel(index).address, [column + PANEL_COLUMNS * index, *outer[::-1]]) for index in range(tile.panels)]


def load_tile(tile: SharedTile, tensor_map: Value, corner: Sequence[Any], barrier: Value) -> None:
    for address, at in _panels(tile, corner):
        opcode = f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ptx(f"{opcode} [$0], [$1, {operand_list(3, len(at))}], [$2];", address, _descriptor(tensor_map), barrier, *at)


def load_bytes(target: Value, source: Value, nbytes: int, barrier: Value) -> None:
    opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    ptx(f"{opcode} [$0], [$1], {nbytes}, [$2];", target, source, barrier)


@intrinsic
def store_tile(tile: SharedTile, tensor_map: Value, corner: Sequence[Any]) -> None:
    """Returns when the shared memory may be written again."""
    for address, at in _panels(tile, corner):
        opcode = f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.bulk_group"
        ptx(f"{opcode} [$1, {operand_list(2, len(at))}], [$0];", address, _descriptor(tensor_map), *at)
    await_reads()


def await_reads() -> None:
    """Until this thread's stores have read their shared memory."""
    ptx("cp.async.bulk.commit_group;")
    ptx("cp.async.bulk.wait_group.read 0;")


@intrinsic
def publish_writes() -> None:
    """Let the copy engine and the tensor cores see this thread's writes to shared memory. A barrier must follow."""
    ptx("fence.proxy.async.shared::cta;")
