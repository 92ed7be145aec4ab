"""A user's `score_mod` and `mask_mod`, and the first one's slope. Each operand is a number or a register tile."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from functools import partial
from typing import Any

from fa_numba.algorithm.params import Traced
from fa_numba.dsl.gpu_expressions import NodeEmitter
from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import i32, select
from fa_numba.hardware.tiles import Tile, broadcast
from fa_numba.tracing.derivatives import score_slope
from fa_numba.tracing.graph import Graph, evaluate


def traced_of(function: Any) -> Traced:
    """What is known of a `UserFunction` while the kernel compiles."""
    return function.traced.type.instance_class.value


def evaluated(function: Any, graph: Graph, inputs: Mapping[str, Any]) -> list[Any]:
    """The outputs of a function's graph, or of one derived from it. A node is a tile only along the axes it needs."""
    traced = traced_of(function)
    arguments = dict(zip(traced.graph.arguments, function.arguments, strict=True))
    emitter = NodeEmitter(graph, arguments, traced.precision, traced.approximate)
    return evaluate(graph, lambda node, *operands: each(partial(emitter, node), *operands), inputs)


def each(function: Any, *operands: Any) -> Any:
    """Applies a function of numbers to operands of which any may be tiles."""
    return broadcast(function, *operands) if any(isinstance(one, Tile) for one in operands) else function(*operands)


@intrinsic
def inputs_at(head: Any, number: Any, i: Any, j: Any) -> tuple[Any, ...]:
    """b, h, p and j, for query `i` and key `j` of the head with this `number`."""
    return head.sequence, number, each(operator.add, each(i32, i), head.shift), each(i32, j)


def named(inputs: Any, score: Any = None) -> dict[str, Any]:
    """The result of `inputs_at` and the score, as a graph names them."""
    return dict(zip("bhpj", inputs, strict=True), score=score)


@intrinsic
def user_modified(mods: Any, score: Any, inputs: Any) -> Any:
    """The score after `score_mod`. One that the bias or the mask has hidden stays hidden."""
    if (function := mods.score_mod) is None:
        return score
    (new,) = evaluated(function, traced_of(function).graph, named(inputs, score))
    if mods.bias is None and mods.mask is None:
        return each(lambda _, new: new, score, new)  # with the score's shape, even if it ignores the score
    return each(lambda old, new: select(old.equals(-math.inf), old, new), score, new)


@intrinsic
def user_masked(mods: Any, score: Any, inputs: Any) -> Any:
    """-inf where `mask_mod` is false."""
    if (function := mods.mask_mod) is None:
        return score
    (is_live,) = evaluated(function, traced_of(function).graph, named(inputs))
    return each(lambda is_live, score: select(is_live, score, -math.inf), is_live, score)


@intrinsic
def through_score_mod(mods: Any, gradient: Any, score: Any, inputs: Any) -> Any:
    """Carries a gradient from after `score_mod` to before it. `score` is what the function was given."""
    if (function := mods.score_mod) is None or (graph := score_slope(traced_of(function).graph)) is None:
        return gradient
    return times_slope(gradient, *evaluated(function, graph, named(inputs, score)))


def times_slope(gradient: Any, slope: Any) -> Any:
    """A hidden score's gradient is zero, and stays zero even where the slope is infinite or NaN."""
    return each(lambda gradient, slope: select(gradient.equals(0), gradient, gradient * slope), gradient, slope)
