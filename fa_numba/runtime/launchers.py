"""The two driver functions that calls repeat, through ctypes, with their arguments laid out beforehand.

That takes under half the time of the driver's Python bindings. The classes here are `threading.local`, so each thread
writes into memory of its own.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from fa_numba.runtime.arguments import DESCRIPTOR_BYTES
from fa_numba.runtime.device import Binary

Caller = Callable[[Callable[..., int], tuple[Any, ...]], None]  # calls the driver in the right context, or raises
_DESCRIPTOR_ALIGNMENT = 64


@cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class KernelLauncher(threading.local):
    """Launches one loaded kernel. `widths` are the bytes of each of its parameters."""

    def __init__(self, call: Caller, function: int, binary: Binary, widths: Sequence[int]):
        config = cu.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = binary.threads, binary.shared_bytes
        if binary.uses_pdl:
            overlap = cu.CUlaunchAttribute()
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        memory = ctypes.create_string_buffer(sum(widths))
        table = (ctypes.c_void_p * (len(widths) + 1))(*itertools.accumulate(widths, initial=ctypes.addressof(memory)))
        arguments = ctypes.c_void_p(config.getPtr()), ctypes.c_void_p(function), ctypes.byref(table), None
        own_stream = ctypes.c_void_p.from_address(config.hStream.getPtr())
        self._state = call, library().cuLaunchKernelEx, arguments, config, own_stream, memory

    def launch(self, blocks: int, parameters: bytes, stream: int) -> None:
        call, function, arguments, config, own_stream, memory = self._state
        config.gridDimX, own_stream.value, memory.raw = blocks, stream, parameters
        call(function, arguments)


class TensorMapEncoder(threading.local):
    """Makes TMA descriptors for one dtype and box. The driver lists axes from the innermost."""

    def __init__(self, call: Caller, dtype: np.dtype, box: tuple[int, ...]):
        rank = len(box)
        layout = struct.Struct(f"<{1 + 2 * rank}Q")  # the address, the extents and the strides
        memory = ctypes.create_string_buffer(layout.size + _DESCRIPTOR_ALIGNMENT + DESCRIPTOR_BYTES)
        start = layout.size + -(ctypes.addressof(memory) + layout.size) % _DESCRIPTOR_ALIGNMENT
        descriptor = (ctypes.c_char * DESCRIPTOR_BYTES).from_buffer(memory, start)
        arguments = (
            ctypes.byref(descriptor),
            int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype.name.upper()}")),
            rank,
            ctypes.c_void_p.from_buffer(memory),
            ctypes.byref(memory, 8),
            ctypes.byref(memory, 8 * (rank + 2)),  # the innermost stride is left out
            ctypes.byref((ctypes.c_uint32 * rank)(*reversed(box))),
            ctypes.byref((ctypes.c_uint32 * rank)(*[1] * rank)),
            int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
            int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  # which fills with zeros
        )
        self._state = call, library().cuTensorMapEncodeTiled, arguments, layout.pack_into, memory, descriptor

    def encode(self, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
        call, function, arguments, pack_into, memory, descriptor = self._state
        pack_into(memory, 0, address % 2**64, *shape[::-1], *strides[::-1])
        call(function, arguments)
        return descriptor.raw
