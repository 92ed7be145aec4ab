"""The primitives on NumPy arrays. This defines them: every other back end must agree with it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from fa_numba.tracing.graph import BITS, FLOAT, Graph, Node, evaluate

_RENAMED: dict[str, Callable[..., Any]] = {
    "select": np.where,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "erf": np.vectorize(math.erf, otypes=[float]),
}


def evaluate_on_arrays(
    graph: Graph, inputs: Mapping[str, Any], mod_args: Mapping[str, Any], real: Any = np.float32
) -> list[np.ndarray]:
    """The graph's outputs. The inputs have their kinds' dtypes, and broadcast against each other."""
    return evaluate(graph, partial(compute, mod_args, real), inputs)


def compute(mod_args: Mapping[str, Any], real: Any, node: Node, *operands: Any) -> np.ndarray:
    """One node's value, with the dtype `real` for the kind FLOAT."""
    dtype = real if node.kind == FLOAT else node.kind
    with np.errstate(all="ignore"):
        match node.op:
            case "constant":
                result = node.value
            case "number":
                result = mod_args[node.detail]
            case "extent":
                result = mod_args[node.detail[0]].shape[node.detail[1]]
            case "load":
                result = mod_args[node.detail][operands]
            case "convert" if node.kind in BITS and operands[0].dtype.kind == "f":
                result = _saturated(operands[0], node.kind)
            case "convert":
                (result,) = operands
            case "round_to":
                import ml_dtypes  # which can take a second

                result = operands[0].astype(getattr(ml_dtypes, node.detail, node.detail))
            case op:
                result = (_RENAMED.get(op) or getattr(np, op))(*operands)
        return np.asarray(result).astype(dtype, copy=False)


def _saturated(floats: np.ndarray, kind: str) -> np.ndarray:
    limits = np.iinfo(kind)
    inside = np.where(abs(floats) < -float(limits.min), floats, 0).astype(kind)
    return np.select([floats >= -float(limits.min), floats <= limits.min], [limits.max, limits.min], inside)
