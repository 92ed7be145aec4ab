"""The calls to the CUDA driver that make one launch: one for each TMA descriptor, and one for the kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fa_numba.runtime.arguments import DESCRIPTOR_BYTES, leaves
from fa_numba.runtime.native import Buffer, Call, Word
from fa_numba.runtime.program import Launch
from fa_numba.runtime.symbolic import cast, example_of
from fa_numba.runtime.tensor import NULL, RuntimeScalar, Tensor, TensorMap

# The values of the driver's enumerations, whose Python bindings a machine with no GPU need not load.
TENSOR_MAP_DTYPES = {"uint8": 0, "uint16": 1, "int32": 3, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 0, 3, 2, 0
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_ZERO = np.int64(0)


class Loaded(NamedTuple):
    """Where the native function finds what is known only once a kernel is loaded."""

    launch_kernel: Word  # the address of cuLaunchKernelEx
    encode_tensor_map: Word  # that of cuTensorMapEncodeTiled
    handle: Word
    threads: Word
    shared_bytes: Word
    uses_pdl: Word


def calls_of(launch: Launch, values: Mapping[str, int], loaded: Loaded, stream: Word) -> tuple[list[Call], list[int]]:
    """The calls, and the bytes of each parameter of the kernel. `values` gives each name's place in the first table."""
    descriptors = Buffer(DESCRIPTOR_BYTES * sum(isinstance(leaf, TensorMap) for leaf in leaves(launch.arguments)))
    calls: list[Call] = []
    parameters: list[Any] = []
    for leaf in leaves(launch.arguments):
        match leaf:
            case None:
                parameters.append(_ZERO)
            case Tensor():  # Numba's array: two unused pointers, size, item size, address, shape, strides
                parameters += _ZERO, _ZERO, *_wide(leaf.size, leaf.dtype.itemsize)
                parameters.append(_ZERO if leaf.buffer == NULL else Word(0, values[leaf.buffer], leaf.offset))
                parameters += _wide(*leaf.shape, *leaf.strides)
            case TensorMap(tensor):
                parameters.append(offset := DESCRIPTOR_BYTES * len(calls))
                address = Word(0, values[tensor.buffer], tensor.offset)
                calls.append(
                    Call(loaded.encode_tensor_map, (Buffer(0, descriptors, offset), *_layout_of(leaf, address)))
                )
            case RuntimeScalar(name):
                parameters.append(Word(0, values[name]))
            case _:
                parameters.append(_narrow(leaf))
    pointers: tuple[Any, ...] = (*((parameter,) for parameter in parameters), *[descriptors] * bool(calls))
    widths = [*map(_width, parameters), *[descriptors.nbytes] * bool(calls)]
    overlap = _PROGRAMMATIC_STREAM_SERIALIZATION, np.int64(1), *[_ZERO] * 7  # a CUlaunchAttribute
    config = _narrow(launch.blocks), 1, 1, loaded.threads, 1, 1, loaded.shared_bytes, stream, overlap, loaded.uses_pdl
    return [*calls, Call(loaded.launch_kernel, (config, loaded.handle, pointers, None))], widths


def _layout_of(tensor_map: TensorMap, address: Word) -> tuple[Any, ...]:
    """The arguments of cuTensorMapEncodeTiled after the first. It lists axes from the innermost, without its stride."""
    tensor, modes = tensor_map.tensor, (_NO_INTERLEAVE, _SWIZZLE_128B, _L2_PROMOTION_128B, _FILL_WITH_ZEROS)
    axes = _wide(*tensor.shape[::-1]), _wide(*tensor.strides[-2::-1], 0), tensor_map.box[::-1], (1,) * tensor.ndim
    return TENSOR_MAP_DTYPES[tensor.dtype.name], tensor.ndim, address, *axes, *modes


def _wide(*numbers: Any) -> tuple[Any, ...]:
    return tuple(cast(np.int64, number) for number in numbers)


def _narrow(number: Any) -> Any:
    """A number as a kernel takes it. An integer must fit 32 bits."""
    if not isinstance(example_of(number), int):
        return number
    if not -(2**31) <= number < 2**31:
        raise ValueError(f"this call is too large: {number} tiles or sequences do not fit 32 bits; split its batch")
    return int(number) if isinstance(number, bool) else number


def _width(parameter: Any) -> int:
    return 8 if isinstance(parameter, Word) else getattr(example_of(parameter), "itemsize", 4)
