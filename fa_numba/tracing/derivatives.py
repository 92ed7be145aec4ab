"""Differentiates a `score_mod` symbolically.

Slopes are carried forwards, so `where` selects between them: the slope of a branch that is not taken may be infinite or
NaN and do no harm. At a tie, `minimum` and `maximum` follow their first operand, or the one that is not a constant.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import islice
from typing import Any, NamedTuple

from fa_numba.tracing.graph import FLOAT, Graph
from fa_numba.tracing.terms import Term, constant, graph_of, primitive, select, terms_of

_ZERO, _ONE = constant(0, FLOAT), constant(1, FLOAT)


class LoadSlopes(NamedTuple):
    """The places where a function reads arrays. At each, `gradient[indices] += slope * the new score's gradient`."""

    names: tuple[str, ...]  # of the array, for each read
    ranks: tuple[int, ...]  # its number of indices
    graph: Graph  # for each read in turn, its outputs are the slope and then the indices

    def by_read(self, outputs: Sequence[Any]) -> list[list[Any]]:
        remaining = iter(outputs)
        return [[*islice(remaining, 1 + rank)] for rank in self.ranks]


def score_slope(score_mod: Graph) -> Graph | None:
    """The derivative of the new score by the old one. None stands for 1, which needs no work."""
    terms = terms_of(score_mod)
    score = next((term for term in terms if (term.op, term.detail) == ("input", "score")), None)
    slope = _slope(terms, score_mod.outputs[0], score)
    return None if slope.value == 1 else graph_of([slope])


@lru_cache(maxsize=256)
def load_slopes(score_mod: Graph, names: tuple[str, ...]) -> LoadSlopes:
    """The derivatives of the new score by each element that it reads from the named arrays, unless they are zero."""
    terms = terms_of(score_mod)
    loads = (term for term in terms if term.op == "load" and term.detail in names)
    slopes = {load: slope for load in loads if (slope := _slope(terms, score_mod.outputs[0], load)) is not _ZERO}
    graph = graph_of(output for load, slope in slopes.items() for output in (slope, *load.operands))
    return LoadSlopes(tuple(load.detail for load in slopes), tuple(len(load.operands) for load in slopes), graph)


def _slope(terms: list[Term], output: int, source: Term | None) -> Term:
    slopes: dict[Term, Term] = {}
    for term in terms:
        operands = [slopes.get(operand, _ZERO) for operand in term.operands]
        if term is source:
            slopes[term] = _ONE
        elif term.kind == FLOAT and any(slope is not _ZERO for slope in operands):
            slopes[term] = _chain_rule(term, operands)
    return slopes.get(terms[output], _ZERO)


def _chain_rule(y: Term, slopes: list[Term]) -> Term:
    a, b = y.operands[0], y.operands[-1]
    match y.op:
        case "select":
            return select(a, *slopes[1:])
        case "minimum":
            return select(b < a, slopes[1], slopes[0])
        case "maximum":
            return select(b > a, slopes[1], slopes[0])
        case "floor":
            return _ZERO
    pairs = zip(slopes, _partial_derivatives(y, a, b), strict=True)
    return reduce(operator.add, [slope * partial for slope, partial in pairs if slope is not _ZERO])


def _partial_derivatives(y: Term, a: Term, b: Term) -> list[Term]:
    return {
        "add": lambda: [_ONE, _ONE],
        "subtract": lambda: [_ONE, constant(-1, FLOAT)],
        "multiply": lambda: [b, a],
        "divide": lambda: [1 / b, -y / b],
        "absolute": lambda: [(a > 0).to(FLOAT) - (a < 0).to(FLOAT)],
        "sqrt": lambda: [0.5 / y],
        "exp2": lambda: [y * math.log(2)],
        "log2": lambda: [math.log2(math.e) / a],
        "tanh": lambda: [1 - y * y],
        "sin": lambda: [primitive("cos", a)],
        "cos": lambda: [-primitive("sin", a)],
    }[y.op]()
