"""A base for devices that imitate a GPU. It stands in for the two functions of the driver that a launch calls."""

from __future__ import annotations

import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from fa_numba.runtime.arguments import DESCRIPTOR_BYTES
from fa_numba.runtime.device import Binary
from fa_numba.runtime.driver_calls import TENSOR_MAP_DTYPES
from fa_numba.runtime.mistakes import UNREPORTED
from fa_numba.runtime.tensor import Tensor, TensorMap

LAUNCH_KERNEL = ctypes.CFUNCTYPE(c_int, POINTER(c_uint32), c_uint64, POINTER(c_void_p), c_void_p)
ENCODE_TENSOR_MAP = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_int, c_int, c_uint64, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2, *[c_int] * 4
)
_DTYPE_NAMES = {number: name for name, number in TENSOR_MAP_DTYPES.items()}


class SimpleDevice(ABC):
    """Makes a `Device` of two plain methods. It has one stream."""

    strides_in_bytes = True
    mistakes = UNREPORTED

    def __init__(self) -> None:
        self._kernels: list[tuple[Binary, Sequence[int]]] = []
        self._errors: list[BaseException] = []
        self._callbacks = LAUNCH_KERNEL(self._caught(self._launch)), ENCODE_TENSOR_MAP(self._caught(self._encode))
        self.driver_functions = tuple(ctypes.cast(callback, c_void_p).value or 0 for callback in self._callbacks)

    @abstractmethod
    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        """The 128-byte TMA descriptor of a tensor whose first element is at `address`."""

    @abstractmethod
    def prepare(self, binary: Binary, blocks: int, parameters: Sequence[bytes]) -> Callable[[], None]:
        """A function that launches the kernel."""

    def current_stream(self) -> int:
        return 0

    def load(self, binary: Binary, widths: Sequence[int]) -> int:
        self._kernels.append((binary, widths))
        return len(self._kernels) - 1

    def call(self, function: Callable[..., int], arguments: tuple[Any, ...]) -> None:
        if function(*arguments):
            raise self._errors.pop()

    def _launch(self, config: Any, handle: int, pointers: Any, extra: None) -> None:
        binary, widths = self._kernels[handle]
        self.prepare(binary, config[0], [*map(ctypes.string_at, pointers[: len(widths)], widths)])()

    def _encode(
        self, target: int, element: int, rank: int, address: int, shape: Any, strides: Any, box: Any, *_: Any
    ) -> None:
        dtype = np.dtype(_DTYPE_NAMES[element])
        tensor = Tensor("", dtype, (*shape[:rank][::-1],), (*strides[: rank - 1][::-1], dtype.itemsize))
        ctypes.memmove(target, self.encode(TensorMap(tensor, (*box[:rank][::-1],)), address), DESCRIPTOR_BYTES)

    def _caught(self, method: Callable[..., None]) -> Callable[..., int]:
        """An exception cannot pass through native code, so `call` raises it afterwards."""

        @functools.wraps(method)
        def callback(*arguments: Any) -> int:
            try:
                method(*arguments)
            except BaseException as error:
                self._errors.append(error)
                return 1
            return 0

        return callback
