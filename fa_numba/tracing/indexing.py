"""Reads of the arrays in `mod_args`."""

from __future__ import annotations

from typing import Any, NamedTuple

from fa_numba.tracing.graph import INT32
from fa_numba.tracing.terms import Term, primitive, select
from fa_numba.tracing.values import KIND_OF, Row, Rules, Untraceable, Value, as_value, rank

LONGEST_ROW = 64  # each element of a row has code of its own


class Array(NamedTuple):
    """An array of `mod_args`, with the indices that have been applied to it so far."""

    name: str
    dtype: str
    ndim: int
    rules: Rules
    indices: tuple[Value, ...] = ()

    def extent(self, axis: int) -> Value:
        return Value(Term("extent", INT32, (), (self.name, len(self.indices) + axis)), INT32, self.rules, is_weak=True)


def indexed(array: Any, *indices: Any) -> Value | Array:
    """A negative index wraps once. One that is still out of range is clamped, by nodes that name the array."""
    if isinstance(array, list) and len(indices) == 1 and indices[0] in range(-len(array), len(array)):
        return array[indices[0]]
    if not isinstance(array, Array) or len(array.indices) + len(indices) > array.ndim:
        raise Untraceable("there are more indices than axes; only the arrays in mod_args have axes")
    for index in (as_value(each, array.rules) for each in indices):
        if rank(index.dtype) != 1 or (index.dtype == "uint8" and array.rules.torch_default):  # which would be a mask
            raise Untraceable(f"an index into {array.name} is a {index.dtype}; cast it with .astype(np.int32)")
        extent = array.extent(0).term.to(index.term.kind)
        term = primitive("maximum", select(index.term < 0, index.term + extent, index.term), 0, detail=array.name)
        term = primitive("minimum", term, extent - 1, detail=array.name).to(INT32)
        array = array._replace(indices=(*array.indices, Value(term, INT32, array.rules, varies=index.varies)))
    if len(array.indices) < array.ndim:
        return array
    load = Term("load", KIND_OF[array.dtype], tuple(index.term for index in array.indices), array.name)
    varies = any(index.varies for index in array.indices)
    is_view = not varies and bool(array.rules.torch_default or not array.ndim)
    return Value(load, array.dtype, array.rules, is_stored=is_view, varies=varies)


def row_of(array: Array, length: int) -> Row:
    """The elements along an array's last axis, which has this length."""
    if len(array.indices) + 1 < array.ndim or not 0 < length <= LONGEST_ROW:
        raise Untraceable(
            f"{array.name} has {array.ndim} axes and {len(array.indices)} indices here; "
            f"index it to one element, or to a last axis of 1 to {LONGEST_ROW}"
        )
    row: Any = [indexed(array, n) for n in range(length)]
    for element in row:
        element.is_stored = True
    return row
