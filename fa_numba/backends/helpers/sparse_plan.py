"""Plans the kernels that find a call's dead, full and partial tiles."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fa_numba.algorithm.params import BlockSparsity, MaskSummaries, ProblemShape, ScoreMods, Sequences, TileSchedule
from fa_numba.backends.helpers.configs import STRIP_ROWS, WARPS
from fa_numba.backends.planning.kernel_params import ceil_div, problem_shape_of, score_mods_of, tile_count
from fa_numba.backends.planning.main_kernel import WHOLE, Division, kernel_spec
from fa_numba.hardware.constants import WARP
from fa_numba.problem import MAX_LENGTH, Problem
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor
from fa_numba.tracing.bounds import tile_bounds
from fa_numba.tracing.dependence import inputs_of

# The fewest scores for which a dense array is scanned. A mask gains from full tiles too, since they do not read it.
SCANNED_FROM = {"mask": 2**23, "bias": 2**28}
# The host cannot tell how long packed sequences are. A list with more live tiles than it has room for skips fewer.
PACKED_LIST, _LONGEST_OVER_MEAN = 128, 8


def scans(problem: Problem, name: str) -> bool:
    """Whether the call has a dense "mask" or "bias", and is large enough for a pass over it to pay."""
    scores = problem.sequences * problem.heads * problem.n_q * problem.n_k
    return _may_scan(problem, name) and scores >= SCANNED_FROM[name]


def _may_scan(problem: Problem, name: str) -> bool:
    """Whether a dense array may be scanned for tiles to skip.

    A learned bias is not: it seldom hides a tile, and the kernel that sums its gradient has no registers to spare.
    """
    return getattr(problem, name) is not None and not (name == "bias" and problem.learns_bias)


def sparse_tile_lists(
    program: Program, problem: Problem, rows: int, columns: int, division: Division = WHOLE, *, by_keys: bool
) -> Tensor | None:
    """Lists, for each tile of rows, the tiles of columns that the masks leave. See `tile_range_of`."""
    mods, shape = score_mods_of(problem), problem_shape_of(problem, division)
    if not (mods.blocks or mods.mask_mod or _may_scan(problem, "mask") or _may_scan(problem, "bias")):
        return None
    tile = (columns, rows) if by_keys else (rows, columns)  # queries, keys
    dense = {name: _scan(program, problem, mods, name, tile) for name in SCANNED_FROM}
    grids = [blocks.live for blocks in (mods.blocks, *dense.values()) if blocks is not None]
    sequences, heads = _distinct_heads(problem, [any(grid.strides[axis] for grid in grids) for axis in (0, 1)])
    row_seqs, column_seqs = (shape.keys, shape.queries) if by_keys else (shape.queries, shape.keys)
    is_needed = bool(mods.blocks or mods.mask_mod) or any(scans(problem, name) for name in dense)
    schedule = _schedule(problem, row_seqs, sequences * is_needed, heads, rows)
    longest, dtype = ceil_div(column_seqs.tokens, columns), "int32"
    if column_seqs.offsets is not None:
        longest, dtype = min(longest, max(PACKED_LIST, _LONGEST_OVER_MEAN * longest // problem.sequences)), "uint32"
    sparse_tiles = _by_tile(program, problem, schedule, is_needed * (1 + longest), dtype)
    summaries = mods.mask_mod and _summarise(program, problem, shape, mods, tile)
    arguments = sparse_tiles, shape, schedule, row_seqs, tile, int(by_keys), mods.blocks, *dense.values(), summaries
    with program.only_if(is_needed):
        _launch(program, "sparse_tiles:build", (), max(schedule.work_tiles, 1), *arguments)
    return sparse_tiles


def _scan(program: Program, problem: Problem, mods: ScoreMods, name: str, tile: tuple[int, int]) -> Any:
    """The states of a dense array's blocks. There are none if it is not worth scanning."""
    if not _may_scan(problem, name):
        return None
    option = getattr(mods, name)
    values, floor = option if name == "bias" else (option, None)
    # An axis that broadcasts is one block long.
    values = replace(
        values, shape=tuple(n if step else 1 for n, step in zip(values.shape, values.strides, strict=True))
    )
    in_chunks = name == "mask" and values.has_aligned_rows
    # Most blocks of a bias are decided by their first row. A mask's are short, so that no warp has long to go.
    strip = tile[0] if name == "bias" else math.gcd(tile[0], 4 * STRIP_ROWS if in_chunks else STRIP_ROWS)
    size = [own if step else MAX_LENGTH for own, step in zip((strip, tile[1]), values.strides[2:], strict=True)]
    grid = (*values.shape[:2], *map(ceil_div, values.shape[2:], size))
    is_needed = scans(problem, name)
    states = program.scratch((*grid[:3], grid[3] * is_needed), np.uint8)
    with program.only_if(is_needed):
        arguments = states, values, floor, tuple(size), _diagonals(problem, values), int(in_chunks)
        _launch(program, "dense_masks:build", (), max(states.size, 1), *arguments)
    return BlockSparsity(states.broadcast_to((problem.sequences, problem.heads, *states.shape[2:])), *size)


