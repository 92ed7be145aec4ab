"""Bounds on a graph's values: over a tile of scores, to skip it, and over all inputs, to simplify the graph."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from fa_numba.tracing.dependence import dependence
from fa_numba.tracing.graph import FLOATS, INT32, INT64, Graph, Node, evaluate
from fa_numba.tracing.intervals import Interval, anything, between, interval_of
from fa_numba.tracing.terms import Term, constant, graph_of, term_of, terms_of

_LARGEST = 2**31 - 1
# Sequences have under 2**29 tokens, and tiles overhang them by far less than that.
_RANGES = {"b": (0, _LARGEST), "h": (0, _LARGEST), "p": (-(2**29), 3 * 2**28), "j": (0, 3 * 2**28)}

_NARROWED = ("add", "subtract", "multiply", "minimum", "maximum", "select", "less", "less_equal", "equal")


class TileBounds(NamedTuple):
    """How to bound a graph's outputs over a tile, after O(N) work on what depends on the query or the key alone.

    The inputs of `bounds` are "b", "h", the ends of the tile ("p.low", "p.high", "j.low", "j.high"), and the least
    and the greatest value in the tile of each output of `queries` ("p0.low", "p0.high", "p1.low", ...) and of `keys`
    ("j0.low", ...). Its outputs are a low and a high bound for each of the graph's, as `intervals` defines them.
    """

    queries: Graph
    keys: Graph
    bounds: Graph


@lru_cache(maxsize=256)
def tile_bounds(graph: Graph, *, summarise: bool = True) -> TileBounds:
    """Without `summarise`, `queries` and `keys` are empty: the bounds are looser, and need only the tile's ends."""
    terms, depends = terms_of(graph), [inputs - {"b", "h"} for inputs in dependence(graph)]
    summarised: dict[str, list[Term]] = {"p": [], "j": []}

    def is_carried(n: int) -> bool:
        """Whether a node's bounds come from its operands'."""
        is_one_sided = summarise and depends[n] in ({"p"}, {"j"})
        return bool(depends[n]) and not is_one_sided and graph.nodes[n].op != "input"

    def given(n: int) -> Interval:
        term = terms[n]
        if not depends[n]:
            return between(term, term)
        (name,) = depends[n]
        if name == "score":
            return anything(term.kind)
        if term.op != "input":
            summarised[name].append(term)
            name += str(len(summarised[name]) - 1)
        return between(*(Term("input", term.kind, (), f"{name}.{end}") for end in Interval._fields))

    intervals: dict[int, Interval] = {}

    def interval(n: int) -> Interval:
        return intervals[n] if n in intervals else intervals.setdefault(n, given(n))

    for n, node in enumerate(graph.nodes):
        if is_carried(n):
            intervals[n] = interval_of(node, *map(interval, node.operands))
    bounds = graph_of(bound for n in graph.outputs for bound in interval(n))
    return TileBounds(graph_of(summarised["p"]), graph_of(summarised["j"]), simplified(bounds))


def simplified(graph: Graph) -> Graph:
    """Removes the comparisons and clamps that no input can change, such as the wrapping of an index that is `j`.

    It also does in int32 what needs no more bits.
    """

    def visit(node: Node, *operands: tuple[Term, Interval]) -> tuple[Term, Interval]:
        term = operands[0][0].to(node.kind) if node.op == "convert" else term_of(node, *(term for term, _ in operands))
        if not operands or node.op == "load":
            return term, _range_of(term)
        interval = interval_of(node, *(interval for _, interval in operands))
        if interval.low.value is None or interval.high.value is None or node.kind in FLOATS:
            return term, anything(node.kind)
        if interval.low.value == interval.high.value:
            return constant(interval.low.value, node.kind), interval
        if node.op in ("minimum", "maximum"):
            for smaller, larger in (operands, operands[::-1]):
                if smaller[1].high.value <= larger[1].low.value:
                    return smaller if node.op == "minimum" else larger
        return _narrowed(term, [interval, *(interval for _, interval in operands)]), interval

    return graph_of(term for term, _ in evaluate(graph, visit, {}))


def _narrowed(term: Term, ranges: list[Interval]) -> Term:
    """An int64 operation in int32, if the `ranges` of its result and its operands fit."""
    ends = [end.value for interval in ranges for end in interval]
    if term.op not in _NARROWED or term.operands[-1].kind != INT64 or None in ends:
        return term
    if not all(-_LARGEST - 1 <= end <= _LARGEST for end in ends):
        return term
    operands = (operand.to(INT32) if operand.kind == INT64 else operand for operand in term.operands)
    return term_of(replace(term, kind=INT32 if term.kind == INT64 else term.kind), *operands).to(term.kind)


def _range_of(leaf: Term) -> Interval:
    if leaf.op == "constant":
        return between(leaf, leaf)
    ends = _RANGES.get(leaf.detail.partition(".")[0]) if leaf.op == "input" else None
    ends = (1, _LARGEST) if leaf.op == "extent" else ends
    return anything(leaf.kind) if ends is None else Interval(*(constant(end, INT64) for end in ends))
