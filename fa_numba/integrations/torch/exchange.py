"""Hands tensors to the core without a copy: CUDA tensors through a `Device`, and CPU tensors as NumPy views."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np
import torch

from fa_numba.frontend.binding import HOST
from fa_numba.runtime.device import Description
from fa_numba.runtime.driver import DriverDevice
from fa_numba.runtime.tensor import ALIGNMENT

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_SHARED_NAMES = ("bool", "float16", "float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))
_NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _SHARED_NAMES} | {torch.bfloat16: _BFLOAT16}
_TORCH_DTYPES = {ours: theirs for theirs, ours in _NUMPY_DTYPES.items()}

# The public way builds a Stream object for every launch, which takes about as long as the launch.
_current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


class TorchDevice(DriverDevice):
    """A GPU with PyTorch's allocator and PyTorch's current stream.

    It is not in `DEVICE_OF`, or importing this module would change what `fa_numba.attention` returns for tensors.
    """

    strides_in_bytes = False

    def __init__(self, index: int):
        super().__init__(index)
        self.current_stream = functools.partial(_current_stream, index)
        self._place = torch.device("cuda", index)

    def describe(self, tensor: torch.Tensor) -> tuple[int, Description]:
        address = tensor.data_ptr()
        return address, (tensor.shape, tensor.stride(), _NUMPY_DTYPES[tensor.dtype], address % ALIGNMENT)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] = ()) -> tuple[torch.Tensor, int]:
        if strides:
            tensor = torch.empty_strided(shape, strides, dtype=_TORCH_DTYPES[dtype], device=self._place)
        else:
            tensor = torch.empty(size=shape, dtype=_TORCH_DTYPES[dtype], device=self._place)
        return tensor, tensor.data_ptr()

    def allocate(self, nbytes: int) -> tuple[torch.Tensor, int]:
        tensor = torch.empty(size=(nbytes,), dtype=torch.uint8, device=self._place)
        return tensor, tensor.data_ptr()

    def upload(self, array: np.ndarray) -> torch.Tensor:
        # CUDA stages pageable memory before it returns, so the copy need not wait for the stream.
        return as_tensor(np.array(array, order="C")).to(self._place, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> np.ndarray:
        return as_array("a tensor", tensor.cpu())


_devices: dict[int, TorchDevice] = {}


def adopt(name: str, tensor: torch.Tensor) -> tuple[Any, Any]:
    """The tensor's device, and the tensor in the form that the device takes."""
    if not (tensor.is_cuda and tensor.dtype in _NUMPY_DTYPES):
        return HOST, as_array(name, tensor)
    if not tensor.data_ptr() and tensor.numel():
        raise ValueError(f"{name}, a {type(tensor).__name__}, has no memory of its own; pass an ordinary tensor")
    index = tensor.get_device()
    device = _devices.get(index) or _devices.setdefault(index, TorchDevice(index))
    return device, tensor.resolve_neg() if tensor.is_neg() else tensor  # a conjugate's `imag` keeps its sign apart


def as_array(name: str, tensor: torch.Tensor) -> np.ndarray:
    """A view of a CPU tensor."""
    if tensor.dtype not in _NUMPY_DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}; attention takes float16, bfloat16, float32 or float64")
    if not tensor.is_cpu:
        raise TypeError(f"{name} is on {tensor.device}; move it to a CUDA device or to the CPU")
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy().view(_BFLOAT16)
    return tensor.numpy(force=True)


def as_tensor(result: Any) -> torch.Tensor:
    if not isinstance(result, np.ndarray):
        return result
    if result.dtype == _BFLOAT16:
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)