def _diagonals(problem: Problem, values: Tensor) -> tuple[int, int]:
    """The least and the greatest `j - i` that the window may leave in a dense array."""
    shape, shift = problem_shape_of(problem), (problem.n_k - problem.n_q) * problem.bottom_right
    if _lengths_vary(problem) or not all(values.strides[2:]):
        return -problem.n_q, problem.n_k
    return shift - shape.left, shift + shape.right


def _summarise(
    program: Program, problem: Problem, shape: ProblemShape, mods: ScoreMods, tile: tuple[int, int]
) -> MaskSummaries:
    """Finds the extremes, in each tile, of what `mask_mod` computes from the query alone and from the key alone."""
    assert problem.mask_mod and mods.mask_mod
    bounds = tile_bounds(problem.mask_mod)
    sides = []
    for graph, seqs, size in zip(bounds[:2], (shape.queries, shape.keys), tile, strict=True):
        sequences, heads = _distinct_heads(problem, (False, False)) if graph.outputs else (0, 0)
        schedule = _schedule(problem, seqs, sequences, heads, size)
        sides.append((_by_tile(program, problem, schedule, 2 * len(graph.outputs), np.int64), schedule, size))
    warps, rounds = sum(schedule.work_tiles for _, schedule, _ in sides), max(ceil_div(max(tile), WARP), 4)
    _launch(program, "mask_summaries:build", (rounds,), warps, shape, mods.mask_mod, *sides)
    return MaskSummaries(mods.mask_mod, sides[0][0], sides[1][0])


def _distinct_heads(problem: Problem, differ: Any) -> tuple[int, int]:
    """How many sequences and heads need results of their own, given whether arrays `differ` along those two axes."""
    inputs = inputs_of(problem.mask_mod) if problem.mask_mod else ()
    by_sequence, by_head = differ[0] or "b" in inputs or _lengths_vary(problem), differ[1] or "h" in inputs
    return problem.sequences if by_sequence else 1, problem.heads if by_head else 1


def _lengths_vary(problem: Problem) -> bool:
    lengths = problem.seqlens_q, problem.seqlens_k, problem.cu_seqlens_q, problem.cache
    return any(option is not None for option in lengths)


def _schedule(problem: Problem, seqs: Sequences, sequences: int, heads: int, size: int) -> TileSchedule:
    """Numbers the tiles of `size` tokens, for a warp each. Those of one head are consecutive."""
    batches, tiles = sequences if seqs.offsets is None else min(sequences, 1), tile_count(seqs, problem.sequences, size)
    return TileSchedule(batches * heads * tiles, heads, batches, tiles, 1, batches * heads - 1, 0, 0)


def _by_tile(program: Program, problem: Problem, schedule: TileSchedule, width: int, dtype: Any) -> Tensor:
    """Scratch with a row for each of the schedule's tiles, as (sequence, head, tile, width)."""
    array = program.scratch((schedule.batches, schedule.heads, schedule.tiles, width), dtype)
    return array.broadcast_to((problem.sequences, problem.heads, schedule.tiles, width))


def _launch(program: Program, builder: str, settings: tuple[Any, ...], warps: int, *arguments: Any) -> None:
    spec = kernel_spec(f"helpers.{builder}", program.card.has_pdl, *settings)
    program.launch(spec, ceil_div(warps, WARPS), *arguments)
