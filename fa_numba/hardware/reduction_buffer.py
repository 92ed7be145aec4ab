"""Shared memory through which warps combine their register tiles. A lane reads what the same lane of a warp wrote."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fa_numba.dsl.structs import Struct
from fa_numba.dsl.values import F32, Value, i32, operand_list, ptx, shared_base
from fa_numba.hardware.constants import WARP
from fa_numba.hardware.smem_layout import reduction_bytes
from fa_numba.hardware.tiles import Tile
from fa_numba.hardware.warps import lane

_QUAD_BYTES = 16 * WARP  # four registers of each lane: 8 columns of a tile, or two column vectors


@dataclass(frozen=True)
class ReductionBuffer(Struct):
    """Holds two column vectors and a tile of 16 rows for each warp, at the start of shared memory."""

    columns: int

    def put(self, warp: Any, first: Tile, second: Tile, tile: Tile) -> None:
        values = [value for vector in (first, second) for (value,) in vector.values] + tile.accumulators()
        for quad in range(len(values) // 4):
            store = f"st.shared.v4.f32 [$0 + {quad * _QUAD_BYTES}], {operand_list(1, 4)};"
            ptx(store, self._address(warp), *values[4 * quad : 4 * quad + 4])

    def vectors(self, warp: Any) -> tuple[Tile, Tile]:
        a, b, c, d = _read(self._address(warp), range(1))
        return Tile(((a,), (b,))), Tile(((c,), (d,)))

    def tile(self, warp: Any, first_column: Any, columns: int) -> Tile:
        address = self._address(warp) + i32(first_column) * (_QUAD_BYTES // 8)
        return Tile.from_accumulators(_read(address, range(1, 1 + columns // 8)))

    def _address(self, warp: Any) -> Value:
        return shared_base() + i32(warp) * reduction_bytes(self.columns) + lane() * 16


def _read(address: Value, quads: range) -> list[Value]:
    loads = (f"ld.shared.v4.f32 {operand_list(0, 4)}, [$4 + {quad * _QUAD_BYTES}];" for quad in quads)
    return [value for load in loads for value in ptx(load, address, outputs=[F32] * 4)]
