"""Tensors as the core takes them, without a copy: on a GPU through a `Device` of PyTorch's, and otherwise as NumPy."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np
import torch

from fa_numba.runtime.device import DEVICE_OF, Description
from fa_numba.runtime.driver import DriverDevice
from fa_numba.runtime.tensor import ALIGNMENT

_BFLOAT16, _BYTE = np.dtype(ml_dtypes.bfloat16), np.dtype(np.uint8)
_SHARED_NAMES = ("bool", "float16", "float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))
_NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _SHARED_NAMES} | {torch.bfloat16: _BFLOAT16}
_TORCH_DTYPES = {ours: theirs for theirs, ours in _NUMPY_DTYPES.items()}

# The public way builds a Stream object for every launch, which takes about as long as the launch.
_current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


class Lent:
    """A CUDA tensor on its way into the core.

    Were `torch.Tensor` itself registered, importing this module would change what `fa_numba.attention` returns.
    """

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor):
        self.tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)


class TorchDevice(DriverDevice):
    """A GPU with PyTorch's allocator and PyTorch's current stream. It takes `Lent` tensors, and makes plain ones."""

    def __init__(self, index: int):
        super().__init__(index, functools.partial(_current_stream, index))
        self._place = torch.device("cuda", index)

    def describe(self, array: Lent) -> tuple[int, Description]:
        tensor = array.tensor
        address = tensor.data_ptr()
        return address, _description(tensor.shape, tensor.stride(), tensor.dtype, address % ALIGNMENT)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[torch.Tensor, int]:
        tensor = torch.empty(size=shape, dtype=_TORCH_DTYPES[dtype], device=self._place)
        return tensor, tensor.data_ptr()

    def allocate(self, nbytes: int) -> tuple[torch.Tensor, int]:
        return self.empty((nbytes,), _BYTE)

    def upload(self, array: np.ndarray) -> Lent:
        # CUDA stages pageable memory before it returns, so the copy need not wait for the stream.
        return Lent(as_tensor(np.array(array, order="C")).to(self._place, non_blocking=True))

    def download(self, array: Lent) -> np.ndarray:
        return _as_numpy(array.tensor.cpu())


_devices: dict[int, TorchDevice] = {}


def _device_of(array: Lent) -> TorchDevice:
    index = array.tensor.get_device()
    return _devices.get(index) or _devices.setdefault(index, TorchDevice(index))


DEVICE_OF[Lent] = _device_of


def as_array(name: str, tensor: torch.Tensor) -> Lent | np.ndarray:
    if tensor.dtype not in _NUMPY_DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}; attention takes float16, bfloat16, float32 or float64")
    if tensor.is_cuda:
        if not tensor.data_ptr() and tensor.numel():
            raise ValueError(f"{name}, a {type(tensor).__name__}, has no memory of its own; pass an ordinary tensor")
        return Lent(tensor.resolve_neg())  # the `imag` of a conjugate holds its sign apart from its memory
    if not tensor.is_cpu:
        raise TypeError(f"{name} is on {tensor.device}; move it to a CUDA device or to the CPU")
    return _as_numpy(tensor)


def as_tensor(result: Any) -> torch.Tensor:
    if not isinstance(result, np.ndarray):
        return result
    if result.dtype == _BFLOAT16:
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(_BFLOAT16)
    return tensor.numpy(force=True)


@functools.lru_cache(maxsize=4096)
def _description(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, misalignment: int) -> Description:
    return tuple(shape), tuple(stride * dtype.itemsize for stride in strides), _NUMPY_DTYPES[dtype], misalignment
