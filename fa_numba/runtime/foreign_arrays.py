"""Takes in arrays of any library, without a copy."""

from __future__ import annotations

import importlib
from typing import Any

from fa_numba.runtime.device import DEVICE_OF, Device
from fa_numba.runtime.toolkit import import_cupy

_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13


def adopt(array: Any) -> tuple[Device, Any] | None:
    """The array's device, and the array in a type that the device can describe. None for data on the host."""
    if find_device := DEVICE_OF.get(type(array)):
        return find_device(array), array
    if not _is_on_gpu(array):
        return None
    array = _as_cupy(array)
    return DEVICE_OF[import_cupy().ndarray](array), array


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
