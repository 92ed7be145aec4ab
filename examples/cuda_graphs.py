"""Captures a CuPy function in a CUDA graph, and gives it a matmul that can be captured."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

# From cublas_api.h and library_types.h.
_AS_IS, _TRANSPOSED, _FLOAT32, _FLOAT16, _SUM_IN_FLOAT32, _ANY_ALGORITHM = 0, 1, 0, 2, 68, -1
_WORKSPACE_BYTES = 32 << 20


class Graph:
    """Replays `function` on NumPy arrays of the examples' shapes. Each call overwrites the last one's result."""

    def __init__(self, function: Callable[..., Any], *examples: np.ndarray) -> None:
        import cupy

        self.inputs = [cupy.asarray(example) for example in examples]
        self.pool = cupy.cuda.MemoryPool()  # no one else may be given the addresses that the graph uses
        with cupy.cuda.Stream() as stream, cupy.cuda.using_allocator(self.pool.malloc):
            function(*self.inputs)  # compiles the kernels
            stream.synchronize()
            stream.begin_capture()
            self.result = function(*self.inputs)
            self.graph = stream.end_capture()

    def __call__(self, *arrays: np.ndarray) -> Any:
        for buffer, array in zip(self.inputs, arrays, strict=True):
            buffer.set(array)
        self.graph.launch()
        return self.result


def linear(x: Any, weight: Any) -> Any:
    """Returns `x @ weight.T` in float32, for a contiguous float16 weight.

    CuPy refuses its own `@` while a stream is being captured, so this calls cuBLAS directly.
    """
    import cupy

    x, out = cupy.ascontiguousarray(x, np.float16), cupy.empty((len(x), len(weight)), np.float32)
    (m, k), n, (handle, workspace) = weight.shape, len(x), _handle()
    a, b, c, scratch = (ctypes.c_void_p(array.data.ptr) for array in (weight, x, out, workspace))
    one, zero = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))
    _cublas("SetStream_v2", handle, ctypes.c_void_p(cupy.cuda.get_current_stream().ptr))
    _cublas("SetWorkspace_v2", handle, scratch, ctypes.c_size_t(_WORKSPACE_BYTES))  # setting the stream resets it
    operands = (one, a, _FLOAT16, k, b, _FLOAT16, k, zero, c, _FLOAT32, m)  # column-major, so out.T = weight @ x.T
    _cublas("GemmEx", handle, _TRANSPOSED, _AS_IS, m, n, k, *operands, _SUM_IN_FLOAT32, _ANY_ALGORITHM)
    return out


@functools.cache
def _handle() -> tuple[ctypes.c_void_p, Any]:
    import cupy

    handle, workspace = ctypes.c_void_p(), cupy.empty(_WORKSPACE_BYTES, np.uint8)
    _cublas("Create_v2", ctypes.byref(handle))
    return handle, workspace


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


def _cublas(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublas{name}")(*arguments):
        raise RuntimeError(f"cublas{name} failed with status {status}")
