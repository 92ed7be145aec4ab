"""Moves register tiles to and from global memory by the documented layout alone, and launches small kernels."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import F32, I32, address_of, f32, ptx
from fa_numba.hardware.constants import WARP, WARPGROUP
from fa_numba.hardware.elements import Element
from fa_numba.hardware.tiles import Tile
from fa_numba.hardware.warps import lane, thread
from fa_numba.runtime.program import KernelSpec

ELEMENTS = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
FLOAT16, BFLOAT16 = map(Element, ELEMENTS)


def launch(bench, builder, *arguments, settings=(), blocks=1):
    bench.program.launch(KernelSpec(f"{builder.__module__}:{builder.__name__}", settings), blocks, *arguments)


def small_integers(shape, element="float16", seed=0):
    """Their sums and products are exact."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(ELEMENTS[element])


@intrinsic
def next_ticket(counter):
    return ptx("atom.global.add.u32 $0, [$1], 1;", address_of(counter), outputs=[I32])[0]


@intrinsic
def read_columns(tile, columns):
    """Each warp of a warpgroup reads its rows of the first `columns`."""
    own = tile.warp_rows()
    return replace(own, **{"rows" if own.transposed else "columns": columns}).read()


def _addresses(matrices, index, rows, columns):
    """Each warp of a warpgroup has the next `rows` rows of a compact matrix."""
    first = address_of(matrices, index, thread() % WARPGROUP // WARP * rows + lane() // 4, lane() % 4 * 2)
    down = address_of(matrices, 0, 8) - address_of(matrices)
    return [[first + down * r + 4 * (8 * (c // 2) + c % 2) for c in range(columns // 4)] for r in range(rows // 8)]


@intrinsic
def get(matrices, index, rows, columns):
    places = _addresses(matrices, index, rows, columns)
    return Tile(tuple(tuple(ptx("ld.global.f32 $0, [$1];", at, outputs=[F32])[0] for at in row) for row in places))


@intrinsic
def put(matrices, index, tile):
    """A column vector lands in the first eight columns, as if broadcast to them."""
    for places, row in zip(_addresses(matrices, index, tile.rows, max(tile.columns, 8)), tile.values, strict=True):
        for c, at in enumerate(places):
            ptx("st.global.f32 [$0], $1;", at, f32(row[c % len(row)]))
