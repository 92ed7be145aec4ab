"""The half of a `Device` that is the CUDA driver's. An array library adds the other: memory, and the current stream."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from fa_numba.runtime.arguments import DESCRIPTOR_BYTES
from fa_numba.runtime.device import Binary, Card, RefusedBinaryError
from fa_numba.runtime.tensor import TensorMap
from fa_numba.runtime.toolkit import MissingCudaError

_GET_DRIVER = "Install NVIDIA's driver, check that `nvidia-smi` lists a GPU, and check CUDA_VISIBLE_DEVICES."


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver function returned after its status, if any."""
    if result[0]:
        raise RuntimeError(f"the CUDA driver reports {result[0].name}")
    return result[-1]


@cache
def gpu_count() -> int:
    """At least one, or an error that says why not."""
    try:
        checked(cu.cuInit(0))
        return int(checked(cu.cuDeviceGetCount()))
    except RuntimeError as error:
        raise MissingCudaError(f"No NVIDIA GPU is usable: {str(error).rstrip('.')}.", _GET_DRIVER) from error


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    return divmod(checked(cu.cuDriverGetVersion()) // 10, 100)


def card_of(index: int) -> Card:
    gpu_count()  # starts the driver
    handle = checked(cu.cuDeviceGet(index))

    def attribute(name: str) -> int:
        return checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle))

    return Card(
        checked(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(),
        (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )


class DriverDevice:
    """Loads and launches kernels in the primary context of GPU `index`, on the stream that `current_stream` names."""

    def __init__(self, index: int, current_stream: Callable[[], int]):
        self.index, self.card = index, card_of(index)
        self._current_stream = current_stream
        self._context = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(index))))
        self._is_only_gpu = gpu_count() == 1
        self._loaded: dict[Binary, tuple[Any, np.ndarray]] = {}  # the function, and where each parameter starts

    def __repr__(self) -> str:
        return f"GPU {self.index} ({self.card.name})"

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        element, rank, *layout = _encoding_of(tensor_map)
        descriptor = self._call(cu.cuTensorMapEncodeTiled, element, rank, address % 2**64, *layout)
        return ctypes.string_at(descriptor.getPtr(), DESCRIPTOR_BYTES)

    def prepare(self, binary: Binary, blocks: int, parameters: Sequence[bytes]) -> Callable[[], None]:
        if binary not in self._loaded:
            self._loaded[binary] = self._load(binary), np.cumsum([0, *map(len, parameters)], dtype=np.int64)
        function, starts = self._loaded[binary]
        values = array("B", b"".join(parameters))
        pointers = array("q", (starts + values.buffer_info()[0]).tobytes())
        table, threads, shared_bytes = pointers.buffer_info()[0], binary.threads, binary.shared_bytes
        call, stream = self._call, self._current_stream

        def launch(_keep_alive: Any = (values, pointers)) -> None:
            call(cu.cuLaunchKernel, function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream(), table, 0)

        def launch_early(_keep_alive: Any = (values, pointers)) -> None:
            call(cu.cuLaunchKernelEx, _early_start(blocks, threads, shared_bytes, stream()), function, table, 0)

        return launch_early if binary.uses_pdl else launch

    def _load(self, binary: Binary) -> Any:
        with self._made_current(), _allowed_during_capture():
            status, module = cu.cuModuleLoadData(binary.cubin)
            if not status:
                status, function = cu.cuModuleGetFunction(module, binary.name.encode())
            if status:
                raise RefusedBinaryError(f"the driver cannot load {binary.name}: {status.name}. Run `fa-numba doctor`.")
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(function, limit, binary.shared_bytes))
        return function

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the driver in our context. With one GPU that is nearly always current, so we try before we ask."""
        if self._is_only_gpu or int(cu.cuCtxGetCurrent()[1]) == int(self._context):
            result = function(*arguments)
            if not result[0]:
                return result[-1]
        with self._made_current():
            return checked(function(*arguments))

    @contextmanager
    def _made_current(self) -> Iterator[None]:
        previous = checked(cu.cuCtxGetCurrent())
        checked(cu.cuCtxSetCurrent(self._context))
        try:
            yield
        finally:
            if int(previous) or self.index:  # a new thread keeps GPU 0, which is its default in every library
                checked(cu.cuCtxSetCurrent(previous))


@contextmanager
def _allowed_during_capture() -> Iterator[None]:
    """Loading a module allocates, which a graph capture in a strict mode would take for a mistake."""
    mode = checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        checked(cu.cuThreadExchangeStreamCaptureMode(mode))


@lru_cache(1024)
def _early_start(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    """A launch that may overlap the end of the stream's previous kernel. Threads share it, so it never changes."""
    overlap = cu.CUlaunchAttribute()
    overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, cu.CUstream(stream)
    config.attrs, config.numAttrs = [overlap], 1
    return config


@lru_cache(4096)
def _encoding_of(tensor_map: TensorMap) -> tuple[Any, ...]:
    """The arguments of cuTensorMapEncodeTiled but for the address. It lists axes from the innermost."""
    tensor = tensor_map.tensor
    return (
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{tensor.dtype.name.upper()}"),
        tensor.ndim,
        [cu.cuuint64_t(extent) for extent in reversed(tensor.shape)],
        [cu.cuuint64_t(stride) for stride in reversed(tensor.strides[:-1] or (0,))],
        [cu.cuuint32_t(extent) for extent in reversed(tensor_map.box)],
        [cu.cuuint32_t(1)] * tensor.ndim,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # which fills with zeros
    )
