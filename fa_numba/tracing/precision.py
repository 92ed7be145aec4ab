"""Does in float32 the float64 arithmetic whose extra bits a float32 score would lose anyway.

NumPy turns to float64 whenever an int32 meets a float, as in `score - slope * (p - j)`, and float64 is slow on a GPU.
It is kept in whatever reaches a comparison or a rounding, and wherever *wide* values may cancel or overflow: those that
come from a float64 array, a cast to float64, an int64, an array's integers, a position, a large constant or an
exponential.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from fa_numba.tracing.dependence import SHARP, dependence, smooth_nodes
from fa_numba.tracing.graph import FLOAT, FLOAT32, FLOAT64, FLOATS, INT32, INT64, Graph, Node, evaluate
from fa_numba.tracing.terms import Term, graph_of, term_of

_EXPONENTIALS = ("exp", "exp2", "expm1", "power")


class _Facts(NamedTuple):
    """What is known of a node."""

    term: Term
    narrow: Term  # a float64's value in float32, and any other as it is
    inputs: frozenset[str]
    is_wide: bool
    reads_array: bool


def in_precision(graph: Graph, score: str) -> Graph:
    """The graph for scores of a dtype, which becomes the kind FLOAT."""

    def renamed(node: Node, *operands: Term) -> Term:
        node = node._replace(kind=FLOAT) if node.kind == score else node
        if node.op != "convert":
            return term_of(node, *operands)
        (source,) = operands
        if node.kind == FLOAT and source.kind in FLOATS and source.op in ("load", "number"):
            return replace(source, kind=FLOAT)
        return Term("convert", node.kind, operands)

    return graph_of(evaluate(_narrowed(graph) if score == FLOAT32 else graph, renamed, {}))


def _narrowed(graph: Graph) -> Graph:
    smooth = smooth_nodes(graph)
    facts: list[_Facts] = []
    for node, inputs in zip(graph.nodes, dependence(graph), strict=True):
        operands = [facts[n] for n in node.operands]
        term = narrow = term_of(node, *(each.term for each in operands))
        if (node.op, node.kind) == ("convert", FLOAT32) and node in smooth:
            term = narrow = operands[0].narrow.to(FLOAT32)
        elif (node.op, node.kind) == ("convert", FLOAT64):
            narrow = operands[0].term.to(FLOAT32)
        elif node.kind == FLOAT64 and operands and node.op != "load" and _is_stable(node.op, operands):
            narrow = term_of(node._replace(kind=FLOAT32), *(each.narrow for each in operands))
        elif node.kind == FLOAT64:
            narrow = term.to(FLOAT32)
        reads_array = node.op == "load" or any(each.reads_array for each in operands)
        may_be_large = reads_array or len(inputs & {"p", "j"}) == 1
        is_wide = node.kind == FLOAT64 and (_is_wide(term, may_be_large) or any(each.is_wide for each in operands))
        facts.append(_Facts(term, narrow, inputs, is_wide, reads_array))
    return graph_of(facts[n].term for n in graph.outputs)


def _is_wide(term: Term, may_be_large: bool) -> bool:
    """Whether a float64 is wide whatever its operands are. `may_be_large` decides that for one made from an int32."""
    if term.op == "constant":
        return 2**16 < abs(term.value) < math.inf or 0 < abs(term.value) < 2**-64
    if term.op == "convert":
        source = term.operands[0].kind
        return term.detail == "explicit" or source == INT64 or (source == INT32 and may_be_large)
    return term.op in _EXPONENTIALS or (term.op == "load" and bool(term.operands))


def _is_stable(op: str, operands: list[_Facts]) -> bool:
    """Whether rounding an operation's operands to float32 costs little more than rounding its result, or the score."""
    if op in ("select", "minimum", "maximum", "absolute"):
        return True
    if op in (*SHARP, "sin", "cos"):
        return False
    if op in ("add", "subtract"):
        has_score = any("score" in each.inputs and not each.is_wide for each in operands)
        return has_score or (any(each.inputs for each in operands) and not any(each.is_wide for each in operands))
    are_in_range = [not each.is_wide or each.term.op == "convert" for each in operands]
    return any(are_in_range) if op in ("multiply", "divide") else all(are_in_range)
