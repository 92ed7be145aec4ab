"""What `DriverDevice` asks of the driver. A stand-in answers, so that several GPUs can be tested with none."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver as cu

from fa_numba.runtime import driver, launchers
from fa_numba.runtime.device import Binary, Card, RefusedBinaryError

OK, NO_CONTEXT = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_INVALID_CONTEXT
PARAMETERS = [b"abcd", b"12345678", b"z" * 128]
WIDTHS, PACKED = [*map(len, PARAMETERS)], b"".join(PARAMETERS)


class StandIn:
    """GPU i has the context 100 + i. Types and constants are the real ones."""

    def __init__(self):
        self.context, self.launches, self.maps, self.loads, self.questions = 0, [], [], 0, 0
        self.status = OK

    def __getattr__(self, name):
        if name.startswith(("cuFuncSetAttribute", "cuModuleGetFunction", "cuThreadExchange")):
            return lambda first, *_: (OK, first)
        return getattr(cu, name)

    def cuDeviceGet(self, index):
        return OK, index

    def cuDevicePrimaryCtxRetain(self, index):
        return OK, cu.CUcontext(100 + index)

    def cuCtxGetCurrent(self):
        self.questions += 1
        return OK, cu.CUcontext(self.context)

    def cuCtxSetCurrent(self, context):
        self.context = int(context)
        return (OK,)

    def cuModuleLoadData(self, cubin):
        self.loads += 1
        return (OK, self.context) if cubin else (cu.CUresult.CUDA_ERROR_INVALID_IMAGE, None)

    def library(self):
        """C functions with the driver's signatures, so that ctypes passes the arguments as it would to the driver."""
        pointer, integer, words, halves = (
            ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)
        )  # fmt: skip
        encode = ctypes.CFUNCTYPE(
            integer, pointer, integer, integer, pointer, words, words, halves, halves, *[integer] * 4
        )
        self._callbacks = ctypes.CFUNCTYPE(integer, *[pointer] * 4)(self._launch), encode(self._encode)
        untyped = [ctypes.cast(callback, ctypes.CFUNCTYPE(integer)) for callback in self._callbacks]
        return SimpleNamespace(cuLaunchKernelEx=untyped[0], cuTensorMapEncodeTiled=untyped[1])

    def _launch(self, config, function, table, extra):
        if self.status or not self.context:
            return int(self.status or NO_CONTEXT)
        attribute = ctypes.c_void_p.from_address(config + 40).value  # the bindings hide `attrs` in a borrowed config
        config = cu.CUlaunchConfig(config)
        shape = [getattr(config, f"{level}Dim{axis}") for level in ("grid", "block") for axis in "XYZ"]
        pointers = (ctypes.c_void_p * len(WIDTHS)).from_address(table)
        self.launches.append(
            SimpleNamespace(
                contexts=(function, self.context),
                shape=[*shape, config.sharedMemBytes],
                stream=int(config.hStream),
                values=[*map(ctypes.string_at, pointers, WIDTHS)],
                table=table,
                early=bool(
                    config.numAttrs and cu.CUlaunchAttribute(attribute).value.programmaticStreamSerializationAllowed
                ),
            )
        )
        return 0

    def _encode(self, descriptor, element, rank, address, shape, strides, box, steps, *modes):
        layout = shape[:rank], strides[: rank - 1], box[:rank], steps[:rank]
        self.maps.append((cu.CUtensorMapDataType(element).name, address, *layout, modes, descriptor % 64))
        ctypes.memset(descriptor, len(self.maps), 128)
        return 0


@pytest.fixture
def stand_in(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(driver, "cu", stand_in)
    monkeypatch.setattr(launchers, "library", cache(stand_in.library))
    monkeypatch.setattr(driver, "card_of", lambda index: Card("Stand-in", (9, 0), 132, 232448))
    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    return stand_in


def binary(cubin=b"code", uses_pdl=False):
    return Binary("kernel", "", cubin, 128, 4096, "", uses_pdl)


@pytest.mark.parametrize("early", [False, True])
def test_each_launch_has_its_own_grid_parameters_and_stream(stand_in, early):
    device, kernel = driver.DriverDevice(0), binary(uses_pdl=early)
    device.launcher(kernel, WIDTHS)(1, bytes(len(PACKED)), 11)
    device.launcher(kernel, WIDTHS)(70_000, PACKED, 2**46)
    assert [(each.stream, each.early) for each in stand_in.launches] == [(11, early), (2**46, early)]
    assert (stand_in.launches[1].shape, stand_in.launches[1].values) == ([70_000, 1, 1, 128, 1, 1, 4096], PARAMETERS)
    assert stand_in.loads == 1


def test_threads_share_no_parameter_memory(stand_in):
    launch = driver.DriverDevice(0).launcher(binary(), WIDTHS)
    launch(1, PACKED, 0)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(launch, 1, PACKED, 0).result()
    first, second = stand_in.launches
    assert first.table != second.table and second.values == PARAMETERS


def test_a_new_thread_gets_the_context_once(stand_in):
    launch = driver.DriverDevice(0).launcher(binary(), WIDTHS)
    stand_in.context = stand_in.questions = 0
    for _ in range(3):
        launch(1, PACKED, 0)
    assert (len(stand_in.launches), stand_in.questions) == (3, 1)


@pytest.mark.parametrize("current", [0, 100, 101])
def test_a_launch_on_another_gpu_leaves_the_current_one_as_it_was(stand_in, monkeypatch, current):
    monkeypatch.setattr(driver, "gpu_count", lambda: 2)
    stand_in.context = current
    driver.DriverDevice(1).launcher(binary(), WIDTHS)(1, PACKED, 0)
    assert (stand_in.launches[0].contexts, stand_in.context) == ((101, 101), current)


def test_errors_are_raised_by_name(stand_in):
    device = driver.DriverDevice(0)
    with pytest.raises(RefusedBinaryError, match="INVALID_IMAGE"):
        device.launcher(binary(b""), WIDTHS)
    stand_in.status = cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        device.launcher(binary(), WIDTHS)(1, PACKED, 0)


def test_a_tensor_map_is_passed_as_given_from_the_innermost_axis(stand_in):
    encode = driver.DriverDevice(0).tensor_map_encoder(np.dtype(ml_dtypes.bfloat16), (1, 1, 1, 4, 64))
    assert encode(-256, (2, 3, 2**32, 5, 64), (16, 32, 2**40 - 16, 128, 2)) == b"\1" * 128
    layout = [64, 5, 2**32, 3, 2], [128, 2**40 - 16, 32, 16], [64, 4, 1, 1, 1], [1] * 5
    assert stand_in.maps == [("CU_TENSOR_MAP_DATA_TYPE_BFLOAT16", 2**64 - 256, *layout, (0, 3, 2, 0), 0)]
