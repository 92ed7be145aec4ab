"""Counts the tiles of scores that a pass skips, and those that it visits, for `explain`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fa_numba.backends.cpu import sparsity
from fa_numba.backends.helpers.sparse_plan import scans
from fa_numba.backends.planning.kernel_params import ceil_div, problem_shape_of
from fa_numba.backends.planning.tile_states import FULL, PARTIAL, Span, tile_states
from fa_numba.frontend.binding import Call, names_of_values
from fa_numba.frontend.visible_scores import lengths_of
from fa_numba.problem import Problem
from fa_numba.runtime.tensor import Tensor

_MOST_QUERIES, _MOST_TILES, _MOST_ELEMENTS = 2**24, 2**28, 2**32  # that are examined one by one


class TileCounts(NamedTuple):
    """Over all sequences and heads. Only a partial tile evaluates masks."""

    skipped: int
    full: int
    partial: int


def tile_counts(problem: Problem, call: Call, tile: tuple[int, int]) -> TileCounts | None:
    """Counts a pass's tiles. None if its masks have only a shape, if it is too large to examine, or has no tiles."""
    if not all(tile) or not (problem.sequences and problem.heads):
        return None
    is_scanned = scans if call.device.card else sparsity.scans
    dense = [name for name in ("mask", "bias") if is_scanned(problem, name)]
    masks = [getattr(problem, name) for name in ("block_mask", *dense)]
    masks += [dict(problem.mod_args)[name] for name in (problem.mask_mod.arguments if problem.mask_mod else ())]
    tiles = problem.sequences * problem.heads * ceil_div(problem.n_q, tile[0]) * ceil_div(problem.n_k, tile[1])
    if problem.n_q > _MOST_QUERIES or ((problem.mask_mod or any(masks)) and tiles > _MOST_TILES):
        return None
    if any(getattr(problem, name).size > _MOST_ELEMENTS for name in dense):
        return None
    try:
        arrays = {mask.buffer: call.read(mask.buffer) for mask in masks if isinstance(mask, Tensor)}
    except TypeError:  # from an `AbsentGpu`
        return None
    numbers = dict(zip(names_of_values(call.kind), call.values, strict=True))

    def read(argument: Any) -> Any:
        return (
            arrays[argument.buffer].reshape(argument.shape) if isinstance(argument, Tensor) else numbers[argument.name]
        )

    has_states, total, live, full = bool(problem.mask_mod or arrays), 0, 0, 0
    for span, repeats in _spans(problem, call, has_states):
        pairs, (live_range, full_range) = repeats * len(span.numbers) * problem.heads, _in_window(problem, span, tile)
        columns = ceil_div(span.n_k, tile[1])
        total += pairs * ceil_div(span.n_q, tile[0]) * columns
        states = tile_states(problem, read, span, tile, dense, problem.sum_dtype) if has_states else None
        live += _count(states, PARTIAL, *live_range, pairs)
        full += _count(states, FULL, *full_range, pairs) if problem.mask is None or "mask" in dense else 0
    return TileCounts(total - live, full, live - full)


def _spans(problem: Problem, call: Call, are_distinct: bool) -> Iterator[tuple[Span, int]]:
    """Runs of sequences with equal lengths, and how many runs are like each."""
    lengths = np.hstack(np.broadcast_arrays(lengths_of(call, "q", problem.n_q), lengths_of(call, "k", problem.n_k)))
    if len(lengths) == 1:
        yield Span(range(problem.sequences), *lengths[0].tolist()), 1
    elif are_distinct:
        yield from ((Span(range(n, n + 1), *own), 1) for n, own in enumerate(lengths.tolist()))
    else:
        yield from ((Span(range(1), *own), count) for own, count in Counter(map(tuple, lengths.tolist())).items())


def _in_window(problem: Problem, span: Span, tile: tuple[int, int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each tile of queries, the range of key tiles that the window touches, and then the range that it covers."""
    shape, keys = problem_shape_of(problem), tile[1]
    top = np.arange(0, span.n_q, tile[0])
    first, last = (
        row + (span.n_k - span.n_q) * problem.bottom_right for row in (top, np.minimum(top + tile[0], span.n_q) - 1)
    )
    start, stop = np.maximum(first - shape.left, 0), np.minimum(last + shape.right + 1, span.n_k)
    touched = start // keys, np.where(start < stop, -(-stop // keys), 0)
    start, stop = np.maximum(last - shape.left, 0), first + shape.right + 1
    return [touched, (-(-start // keys), np.where(stop >= span.n_k, ceil_div(span.n_k, keys), stop // keys))]


def _count(states: np.ndarray | None, least: int, start: np.ndarray, stop: np.ndarray, pairs: int) -> int:
    """The tiles in these ranges that have at least a state, in `pairs` of sequences and heads."""
    if states is None:
        return pairs * int(np.maximum(stop - start, 0).sum())
    columns = np.arange(states.shape[3])
    inside = (start[:, None] <= columns) & (columns < stop[:, None])
    return pairs // (states.shape[0] * states.shape[1]) * int(((states >= least) & inside).sum())
