"""Takes in arrays of any library, without a copy."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from fa_numba.runtime.device import Device, device_of
from fa_numba.runtime.toolkit import import_cupy

_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13
_finders: dict[type, Callable[[Any], Any]] = {}  # `device_of` by type, whose own dispatch is slow


def adopt(array: Any) -> tuple[Device, Any] | None:
    """The array's device, and the array in a type that the device can describe. None for data on the host."""
    if finder := _finders.get(type(array)):
        return finder(array), array
    device = device_of(array)
    if device is None:
        if not _is_on_gpu(array):
            return None
        array = _as_cupy(array)
        device = device_of(array)
        assert device is not None
    _finders[type(array)] = device_of.dispatch(type(array))
    return device, array


def _is_on_gpu(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED)
    return hasattr(array, "__cuda_array_interface__")


def _as_cupy(array: Any) -> Any:
    cupy = import_cupy()
    importlib.import_module("fa_numba.runtime.driver").gpu_count()  # says what to install, which CuPy would not
    importlib.import_module("fa_numba.runtime.cupy_device")  # registers CuPy's arrays
    if isinstance(array, cupy.ndarray):
        return array
    if not hasattr(array, "__dlpack_device__"):  # Numba's device arrays, for one
        return cupy.asarray(array)
    with cupy.cuda.Device(array.__dlpack_device__()[1]):  # the producer orders its work before this GPU's stream
        return cupy.from_dlpack(array)
