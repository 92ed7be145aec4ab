"""What `DriverDevice` asks of the driver. A stand-in answers, so that several GPUs can be tested with none."""

import ctypes
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver as cu

from fa_numba.runtime import driver
from fa_numba.runtime.device import Binary, Card, RefusedBinaryError
from fa_numba.runtime.tensor import Tensor, TensorMap

OK, NO_CONTEXT = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_INVALID_CONTEXT
PARAMETERS = [b"abcd", b"12345678", b"z" * 128]


class StandIn:
    """GPU i has the context 100 + i. Types and constants are the real ones."""

    def __init__(self):
        self.context, self.launches, self.maps, self.loads, self.questions = 0, [], [], 0, 0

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

    def cuLaunchKernel(self, function, *arguments):
        *shape, stream, table, _ = arguments
        if not self.context:
            return (NO_CONTEXT,)
        pointers = (ctypes.c_void_p * len(PARAMETERS)).from_address(table)
        values = [ctypes.string_at(pointer, len(own)) for pointer, own in zip(pointers, PARAMETERS, strict=True)]
        contexts = function, self.context
        self.launches.append(SimpleNamespace(contexts=contexts, shape=shape, stream=stream, values=values, early=False))
        return (OK,)

    def cuLaunchKernelEx(self, config, function, table, extra):
        shape = [getattr(config, f"{level}Dim{axis}") for level in ("grid", "block") for axis in "XYZ"]
        result = self.cuLaunchKernel(function, *shape, config.sharedMemBytes, int(config.hStream), table, extra)
        self.launches[-1].early = bool(config.attrs[0].value.programmaticStreamSerializationAllowed)
        return result

    def cuTensorMapEncodeTiled(self, element, rank, address, *layout):
        self.maps.append((element.name, rank, address, *([*map(int, values)] for values in layout[:3])))
        return OK, cu.CUtensorMap()


@pytest.fixture
def stand_in(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(driver, "cu", stand_in)
    monkeypatch.setattr(driver, "card_of", lambda index: Card("Stand-in", (9, 0), 132, 232448))
    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    return stand_in


def binary(cubin=b"code", uses_pdl=False):
    return Binary("kernel", "", cubin, 128, 4096, "", uses_pdl)


@pytest.mark.parametrize("early", [False, True])
def test_each_launch_has_its_parameters_and_the_stream_of_that_moment(stand_in, early):
    device, kernel = driver.DriverDevice(0, iter([11, 22]).__next__), binary(uses_pdl=early)
    launch = device.prepare(kernel, 70_000, PARAMETERS)
    device.prepare(kernel, 1, [bytes(len(parameter)) for parameter in PARAMETERS])
    launch()
    launch()
    assert [(each.stream, each.early) for each in stand_in.launches] == [(11, early), (22, early)]
    assert (stand_in.launches[1].shape, stand_in.launches[1].values) == ([70_000, 1, 1, 128, 1, 1, 4096], PARAMETERS)
    assert stand_in.loads == 1


def test_a_new_thread_gets_the_context_once(stand_in):
    launch = driver.DriverDevice(0, int).prepare(binary(), 1, PARAMETERS)
    stand_in.context = stand_in.questions = 0
    for _ in range(3):
        launch()
    assert (len(stand_in.launches), stand_in.questions) == (3, 1)


@pytest.mark.parametrize("current", [0, 100, 101])
def test_a_launch_on_another_gpu_leaves_the_current_one_as_it_was(stand_in, monkeypatch, current):
    monkeypatch.setattr(driver, "gpu_count", lambda: 2)
    stand_in.context = current
    driver.DriverDevice(1, int).prepare(binary(), 1, PARAMETERS)()
    assert (stand_in.launches[0].contexts, stand_in.context) == ((101, 101), current)


def test_errors_are_raised_by_name(stand_in):
    device = driver.DriverDevice(0, int)
    with pytest.raises(RefusedBinaryError, match="INVALID_IMAGE"):
        device.prepare(binary(b""), 1, PARAMETERS)
    stand_in.cuLaunchKernel = lambda *_: (cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,)
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        device.prepare(binary(), 1, PARAMETERS)()


def test_a_tensor_map_is_passed_as_given_from_the_innermost_axis(stand_in):
    tensor = Tensor("a", np.dtype(ml_dtypes.bfloat16), (2, 3, 2**32, 5, 64), (16, 32, 2**40 - 16, 128, 2))
    assert len(driver.DriverDevice(0, int).encode(TensorMap(tensor, (1, 1, 1, 4, 64)), -256)) == 128
    layout = [64, 5, 2**32, 3, 2], [128, 2**40 - 16, 32, 16], [64, 4, 1, 1, 1]
    assert stand_in.maps == [("CU_TENSOR_MAP_DATA_TYPE_BFLOAT16", 5, 2**64 - 256, *layout)]
