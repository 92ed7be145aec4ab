"""Tile shapes, with the reason for each. Tiles may fill 224 KiB of shared memory."""

from __future__ import annotations

from typing import NamedTuple

from fa_numba.problem import Problem

MAX_WIDTH = 256
FUSED_KEYS = 128  # 64 for each of two consumers
_PANEL = 64
_TILE_BYTES = 224 * 1024


class Widths(NamedTuple):
    """Head sizes as compiled. The copy engine pads a narrower head with zeros."""

    d: int
    d_v: int


class Variant(NamedTuple):
    """What every kernel is compiled for, besides its tile shape and the options that are on."""

    element: str
    widths: Widths
    stages_bias: bool
    loader_registers: int  # the consumers share the rest


class ForwardShape(NamedTuple):
    consumers: int  # warpgroups, of 64 queries each
    keys: int
    stages: int  # of K and of V
    q_stages: int  # with two, the next job's Q arrives while this job's O leaves
    takes_turns: bool
    pins: bool  # keep the wait for P V below the softmax


class FusedShape(NamedTuple):
    queries: int
    pins: bool  # keep the wait for dP below the exponentials


class Sweep(NamedTuple):
    gradients: str  # "q", "k", "v" or "kv"
    columns: int
    stages: tuple[int, int] = (2, 2)
    takes_turns: bool = True
    consumers: int = 2


def widths_of(problem: Problem) -> Widths:
    """Few widths, so that odd head sizes share their kernels with the tuned ones."""
    return Widths(
        *(next(width for width in (64, 96, 128, 192, MAX_WIDTH) if size <= width) for size in (problem.d, problem.d_v))
    )


def forward_shape(problem: Problem, stages_bias: bool) -> ForwardShape:
    widths = widths_of(problem)
    row_bytes = 2 * sum(map(_padded, widths))
    consumers = 3 if max(widths) == 64 and not _has_pieces(problem) else 2
    keys = 128 if row_bytes <= 640 and widths.d_v <= 128 else 96 if max(widths) <= 192 else 80
    if max(widths) > 128 and _has_pieces(problem):
        keys = 64
    q_bytes = 64 * consumers * 2 * _padded(max(widths))
    streamed_bytes = 2 * keys * (row_bytes + 2 * 64 * consumers * stages_bias)
    q_stages = min(2, (_TILE_BYTES - streamed_bytes) // q_bytes)
    return ForwardShape(consumers, keys, 2, q_stages, True, max(widths) > 128)


def fused_shape(problem: Problem) -> FusedShape | None:
    """None where dK and dV do not fit the registers together."""
    widest = max(widths_of(problem))
    if widest > 128:
        return None
    if _has_pieces(problem) or looks_up_tiles(problem):
        return FusedShape(64, False)
    if widest == 64:
        return FusedShape(128, True)
    if problem.right is None and problem.d > _PANEL:
        return FusedShape(80, True)
    return FusedShape(64, False)


def dq_share(d: int, queries: int) -> int:
    """How many of a step's queries a consumer's part of dQ has. It is one panel of features wide."""
    return queries if d > _PANEL else queries // 2


def sweeps(problem: Problem) -> tuple[Sweep, ...]:
    """The sweeps by keys, which agree in their columns, and then the one by queries."""
    widths = widths_of(problem)
    if max(widths) <= 128:
        wide = not _has_pieces(problem)
        return Sweep("kv", 128 if wide and max(widths) == 64 else 64), Sweep("q", 128 if wide else 64)
    if sum(widths) <= 320:
        return Sweep("kv", 48), Sweep("q", 64)
    columns = 64 if sum(widths) <= 448 else 48
    return Sweep("v", columns), Sweep("k", columns), Sweep("q", columns)


def looks_up_tiles(problem: Problem) -> bool:
    """Whether the loading warps read lengths or tile lists, and so need more than the fewest registers."""
    tables = (problem.cu_seqlens_q, problem.seqlens_q, problem.seqlens_k, problem.block_mask)
    return any(table is not None for table in tables)


def _has_pieces(problem: Problem) -> bool:
    """Whether scores need more than a scale and a band, and so more registers."""
    pieces = (problem.softcap, problem.alibi_slopes, problem.bias, problem.mask, problem.block_mask)
    return problem.dropout_p > 0 or any(piece is not None for piece in pieces)


def _padded(width: int) -> int:
    return -(-width // _PANEL) * _PANEL
