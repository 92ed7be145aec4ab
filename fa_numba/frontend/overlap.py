"""Checks that a caller's `out` shares no memory with an input."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from fa_numba.frontend.binding import HOST, Call
from fa_numba.runtime.device import Description

_MOST_WORK = 10**6  # of NumPy's exact test, after which an overlap is assumed


def check_overlap(call: Call) -> None:
    """Raises if `out` shares a byte with an input. Views that only interleave, as slices of one buffer may, pass."""
    arrays: dict[str, Any] = {name: call.device.describe(array) for name, array in call.arrays.items()}
    out = arrays.pop("out")
    if call.device is HOST:
        shared = [name for name, (array, _) in arrays.items() if _share_memory(out[0], array)]
    else:
        start, stop = _bounds(*out)
        shared = []
        for name, array in arrays.items():
            low, high = _bounds(*array)
            if low < stop and start < high and _share_memory(_unread_view(*out), _unread_view(*array)):
                shared.append(name)
    if shared:
        raise ValueError(f"out shares memory with {shared[0]}, which is read while out is written; pass another array")


def _bounds(address: int, description: Description) -> tuple[int, int]:
    shape, strides, dtype, _ = description
    low, high = address, address + dtype.itemsize
    for axis, step in enumerate(strides):
        if step < 0:
            low += step * (shape[axis] - 1)
        else:
            high += step * (shape[axis] - 1)
    return low, high


def _unread_view(address: int, description: Description) -> np.ndarray:
    """A NumPy array at a GPU's address. Only its layout may be looked at."""
    shape, strides, dtype, _ = description
    interface = {"data": (address, True), "shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))


def _share_memory(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
