"""Tile shapes. Each row of a table lists shapes from best to smallest, and a card takes the first that it has room for.

A warp with 32 rows reads each streamed number from shared memory half as often as two warps with 16, which is what
limits these kernels. It needs nearly all of a thread's 255 registers, so the "lean" rows, for kernels that need
registers for other things, do without. Two resident blocks hide each other's barriers.
"""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from fa_numba.backends.variants import Widths, has_pieces, widths_of
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

_PANEL_BYTES = 128
_RESERVED_BYTES = 1024  # of shared memory for each block, from compute capability 8.0


class Variant(NamedTuple):
    """What every kernel is compiled for, besides its tile shape and the options that are on."""

    element: str
    widths: Widths
    capability: tuple[int, int]


class ForwardShape(NamedTuple):
    queries: int
    keys: int
    warps: int
    resident_blocks: int
    holds_q: bool = False  # in registers


class Sweep(NamedTuple):
    """One kernel of the backward pass. Its rows are keys, unless it makes dQ alone."""

    gradients: str  # some of "qkv"
    rows: int
    columns: int
    warps: int
    resident_blocks: int
    stages: int  # of the streamed tiles
    holds_rows: bool = False  # in registers


Shape = TypeVar("Shape")
_F = ForwardShape
_SMALL_FORWARD = (_F(64, 32, 4, 1), _F(64, 16, 4, 1), _F(32, 16, 2, 1))
FORWARD = {  # by kind of kernel, and by the widest head that the row serves
    ("plain", 64): (_F(128, 128, 4, 2),),
    ("plain", 128): (_F(128, 64, 4, 2), _F(128, 32, 4, 2)),
    ("plain", 256): (_F(64, 64, 4, 2), _F(128, 64, 8, 1), _F(64, 64, 4, 1)),
    ("lean", 128): (_F(64, 64, 4, 2), _F(64, 32, 4, 2)),
    ("lean", 256): (_F(64, 32, 4, 2),),
    ("float32", 64): (_F(64, 64, 4, 2),),
    ("float32", 128): (_F(64, 64, 4, 2), _F(64, 32, 4, 2), _F(128, 32, 8, 1)),
    ("float32", 256): (),
}


def variant_of(problem: Problem, card: Card) -> Variant:
    return Variant(problem.dtype.name, widths_of(problem), card.capability)


def forward_shape(problem: Problem, card: Card) -> ForwardShape:
    q_bytes, v_bytes = (_row_bytes(problem, width) for width in widths_of(problem))
    return next(
        shape
        for shape in (*_row(FORWARD, problem, card), *_SMALL_FORWARD)
        if _fits(card, shape.resident_blocks, shape.queries * q_bytes + shape.keys * (q_bytes + v_bytes))
    )


def _row(table: dict[tuple[str, int], tuple[Shape, ...]], problem: Problem, card: Card) -> tuple[Shape, ...]:
    lean = has_pieces(problem) or card.capability < (8, 0)  # Turing's copies pass through registers
    kind = "float32" if problem.dtype.itemsize == 4 else "lean" if lean else "plain"
    return next(row for (own, width), row in table.items() if own == kind and width >= max(widths_of(problem)))


def _row_bytes(problem: Problem, columns: int) -> int:
    return -(-columns * problem.dtype.itemsize // _PANEL_BYTES) * _PANEL_BYTES


def _fits(card: Card, blocks: int, nbytes: int) -> bool:
    return blocks * nbytes + (blocks - 1) * _RESERVED_BYTES * (card.capability >= (8, 0)) <= card.shared_bytes
