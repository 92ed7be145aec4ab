"""Tile shapes, with the reason for each. They never depend on a length, so that a new length never recompiles."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fa_numba.backends.planning.head_dims import HeadDims, head_dims_of
from fa_numba.backends.planning.kernel_params import has_score_mods, has_uneven_work
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

GROUP_ROWS = 64  # that one consumer owns
FUSED_KEYS = 2 * GROUP_ROWS
PANEL = 64  # columns, as in `hardware.shared`, which planning must not import
_WAVES, _UNEVEN_WAVES = 3, 12  # jobs that a multiprocessor needs, so that all end at about the same time
_TILE_BYTES = 224 * 1024  # of shared memory


class Variant(NamedTuple):
    """What every kernel is compiled for, besides its tile shape and the options that are on."""

    element: str
    head_dims: HeadDims
    stages_bias: bool
    loader_registers: int  # the consumers share the rest


class ForwardShape(NamedTuple):
    consumers: int
    keys: int
    stages: int  # of K and of V
    q_stages: int  # with two, the next job's Q arrives while this job's O leaves


class FusedShape(NamedTuple):
    queries: int
    outboxes: int  # for each consumer; a second gains 2% on short sequences


class Sweep(NamedTuple):
    gradients: str  # "q" or "kv"
    columns: int
    stages: tuple[int, int] = (2, 2)  # of the two streamed tiles
    paired: bool = False  # whether the two consumers share their rows, and sum one gradient each

    @property
    def rows(self) -> int:
        return GROUP_ROWS if self.paired else 2 * GROUP_ROWS


def variant_of(problem: Problem, stages_bias: bool) -> Variant:
    return Variant(problem.dtype.name, head_dims_of(problem), stages_bias, 40 if _looks_up_tiles(problem) else 24)


def forward_shape(problem: Problem, stages_bias: bool) -> ForwardShape:
    head_dims = head_dims_of(problem)
    widest, stages = max(head_dims), 2
    if has_score_mods(problem):  # they take registers, and two consumers have the most
        consumers, keys = 2, 128 if widest <= 128 else 64
    elif widest == 64:  # the exponentials take as long as the matmuls; four consumers keep both units busy
        consumers, keys, stages = 4, 64, 4
    elif widest == 96:  # the most keys that three consumers have registers for; two consumers are a tenth slower
        consumers, keys = 3, 96
    elif widest == 128:  # three consumers of 80 keys gain 3% on long sequences, and lose 6% on short ones
        consumers, keys = 2, 128
    else:  # 96 keys leave room for a second Q; at 256, 80 keys would fit, but divide few lengths and are no faster
        consumers, keys = 2, 96 if widest == 192 else 64
    rows = GROUP_ROWS * consumers
    streamed_bytes = 2 * stages * keys * (sum(map(padded, head_dims)) + rows * stages_bias)
    return ForwardShape(consumers, keys, stages, min(2, (_TILE_BYTES - streamed_bytes) // (2 * rows * padded(widest))))


def fused_shape(problem: Problem) -> FusedShape | None:
    """As many queries a step as the registers hold. None where dK and dV alone would fill them."""
    widest = max(head_dims_of(problem))
    if widest > 128:
        return None
    if has_score_mods(problem) or _looks_up_tiles(problem):
        return FusedShape(64, 2 if problem.bias is None else 1)
    if widest == 64:
        return FusedShape(128, 2)
    # 80 gains 2% on long sequences, but loses more on a causal diagonal, which it crosses in three steps for two.
    return FusedShape(80, 1) if problem.right is None and problem.d > PANEL else FusedShape(64, 2)


def with_enough_key_heads(problem: Problem, card: Card) -> Problem:
    """The problem as the backward pass divides it. Only the shapes of its k and v mean anything.

    A job by keys serves a whole group of query heads. Where that leaves too few jobs for the card, each key head poses
    as several, with a part of the group each, and their dK and dV are added afterwards.
    """
    group = problem.heads // problem.kv_heads
    work_tiles = problem.k.shape[0] * problem.kv_heads * -(-problem.n_k // FUSED_KEYS)
    wanted = (_UNEVEN_WAVES if has_uneven_work(problem) else _WAVES) * card.multiprocessors
    enough = (parts for parts in range(1, group) if group % parts == 0 and work_tiles * parts >= wanted)
    heads = problem.kv_heads * next(enough, group)
    k, v = (replace(tensor, shape=(tensor.shape[0], heads, *tensor.shape[2:])) for tensor in (problem.k, problem.v))
    return replace(problem, k=k, v=v)


def dq_share(d: int, queries: int) -> int:
    """How many of a fused step's queries are in a consumer's part of dQ, which is one panel of features wide."""
    return queries if d > PANEL else queries // 2


def sweeps(problem: Problem) -> tuple[Sweep, Sweep]:
    """The sweep by keys, and then the one by queries. Registers set the columns."""
    head_dims = head_dims_of(problem)
    if max(head_dims) <= 128:
        columns = 64 if has_score_mods(problem) or _looks_up_tiles(problem) else 128
        return Sweep("kv", columns if max(head_dims) == 64 else 64), Sweep("q", columns)
    if sum(head_dims) <= 320 and not has_score_mods(problem):  # 4% faster than a pair of consumers with 64 columns
        return Sweep("kv", 48), Sweep("q", 64)
    # Under 64 columns, a matmul waits on shared memory. So the widest heads give up a stage instead, of the tile
    # that each step is done with first.
    stages = (2, 2) if sum(map(padded, head_dims)) <= 384 else (2, 1)
    return Sweep("kv", 64, paired=True), Sweep("q", 64, stages)


def padded(width: int) -> int:
    return -(-width // PANEL) * PANEL


def _looks_up_tiles(problem: Problem) -> bool:
    """Whether the loading warps read lengths or tile lists, and so need more than the fewest registers."""
    tables = (problem.cu_seqlens_q, problem.seqlens_q, problem.seqlens_k, problem.block_mask, problem.cache)
    return any(table is not None for table in tables)
