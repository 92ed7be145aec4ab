"""An expression graph: a flat list of primitive operations, each on the results of earlier ones.

| Primitive | Meaning |
|---|---|
| `input` | The value named `detail`: "score", "b", "h", "p" or "j" |
| `constant` | `node.value` |
| `number` | The number named `detail` in `mod_args` |
| `extent` | The length of an array's axis, which is at least 1. `detail` is (name, axis) |
| `load` | An element of the array named `detail`. The operands are int32 indices, all in range |
| `convert` | A cast, never to bool. To an integer, floats truncate and saturate, and NaN gives 0 |
| `select` | The second operand where the first holds, and else the third |
| `less`, `less_equal`, `equal` | Comparisons of numbers. They fail on NaN |
| `add`, `subtract`, `multiply`, `absolute` | Integers wrap |
| `minimum`, `maximum` | NaN wins. A float's `detail` is for `derivatives`, and an index's for `overruns` |
| `and`, `or`, `xor` | On booleans or integers |
| `floor_divide`, `remainder` | On integers, floored. Dividing by zero gives 0 |
| `shift_left`, `shift_right` | By fewer bits than the kind has. The sign is kept |
| `divide`, `power`, `fmod`, `floor`, `rint`, `sqrt`, `exp`, `exp2`, `expm1` | On floats, as in C |
| `log`, `log2`, `log1p`, `tanh`, `sin`, `cos`, `erf` | Likewise |
| `round_to` | The nearest number of the 16-bit dtype `detail`, still as a float32 |

Operands have one kind, apart from a `select`'s condition.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

# The kinds of value. A finished graph has FLOAT for the scores' dtype: float32, or float64 in a float64 call.
BOOL, INT32, INT64 = "bool", "int32", "int64"
FLOATS = FLOAT, FLOAT32, FLOAT64 = "float", "float32", "float64"
FUNCTIONS = ("sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sin", "cos", "erf")  # of one float
BITS = {INT32: 32, INT64: 64}


class Node(NamedTuple):
    op: str
    kind: str
    operands: tuple[int, ...] = ()  # positions in the graph
    detail: Any = None

    @property
    def value(self) -> Any:
        """A constant's value. Floats are held as text, in which NaN equals itself and -0.0 differs from 0.0."""
        return float(self.detail) if self.kind in FLOATS else self.detail


@dataclass(frozen=True, repr=False)
class Graph:
    """No node occurs twice and none is unused, so functions that compute the same thing alike have equal graphs."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @cached_property
    def text(self) -> str:
        """The same in every process. `from_text` reads it back."""
        return json.dumps([self.nodes, self.outputs], separators=(",", ":"))

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        """The names of the `mod_args` that it reads."""
        used = (node for node in self.nodes if node.op in ("number", "load", "extent"))
        return tuple(dict.fromkeys(node.detail[0] if node.op == "extent" else node.detail for node in used))

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Graph({self.text})"


@lru_cache(maxsize=1024)
def from_text(text: str) -> Graph:
    """The graph whose `text` this is."""
    rows, outputs = json.loads(text)
    nodes = (Node(op, kind, (*args,), (*detail,) if op == "extent" else detail) for op, kind, args, detail in rows)
    return Graph(tuple(nodes), tuple(outputs))


def evaluate(graph: Graph, compute: Callable[..., Any], inputs: Mapping[str, Any]) -> list[Any]:
    """The graph's outputs. `compute(node, *operands)` gives the value of each node that is not in `inputs`."""
    values: list[Any] = []
    for node in graph.nodes:
        is_given = node.op == "input" and node.detail in inputs
        values.append(inputs[node.detail] if is_given else compute(node, *(values[n] for n in node.operands)))
    return [values[n] for n in graph.outputs]
