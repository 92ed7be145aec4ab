"""A GPU with CuPy's allocator and CuPy's current stream. Importing this module registers CuPy's arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from fa_numba.runtime import lifetimes
from fa_numba.runtime.device import DEVICE_OF, Description
from fa_numba.runtime.driver import DriverDevice, allowed_during_capture
from fa_numba.runtime.foreign_arrays import stream_of
from fa_numba.runtime.tensor import ALIGNMENT
from fa_numba.runtime.toolkit import import_cupy

cupy = import_cupy()
_allocate = cupy.cuda.alloc
_current_index = cupy.cuda.runtime.getDevice
_current_stream = cupy.cuda.get_current_stream
_is_capturing = cupy.cuda.runtime.streamIsCapturing


class CupyDevice(DriverDevice):
    strides_in_bytes = True

    def __init__(self, index: int):
        super().__init__(index)
        self.report_mistakes()

    def current_stream(self) -> int:
        return _current_stream(self.index).ptr

    def capture_on(self, stream: int) -> lifetimes.Capture | None:
        if not (stream and _is_capturing(stream)):
            return None
        with self.made_current():
            return lifetimes.capture_on(stream, self._allocate_for_graph)

    def _allocate_for_graph(self, nbytes: int) -> tuple[Any, int]:
        """Not from the user's allocator: an asynchronous one would add an allocation to every replay."""
        with cupy.cuda.Device(self.index), allowed_during_capture():
            memory = cupy.get_default_memory_pool().malloc(nbytes)
        return memory, memory.ptr

    def keep_until_run(self, foreign: list[tuple[Any, Any]]) -> None:
        """Keeps other libraries' arrays, each with our view of it, until the work queued so far has run.

        Those libraries' streams wait for that work too, before they read or change the arrays.
        """
        with cupy.cuda.Device(self.index):
            stream, event = _current_stream(), cupy.cuda.Event(disable_timing=True)
            event.record(stream)
            for theirs in {stream_of(array) for array, _ in foreign} - {None, stream.ptr}:
                cupy.cuda.runtime.streamWaitEvent(theirs, event.ptr)
            lifetimes.keep_until(event, stream.ptr, foreign)

    def describe(self, array: Any) -> tuple[int, Description]:
        address = array.data.ptr
        return address, (array.shape, array.strides, array.dtype, address % ALIGNMENT)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] = ()) -> tuple[Any, int]:
        if self._is_only_gpu or _current_index() == self.index:
            array = cupy.ndarray(shape, dtype)
        else:
            with cupy.cuda.Device(self.index):
                array = cupy.ndarray(shape, dtype)
        return array, array.data.ptr

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        if self._is_only_gpu or _current_index() == self.index:
            memory = _allocate(nbytes)  # in a third of an array's time
            return memory, memory.ptr
        return self.empty((nbytes,), np.dtype(np.uint8))

    def upload(self, array: np.ndarray) -> Any:
        with cupy.cuda.Device(self.index):
            # CuPy stages pageable memory in a pinned buffer and does not wait. It would read pinned memory in place,
            # after the caller may have changed it: hence the copy.
            return cupy.asarray(np.array(array, order="C"))

    def download(self, array: Any) -> np.ndarray:
        with cupy.cuda.Device(self.index):
            return array.get()


_devices: dict[int, CupyDevice] = {}


def cupy_device(index: int) -> CupyDevice:
    """The device of GPU `index`. It is always the same object, even when two threads ask at once."""
    return _devices.get(index) or _devices.setdefault(index, CupyDevice(index))


DEVICE_OF[cupy.ndarray] = lambda array: cupy_device(array.data.device_id)
