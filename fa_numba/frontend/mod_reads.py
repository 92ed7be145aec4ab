"""Refuses a call whose sizes show that a function reads past the end of an array, for a score that is visible."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fa_numba.frontend.mods import argument_name
from fa_numba.problem import Problem
from fa_numba.runtime.tensor import Tensor
from fa_numba.tracing.dependence import inputs_of
from fa_numba.tracing.overruns import Position, greatest, has_known_index, least, less, overruns, periods, values_at


def check_reads(problem: Problem) -> None:
    graphs = {"mask_mod": problem.mask_mod, "score_mod": problem.score_mod}
    checked = {option: graph for option, graph in graphs.items() if graph and has_known_index(graph)}
    if not (checked and problem.q.size and problem.n_k and problem.sequences):
        return
    shapes = {name: array.shape for name, array in problem.mod_args if isinstance(array, Tensor)}
    for position, is_visible in _positions(problem, {n for graph in checked.values() for n in periods(graph)}):
        for option, graph in graphs.items():
            if graph is None:
                continue
            values = values_at(graph, position, shapes)
            for name, is_past in overruns(graph, values, is_visible):
                if is_past:
                    at = ", ".join(f"{label}={number}" for label, number in position.items())
                    raise ValueError(
                        f"{option} reads past the end of {argument_name(name)}, whose shape is {shapes[name]}, "
                        f"at {at}; pass a larger array, or clip the index"
                    )
            if option == "mask_mod" and not inputs_of(graph).isdisjoint(position):
                if (is_live := values[graph.outputs[0]]) is None:
                    break
                is_visible = is_visible * is_live


def _positions(problem: Problem, periods: set[int]) -> Iterator[tuple[Position, Any]]:
    """The scores at which indices are largest and least, each with 1 if the window leaves it visible.

    An input is left out if lengths or a dense mask may hide its last value.
    """
    dense = [array for array in (problem.mask, problem.bias, problem.block_mask) if array is not None]
    varies = [any(array.shape[axis] != 1 for array in dense) for axis in range(4)]
    has_lengths = any(each is not None for each in (problem.seqlens_q, problem.seqlens_k, problem.cu_seqlens_q))
    last = {} if varies[0] or has_lengths else {"b": problem.sequences - 1}
    last |= {} if varies[1] else {"h": problem.heads - 1}
    yield last, 1
    has_levels = problem.cache is not None and (problem.cache.seqlens is not None or problem.cache.leftpad is not None)
    if has_lengths or has_levels or varies[2] or varies[3]:
        return
    left, right = (2**30 if side is None else least(side, 2**30) for side in (problem.left, problem.right))
    shift, last_key = (problem.n_k - problem.n_q) * problem.bottom_right, problem.n_k - 1
    first_row, last_row = greatest(shift, -right), least(shift + problem.n_q - 1, last_key + left)
    is_visible = 1 - less(last_row, first_row)
    for p in (first_row, last_row, *(least(first_row + (-1 - first_row) % n, last_row) for n in sorted(periods))):
        low, high = greatest(p - left, 0), least(p + right, last_key)
        for j in (
            low,
            high,
            least(greatest(p, low), high),
            *(least(low + (-1 - low) % n, high) for n in sorted(periods)),
        ):
            yield last | {"p": p, "j": j}, is_visible
