"""Builds graphs. A term is a node that holds its operands, so that new expressions are written as arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fa_numba.tracing.graph import BOOL, FLOAT, FLOATS, INT32, INT64, Graph, Node, evaluate
from fa_numba.tracing.on_arrays import compute

_COMPARISONS = ("less", "less_equal", "equal")
_COMMUTATIVE = ("add", "multiply", "and", "or", "xor", "equal")


def _operator(op: str, *, swap: bool = False) -> Callable[[Term, Any], Term]:
    return (lambda self, other: primitive(op, other, self)) if swap else lambda self, other: primitive(op, self, other)


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """Its operators are the primitives, and promote nothing. A Python number takes the other operand's kind."""

    op: str
    kind: str
    operands: tuple[Term, ...] = ()
    detail: Any = None

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, equals = _operator("less"), _operator("less_equal"), _operator("equal")
    __gt__, __ge__ = _operator("less", swap=True), _operator("less_equal", swap=True)

    def __neg__(self) -> Term:
        return self * -1

    def __invert__(self) -> Term:
        return self ^ (True if self.kind == BOOL else -1)

    def __abs__(self) -> Term:
        return primitive("absolute", self)

    @property
    def value(self) -> Any:
        """A constant's value, and None for any other term."""
        return Node(self.op, self.kind, (), self.detail).value if self.op == "constant" else None

    def to(self, kind: str) -> Term:
        """The term cast to a kind."""
        if kind == self.kind:
            return self
        if kind == BOOL:
            return ~self.equals(0)
        if (self.op, self.kind, kind) == ("convert", INT64, INT32) and self.operands[0].kind == INT32:
            return self.operands[0]
        if self.op == "constant" and kind in FLOATS and (self.kind != FLOAT or self.value in (0, 1)):
            return constant(compute({}, None, Node(self.op, self.kind, (), self.detail)), kind)
        return _folded(Term("convert", kind, (self,)))


def constant(value: Any, kind: str) -> Term:
    detail = repr(float(value)) if kind in FLOATS else bool(value) if kind == BOOL else int(value)
    return Term("constant", kind, (), detail)


def primitive(op: str, *operands: Any, detail: Any = None) -> Term:
    """An operation whose operands all have one kind."""
    terms = _alike(operands)
    if op in _COMMUTATIVE and terms[0].op == "constant":
        terms = terms[::-1]
    return _folded(Term(op, BOOL if op in _COMPARISONS else terms[0].kind, terms, detail))


def minimum(first: Any, second: Any) -> Term:
    return primitive("minimum", first, second)


def maximum(first: Any, second: Any) -> Term:
    return primitive("maximum", first, second)


def select(condition: Term, chosen: Any, otherwise: Any) -> Term:
    chosen, otherwise = _alike((chosen, otherwise))
    return _folded(Term("select", chosen.kind, (condition, chosen, otherwise)))


def term_of(node: Node | Term, *operands: Term) -> Term:
    """A node's operation on new operands. With this, `evaluate` turns a graph back into terms."""
    return _folded(Term(node.op, node.kind, operands, node.detail))


def terms_of(graph: Graph) -> list[Term]:
    """A term for each of the graph's nodes."""
    return evaluate(replace(graph, outputs=tuple(range(len(graph.nodes)))), term_of, {})


def graph_of(outputs: Iterable[Term]) -> Graph:
    """Flattens terms, in the order of their first use. Equal subexpressions become one node."""
    outputs = list(outputs)
    nodes: dict[Node, int] = {}
    positions: dict[Term, int] = {}
    pending = outputs[::-1]  # not recursion, since a user's loop may unroll to any depth
    while pending:
        if missing := [operand for operand in pending[-1].operands if operand not in positions]:
            pending += missing[::-1]
            continue
        term = pending.pop()
        node = Node(term.op, term.kind, tuple(positions[operand] for operand in term.operands), term.detail)
        positions[term] = nodes.setdefault(node, len(nodes))
    return Graph(tuple(nodes), tuple(positions[term] for term in outputs))


def _alike(operands: tuple[Any, ...]) -> tuple[Term, ...]:
    kind = next(operand.kind for operand in operands if isinstance(operand, Term))
    return tuple(operand if isinstance(operand, Term) else constant(operand, kind) for operand in operands)


def _folded(term: Term) -> Term:
    """Works out what is already known. Float arithmetic is left, since its precision depends on the call."""
    if not term.operands or term.op == "load":
        return term
    first, last = term.operands[0], term.operands[-1]
    if all(each.op == "constant" and each.kind not in FLOATS for each in term.operands) and term.kind not in FLOATS:
        values = (np.asarray(operand.value, operand.kind) for operand in term.operands)
        return constant(compute({}, None, Node(term.op, term.kind), *values), term.kind)
    match term.op, last.value:
        case "select", _ if first.op == "constant" or term.operands[1] is last:
            return term.operands[1] if first.value else last
        case ("multiply" | "divide" | "floor_divide", 1) | ("and", True):
            return first
        case "add" | "subtract" | "or" | "xor" | "shift_left" | "shift_right", 0 if term.kind not in FLOATS:
            return first
        case ("and", 0) | ("or", True):
            return last
    return term
