"""What `DriverDevice` asks of the driver. A stand-in answers, so that several GPUs can be tested with none."""

import ctypes
import struct
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver as cu

from fa_numba.runtime import driver, executable
from fa_numba.runtime.device import Binary, Card, RefusedBinaryError
from fa_numba.runtime.driver_calls import TENSOR_MAP_DTYPES
from fa_numba.runtime.program import KernelSpec, Program
from fa_numba.runtime.tensor import RuntimeScalar, Tensor, TensorMap
from tools.simple_device import ENCODE_TENSOR_MAP, LAUNCH_KERNEL

OK, NO_CONTEXT = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_INVALID_CONTEXT
TENSOR = Tensor("a", np.dtype(ml_dtypes.bfloat16), (2, 3, 2**32, 5, 64), (16, 32, 2**40 - 16, 128, 2), offset=-512)
ARGUMENTS = -7, (0.5, None), np.float64(0.1), RuntimeScalar("seed"), TensorMap(TENSOR, (1, 1, 1, 4, 64))
PARAMETERS = [*map(struct.pack, "ifqdQi", (-7, 0.5, 0, 0.1, 2**64 - 1, 0)), b"\1" * 128]
MAPPED_WORD = ctypes.c_uint64()


class StandIn:
    """GPU i has the context 100 + i. Types and constants are the real ones."""

    def __init__(self):
        self.context, self.launches, self.maps, self.loads, self.questions = 0, [], [], 0, 0
        self.status, self.functions = OK, (LAUNCH_KERNEL(self._launch), ENCODE_TENSOR_MAP(self._encode))

    def __getattr__(self, name):
        if name.startswith(("cuFuncSetAttribute", "cuModuleGetFunction", "cuThreadExchange")):
            return lambda first, *_: (OK, first)
        return getattr(cu, name)

    def cuMemHostAlloc(self, nbytes, flags):
        return OK, ctypes.addressof(MAPPED_WORD)

    def cuMemHostGetDevicePointer(self, host, flags):
        return OK, host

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

    def _launch(self, config, function, pointers, extra):
        if self.status or not self.context:
            return int(self.status or NO_CONTEXT)
        config = ctypes.addressof(config.contents)
        attribute = ctypes.c_void_p.from_address(config + 40).value  # the bindings hide `attrs` in a borrowed config
        config = cu.CUlaunchConfig(config)
        shape = [getattr(config, f"{level}Dim{axis}") for level in ("grid", "block") for axis in "XYZ"]
        attribute = cu.CUlaunchAttribute(attribute)
        overlaps = (
            attribute.id.name.endswith("SERIALIZATION") and attribute.value.programmaticStreamSerializationAllowed
        )
        self.launches.append(
            SimpleNamespace(
                contexts=(function, self.context),
                shape=[*shape, config.sharedMemBytes],
                stream=int(config.hStream),
                values=[*map(ctypes.string_at, pointers[: len(PARAMETERS)], map(len, PARAMETERS))],
                early=config.numAttrs * overlaps,
            )
        )
        return 0

    def _encode(self, descriptor, element, rank, address, shape, strides, box, steps, *modes):
        layout = shape[:rank], strides[: rank - 1], box[:rank], steps[:rank]
        self.maps.append((cu.CUtensorMapDataType(element).name, address, *layout, modes, descriptor % 64))
        ctypes.memset(descriptor, 1, 128)
        return 0


@pytest.fixture
def stand_in(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(driver, "cu", stand_in)
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in stand_in.functions]
    monkeypatch.setattr(driver, "driver_functions", lambda: addresses)
    monkeypatch.setattr(driver, "card_of", lambda index: Card("Stand-in", (9, 0), 132, 232448))
    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(driver, "_mistake_words", {})
    return stand_in


def binary(cubin=b"code", uses_pdl=False):
    return Binary("kernel", "", cubin, 128, 4096, "", uses_pdl)


@pytest.fixture
def launcher(stand_in, monkeypatch):
    """Makes a function that launches a kernel on a stream, with `ARGUMENTS`."""

    def make(device, kernel):
        monkeypatch.setattr(executable, "fetch_all", lambda *_: None)
        monkeypatch.setattr(executable, "binary_for", lambda *_, **__: kernel)
        (program := Program(device.card)).launch(KernelSpec(""), 70_000, *ARGUMENTS)
        launch = executable.Executable(program, device, ["seed", "a"]).launch
        return lambda stream=0: launch(b"", (2**64 - 1, 256, 0), stream)

    return make


@pytest.mark.quick
@pytest.mark.parametrize("early", [False, True])
def test_a_launch_has_its_grid_its_parameters_and_its_own_stream(stand_in, launcher, early):
    device, kernel = driver.DriverDevice(0), binary(uses_pdl=early)
    launcher(device, kernel)(11)
    launcher(device, kernel)(2**46)
    assert [(each.stream, each.early) for each in stand_in.launches] == [(11, early), (2**46, early)]
    assert (stand_in.launches[1].shape, stand_in.launches[1].values) == ([70_000, 1, 1, 128, 1, 1, 4096], PARAMETERS)
    assert stand_in.loads == 1


def test_a_new_thread_gets_the_context_once(stand_in, launcher):
    launch = launcher(driver.DriverDevice(0), binary())
    launch()
    stand_in.context = stand_in.questions = 0
    for _ in range(3):
        launch()
    assert (len(stand_in.launches), stand_in.questions) == (4, 1)


@pytest.mark.parametrize("current", [0, 100, 101])
def test_a_launch_on_another_gpu_leaves_the_current_one_as_it_was(stand_in, launcher, monkeypatch, current):
    monkeypatch.setattr(driver, "gpu_count", lambda: 2)
    stand_in.context = current
    launcher(driver.DriverDevice(1), binary())()
    assert (stand_in.launches[0].contexts, stand_in.context) == ((101, 101), current)


def test_errors_are_raised_by_name(stand_in, launcher):
    device = driver.DriverDevice(0)
    with pytest.raises(RefusedBinaryError, match="INVALID_IMAGE"):
        launcher(device, binary(b""))()
    stand_in.status = cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        launcher(device, binary())()


def test_a_tensor_map_is_passed_as_given_from_the_innermost_axis(stand_in, launcher):
    launcher(driver.DriverDevice(0), binary())()
    layout = [64, 5, 2**32, 3, 2], [128, 2**40 - 16, 32, 16], [64, 4, 1, 1, 1], [1] * 5
    modes = (
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    assert stand_in.maps == [("CU_TENSOR_MAP_DATA_TYPE_BFLOAT16", 2**64 - 256, *layout, modes, 0)]
    for name, number in TENSOR_MAP_DTYPES.items():
        assert cu.CUtensorMapDataType(number).name.endswith(f"_{name.upper()}")
