"""Kernel arguments: named tuples, nested at will, that end in the leaves below.

| Leaf | The kernel sees |
|---|---|
| `None` | `None`, so that code behind an `is None` test is never compiled |
| `int`, `float` | int32, float32 |
| a NumPy scalar | that type |
| `Tensor` | a strided array; bfloat16 elements appear as their uint16 bits, and FP8 ones as int8 |
| `TensorMap` | the int32 offset of its descriptor among the kernel's tensor maps |
| `RuntimeScalar` | uint64 |
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from fa_numba.runtime.tensor import RuntimeScalar, Tensor, TensorMap

DESCRIPTOR_BYTES = 128


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple):
        for member in argument:
            yield from leaves(member)
    else:
        yield argument


def as_scalar(leaf: Any) -> np.generic:
    """The NumPy scalar that a kernel sees for a leaf. One that each call binds is zero here."""
    match leaf:
        case np.generic():
            return leaf
        case int():
            return np.int32(leaf)
        case float():
            return np.float32(leaf)
        case TensorMap():
            return np.int32(0)
        case RuntimeScalar():
            return np.uint64(0)
    raise TypeError(f"a kernel cannot take {leaf!r}")


def signature(argument: Any) -> str:
    """An argument's types as text, which is equal for two arguments exactly when one compiled kernel takes both."""
    match argument:
        case None:
            return "None"
        case tuple():
            return f"{type(argument).__name__}({','.join(map(signature, argument))})"
        case Tensor():
            return f"{argument.dtype.name}[{argument.ndim}]"
        case TensorMap():
            return "map"
    return as_scalar(argument).dtype.name
