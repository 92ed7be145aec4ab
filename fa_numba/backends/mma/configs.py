"""Tile shapes. Each row of a table lists shapes from best to smallest, and a card takes the first that it has room for.

A warp with 32 rows reads each streamed number from shared memory half as often as two warps with 16, which is what
limits these kernels. It needs nearly all of a thread's 255 registers, so the "lean" rows, for kernels that need
registers for other things, do without. Two resident blocks hide each other's barriers.

Up to a width of 128, the first shape of a row that is not lean was timed on an H100 against those near it. The others,
and `BY_QUERIES`, were chosen for their registers and shared memory alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from fa_numba.backends.planning.head_dims import HeadDims, head_dims_of
from fa_numba.backends.planning.kernel_params import has_score_mods
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

_PANEL_BYTES = 128
_MOST_SUM_BYTES = 1024  # of gradients that a warp can keep for each of its 16 rows
_RESERVED_BYTES = 1024  # of shared memory for each block, from compute capability 8.0


class Variant(NamedTuple):
    """What every kernel is compiled for, besides its tile shape and the options that are on."""

    element: str
    head_dims: HeadDims
    capability: tuple[int, int]


class ForwardShape(NamedTuple):
    queries: int
    keys: int
    warps: int
    resident_blocks: int
    holds_q: bool = False  # in registers


class Sweep(NamedTuple):
    """One kernel of the backward pass. Its rows are keys, unless it makes dQ alone."""

    rows: int
    columns: int
    warps: int
    resident_blocks: int
    stages: int  # of the streamed tiles
    holds_rows: bool = False  # in registers
    gradients: str = ""  # some of "qkv"

    @property
    def by_keys(self) -> bool:
        return self.gradients != "q"

    @property
    def adds_dq(self) -> bool:
        return self.by_keys and "q" in self.gradients


Shape = TypeVar("Shape")
_F = ForwardShape
_SMALL_FORWARD = (_F(64, 32, 4, 1), _F(64, 16, 4, 1), _F(32, 16, 2, 1))
FORWARD = {  # by kind of kernel, and by the widest head that the row serves
    ("plain", 64): (_F(128, 64, 4, 2, holds_q=True),),
    ("plain", 128): (_F(128, 64, 4, 2), _F(128, 32, 4, 2)),
    ("plain", 256): (_F(64, 64, 4, 2), _F(128, 64, 8, 1), _F(64, 64, 4, 1)),
    ("lean", 128): (_F(64, 64, 4, 2), _F(64, 32, 4, 2)),
    ("lean", 256): (_F(64, 32, 4, 2),),
    ("float32", 64): (_F(64, 64, 4, 2),),
    ("float32", 128): (_F(64, 64, 4, 2), _F(64, 32, 4, 2), _F(128, 32, 8, 1)),
    ("float32", 256): (),
    ("float64", 64): (_F(64, 32, 4, 3), _F(64, 32, 4, 2)),
    ("float64", 128): (_F(128, 32, 8, 1),),
}

_S = Sweep
_SMALL_SWEEPS = (_S(64, 32, 4, 1, 2), _S(64, 32, 4, 1, 1), _S(64, 16, 4, 1, 1), _S(32, 16, 2, 1, 1))
BY_KEYS = {
    ("plain", 64): (_S(128, 32, 4, 2, 2), _S(128, 64, 8, 1, 2, holds_rows=True)),
    ("plain", 128): (_S(128, 64, 8, 1, 1), _S(128, 32, 8, 1, 2), _S(128, 32, 8, 1, 1)),
    ("plain", 256): (_S(128, 32, 8, 1, 2), _S(128, 32, 8, 1, 1)),
    ("lean", 64): (_S(128, 64, 8, 1, 2), _S(128, 64, 8, 1, 1)),
    ("lean", 256): (_S(128, 32, 8, 1, 2), _S(128, 32, 8, 1, 1)),
    ("float32", 64): (_S(64, 32, 4, 2, 2), _S(128, 32, 8, 1, 1)),
    ("float32", 128): (_S(128, 32, 8, 1, 2),),
    ("float32", 256): (_S(64, 16, 4, 1, 2), _S(64, 16, 4, 1, 1)),  # 32 columns spill
    ("float64", 64): (_S(128, 32, 8, 1, 1),),
    ("float64", 128): (_S(128, 16, 8, 1, 2),),
}
BY_QUERIES = {
    ("plain", 64): (_S(128, 64, 4, 2, 2), _S(128, 32, 4, 2, 2)),
    ("plain", 128): (_S(128, 64, 8, 1, 2), _S(128, 32, 8, 1, 2)),
    ("plain", 256): (_S(128, 32, 8, 1, 2), _S(128, 32, 8, 1, 1)),
    ("lean", 256): (_S(128, 32, 8, 1, 2), _S(128, 32, 8, 1, 1)),
    ("float32", 128): (_S(128, 32, 8, 1, 2),),
    ("float32", 256): (),
    ("float64", 128): (_S(128, 32, 8, 1, 2),),
}


def variant_of(problem: Problem, card: Card) -> Variant:
    return Variant(problem.dtype.name, head_dims_of(problem), card.capability)


def forward_shape(problem: Problem, card: Card) -> ForwardShape:
    q_bytes, v_bytes = (row_bytes(problem, width) for width in head_dims_of(problem))
    return next(
        config
        for config in (*_row(FORWARD, problem, card), *_SMALL_FORWARD)
        if fits(card, config.resident_blocks, config.queries * q_bytes + config.keys * (q_bytes + v_bytes))
    )


def sweeps(problem: Problem, card: Card, *, deterministic: bool) -> tuple[Sweep, ...]:
    """dK and dV share a kernel if they fit the registers together. dQ comes with dK, if atomic sums will do."""
    parts = ["kv"] if sum(head_dims_of(problem)) * problem.sum_dtype.itemsize <= _MOST_SUM_BYTES else ["k", "v"]
    with_dq = None if deterministic else next(_fitting(problem, card, "q" + parts[0]), None)
    if with_dq:
        return with_dq, *(next(_fitting(problem, card, gradients)) for gradients in parts[1:])
    return tuple(next(_fitting(problem, card, gradients)) for gradients in (*parts, "q"))


def dq_shares(sweep: Sweep, d: int) -> list[tuple[int, int]]:
    """The queries and features that a warp's share of a step's dQ can have. The first, the squarest, reads least."""
    cuts = [(parts, sweep.warps // parts) for parts in (1, 2, 4, 8) if parts <= sweep.warps]
    even = [(down, across) for down, across in cuts if sweep.columns % (16 * down) == d % (16 * across) == 0]
    return sorted(((sweep.columns // down, d // across) for down, across in even), key=sum)


def _fitting(problem: Problem, card: Card, gradients: str) -> Iterator[Sweep]:
    head_dims = head_dims_of(problem)
    first, second = (row_bytes(problem, width) for width in head_dims)
    for config in (*_row(BY_QUERIES if gradients == "q" else BY_KEYS, problem, card), *_SMALL_SWEEPS):
        sweep = config._replace(gradients=gradients)
        stage = sweep.columns * (first + second + 2 * problem.sum_dtype.itemsize * sweep.by_keys)
        stage += sweep.rows * row_bytes(problem, sweep.columns) * sweep.adds_dq
        nbytes = sweep.rows * (first + second * (gradients != "v")) + sweep.stages * stage
        if fits(card, sweep.resident_blocks, nbytes) and (dq_shares(sweep, head_dims.d) or not sweep.adds_dq):
            yield sweep


def _row(table: dict[tuple[str, int], tuple[Shape, ...]], problem: Problem, card: Card) -> tuple[Shape, ...]:
    lean = has_score_mods(problem) or card.capability < (8, 0)  # Turing's copies pass through registers
    kind = problem.dtype.name if problem.dtype.itemsize > 2 else "lean" if lean else "plain"
    return next(row for (own, width), row in table.items() if own == kind and width >= max(head_dims_of(problem)))


def row_bytes(problem: Problem, columns: int) -> int:
    return -(-columns * problem.dtype.itemsize // _PANEL_BYTES) * _PANEL_BYTES


def fits(card: Card, blocks: int, nbytes: int) -> bool:
    return blocks * nbytes + (blocks - 1) * _RESERVED_BYTES * (card.capability >= (8, 0)) <= card.shared_bytes
