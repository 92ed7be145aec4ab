"""Shared memory through which warps combine their register tiles. A lane reads what the same lane of a warp wrote."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce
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
    """Holds two column vectors and a tile of 16 rows for each warp, in shared memory from `start` on."""

    columns: int
    start: int = 0

    def put_vectors(self, warp: Any, first: Tile, second: Tile) -> None:
        _write(self._address(warp), [value for vector in (first, second) for (value,) in vector.values])

    def put_tile(self, warp: Any, tile: Tile) -> None:
        _write(self._address(warp) + _QUAD_BYTES, tile.accumulators())

    def vectors(self, warp: Any) -> tuple[Tile, Tile]:
        a, b, c, d = _read(self._address(warp), range(1))
        return Tile(((a,), (b,))), Tile(((c,), (d,)))

    def tile(self, warp: Any, first_column: Any, columns: int) -> Tile:
        address = self._address(warp) + i32(first_column) * (_QUAD_BYTES // 8)
        return Tile.from_accumulators(_read(address, range(1, 1 + columns // 8)))

    def _address(self, warp: Any) -> Value:
        return shared_base() + self.start + i32(warp) * reduction_bytes(self.columns) + lane() * 16


@dataclass(frozen=True)
class AllReduce(Struct):
    """Sums tiles of 16 rows over each run of so many `warps`, through shared memory from `start` on."""

    start: int
    warps: int

    def summed(self, warp: Any, tile: Tile) -> Tile:
        """Every warp of the run gets the same bits. A barrier of the block must come before the next call."""
        if self.warps == 1:
            return tile
        quads, run = range(tile.columns // 8), i32(warp) // self.warps
        first, tile_bytes = shared_base() + self.start + lane() * 16, len(quads) * _QUAD_BYTES
        _write(first + i32(warp) * tile_bytes, tile.accumulators())
        ptx(f"bar.sync $0, {WARP * self.warps};", run + 1)
        parts = (_read(first + (run * self.warps + other) * tile_bytes, quads) for other in range(self.warps))
        return reduce(operator.add, map(Tile.from_accumulators, parts))


def _write(address: Value, values: list[Value]) -> None:
    for quad in range(len(values) // 4):
        store = f"st.shared.v4.f32 [$0 + {quad * _QUAD_BYTES}], {operand_list(1, 4)};"
        ptx(store, address, *values[4 * quad : 4 * quad + 4])


def _read(address: Value, quads: range) -> list[Value]:
    loads = (f"ld.shared.v4.f32 {operand_list(0, 4)}, [$4 + {quad * _QUAD_BYTES}];" for quad in quads)
    return [value for load in loads for value in ptx(load, address, outputs=[F32] * 4)]
