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
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fa_numba.runtime.device import Device
from fa_numba.runtime.tensor import RuntimeScalar, Tensor, TensorMap

DESCRIPTOR_BYTES = 128
_REMEMBERED_DESCRIPTORS = 64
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
        case RuntimeScalar():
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


class Packer:
    """Lays out one launch's parameters once, so that each call fills in only what it binds."""

    def __init__(self, arguments: tuple[Any, ...], names: Sequence[str], device: Device):
        self._constants: list[bytes] = []
        self._holes: list[tuple[int, int, int]] = []  # the parameter, the bound value that fills it, and an offset
        self._maps: list[tuple[Callable[[int], bytes], int, int]] = []  # an encoder, a bound address, and an offset
        for leaf in leaves(arguments):
            match leaf:
                case None:
                    self._constants.append(_word(0))
                case Tensor():  # Numba's array: two unused pointers, size, item size, address, shape, strides
                    self._constants += map(_word, (0, 0, leaf.size, leaf.dtype.itemsize))
                    self._leave_hole(names.index(leaf.buffer), leaf.offset)
                    self._constants += map(_signed_word, leaf.shape + leaf.strides)
                case TensorMap():
                    self._constants.append(np.int32(DESCRIPTOR_BYTES * len(self._maps)).tobytes())
                    encode = lru_cache(_REMEMBERED_DESCRIPTORS)(partial(device.encode, leaf))
                    self._maps.append((encode, names.index(leaf.tensor.buffer), leaf.tensor.offset))
                case RuntimeScalar():
                    self._leave_hole(names.index(leaf.name), 0)
                case _:
                    self._constants.append(as_scalar(leaf).tobytes())

    def __call__(self, values: Sequence[int]) -> list[bytes]:
        """One entry for each parameter of the PTX entry. `values` are in the order of `names`."""
        packed = self._constants.copy()
        for parameter, index, offset in self._holes:
            packed[parameter] = _word(values[index] + offset)
        if self._maps:
            packed.append(b"".join([encode(values[index] + offset) for encode, index, offset in self._maps]))
        return packed

    def _leave_hole(self, index: int, offset: int) -> None:
        self._holes.append((len(self._constants), index, offset))
        self._constants.append(b"")


def parameters(arguments: tuple[Any, ...], bound: Mapping[str, int], device: Device) -> list[bytes]:
    """For a launch that happens once. `bound` gives each buffer's address and each late value."""
    return Packer(arguments, list(bound), device)(list(bound.values()))
