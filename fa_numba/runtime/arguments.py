"""Kernel arguments: named tuples, nested at will, that end in the leaves below.

| Leaf | The kernel sees |
|---|---|
| `None` | `None`, so that code behind an `is None` test is never compiled |
| `int`, `float` | int32, float32 |
| a NumPy scalar | that type |
| `Tensor` | a strided array; bfloat16 elements appear as their uint16 bits |
| `TensorMap` | the int32 offset of its descriptor among the kernel's tensor maps |
| `Late` | uint64 |
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fa_numba.runtime.device import Device
from fa_numba.runtime.tensor import Late, Tensor, TensorMap

DESCRIPTOR_BYTES = 128
_word = struct.Struct("<Q").pack
_signed_word = struct.Struct("<q").pack


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple):
        for member in argument:
            yield from leaves(member)
    else:
        yield argument


def as_scalar(leaf: Any) -> np.generic:
    """A leaf that the kernel sees as a number, as a NumPy scalar of that type. Stand-ins have the value zero."""
    match leaf:
        case np.generic():
            return leaf
        case int():
            return np.int32(leaf)
        case float():
            return np.float32(leaf)
        case TensorMap():
            return np.int32(0)
        case Late():
            return np.uint64(0)
    raise TypeError(f"a kernel cannot take {leaf!r}")


def signature(argument: Any) -> str:
    """Equal for two arguments exactly when one compiled kernel takes both."""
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


def parameters(arguments: tuple[Any, ...], bound: Mapping[str, int], device: Device) -> list[bytes]:
    """One value for each parameter of the PTX entry. `bound` gives each buffer's address and each late value."""
    values: list[bytes] = []
    descriptors = b""
    for leaf in leaves(arguments):
        match leaf:
            case None:
                values.append(_word(0))
            case Tensor():  # Numba's array: two unused pointers, size, item size, address, shape, strides
                values += [_word(0), _word(0), _word(leaf.size), _word(leaf.dtype.itemsize)]
                values += [_word(bound[leaf.buffer] + leaf.offset), *map(_signed_word, leaf.shape + leaf.strides)]
            case TensorMap():
                values.append(np.int32(len(descriptors)).tobytes())
                descriptors += device.encode(leaf, bound[leaf.tensor.buffer] + leaf.tensor.offset)
            case Late():
                values.append(_word(bound[leaf.name]))
            case _:
                values.append(as_scalar(leaf).tobytes())
    return [*values, descriptors] if descriptors else values
