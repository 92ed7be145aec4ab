"""The device's arrays and launches, and whole kernels as Numba compiles them."""

import math

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

from fa_numba.runtime.device import DEVICE_OF, Binary
from fa_numba.runtime.numba_compat import compiling_for
from tests.interpreter.harness import binary, launch
from tools.ptx_interpreter import HOPPER, Fault, InterpretedDevice


def test_new_memory_is_aligned_and_poisoned():
    device = InterpretedDevice()
    array, address = device.empty((3, 5), np.dtype(np.float16))
    assert DEVICE_OF[type(array)](array) is device
    assert device.describe(array) == (address, ((3, 5), (10, 2), np.float16, 0))
    assert address % 256 == 0
    assert np.isnan(device.download(array)).all()


@pytest.mark.parametrize(
    "take", [lambda x: x[::-1, 1::2], lambda x: x.T[1:], lambda x: np.broadcast_to(x[2, 3:], (4, 3))]
)
def test_a_mirror_keeps_strides_and_misalignment_but_not_the_memory(take):
    device, view = InterpretedDevice(), take(np.arange(30, dtype=np.int16).reshape(5, 6))
    array, before = device.mirror(view), view.copy()
    assert device.describe(array)[1] == (view.shape, view.strides, view.dtype, view.ctypes.data % 16)
    launch(device, f"st.global.u16 [a0+{view.strides[1]}], -1;", array)
    assert_array_equal(array.host, np.where(before == before[0, 1], -1, before))
    assert_array_equal(view, before)


def test_a_buffer_goes_with_its_array():
    device = InterpretedDevice()
    array, address = device.empty((4,), np.dtype(np.uint32))
    run = device.prepare(binary("ld.global.u32 r0, [a0];", 1), 1, [address.to_bytes(8, "little")])
    run()
    del array
    with pytest.raises(Fault, match="outside every buffer"):
        run()


def test_launches_that_the_driver_would_refuse():
    with pytest.raises(ValueError, match="parameters"):
        InterpretedDevice().prepare(binary("", 1), 1, [bytes(4)])
    with pytest.raises(ValueError, match="0 blocks"):
        InterpretedDevice().prepare(binary(""), 0, [])
    with pytest.raises(ValueError, match="shared memory"):
        InterpretedDevice(HOPPER._replace(shared_bytes=49152)).prepare(binary(""), 1, [])


def run_compiled(function, array, blocks, threads):
    """`function` takes a pointer to the array's elements."""
    with compiling_for(HOPPER.capability):
        pointer = cuda.types.CPointer(getattr(cuda.types, array.dtype.name))
        ptx, _ = cuda.compile_ptx(function, (pointer,), cc=HOPPER.capability)
    device, name = InterpretedDevice(), ptx.split(".entry ")[1].split("(")[0]
    copy = device.upload(array)
    device.prepare(Binary(name, ptx, b"", threads, 0, ""), blocks, [copy.address.to_bytes(8, "little")])()
    return copy.host


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_libdevice(dtype):
    def kernel(rows):
        t = cuda.threadIdx.x
        x = rows[t]
        rows[t], rows[256 + t], rows[512 + t] = math.exp(x), math.tanh(x), math.log(abs(x))
        rows[768 + t], rows[1024 + t], rows[1280 + t] = math.log2(abs(x)), math.pow(abs(x), x / 8), math.sqrt(abs(x))

    x = np.float32([-np.inf, np.nan, 0, 1e-30, *np.random.default_rng(0).normal(0, 10, 252)]).astype(float)
    with np.errstate(divide="ignore"):
        expected = [np.exp(x), np.tanh(x), np.log(abs(x)), np.log2(abs(x)), abs(x) ** (x / 8), np.sqrt(abs(x))]
    results = run_compiled(kernel, np.resize(x, (6, 256)).astype(dtype), 1, 256)
    assert_allclose(results, expected, rtol=4 * np.finfo(dtype).eps)


def test_a_kernel_with_shared_local_and_constant_arrays():
    weights = np.int32([3, -1, 4, 1, -5])

    def kernel(values):
        tile, own, t = cuda.shared.array(96, np.int32), cuda.local.array(5, np.int32), cuda.threadIdx.x
        tile[t] = values[cuda.grid(1)]
        cuda.syncthreads()
        for i in range(5):
            own[i] = tile[(t - i) % 96] * cuda.const.array_like(weights)[(t + i) % 5]
        values[cuda.grid(1)] = own[t % 5] // 7

    values, t = np.random.default_rng(0).integers(-99, 99, (3, 96), np.int32), np.arange(96)
    assert_array_equal(run_compiled(kernel, values, 3, 96), values[:, (t - t % 5) % 96] * weights[2 * t % 5] // 7)
