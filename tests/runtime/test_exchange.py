"""Arrays from other libraries, and machines that lack a part of CUDA."""

import gc
import subprocess
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from cuda import pathfinder

import fa_numba
from fa_numba.runtime import fingerprint, foreign_arrays, kernel_cache
from fa_numba.runtime.foreign_arrays import adopt
from fa_numba.runtime.toolkit import MissingCudaError
from tests.targets import why_no_gpu
from tools.ptx_interpreter import InterpretedDevice


class Foreign:
    """An array of some other library, on GPU 0."""

    def __init__(self, array=None):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


@pytest.mark.parametrize("data", [np.ones(3), np.ones(3, ml_dtypes.bfloat16), [1, 2], 3.0])
def test_host_data_is_not_adopted(data):
    assert adopt("q", data) is None


def test_a_registered_type_is_taken_as_it_is():
    array = InterpretedDevice().upload(np.ones(3))
    assert adopt("q", array) == (array.device, array)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_dlpack_shares_memory_and_keeps_strides(dtype):
    import cupy

    view = cupy.asarray(np.ones((6, 8), dtype))[1:, ::2]
    (device, own), (same_device, adopted) = adopt("q", view), adopt("q", Foreign(view))
    assert own is view and same_device is device
    assert device.describe(adopted) == device.describe(view)


def test_an_array_interface_is_viewed_on_its_own_gpu_after_its_stream():
    cupy, steps = mock.MagicMock(), []
    cupy.cuda.runtime.pointerGetAttributes.side_effect = lambda address: SimpleNamespace(device={4096: 3}[address])
    cupy.cuda.Device.return_value.__enter__ = lambda _: steps.append("enter")
    cupy.cuda.Device.return_value.__exit__ = lambda *_: steps.append("exit")
    cupy.asarray.side_effect = lambda view: steps.append(view.__cuda_array_interface__["stream"])
    foreign_arrays._from_array_interface(
        cupy, SimpleNamespace(__cuda_array_interface__={"data": (4096, 0), "stream": 7})
    )
    assert (cupy.cuda.Device.call_args, steps) == (mock.call(3), ["enter", None, "exit"])
    event = cupy.cuda.Event.return_value
    cupy.cuda.runtime.eventRecord.assert_called_once_with(event.ptr, 7)
    cupy.cuda.get_current_stream().wait_event.assert_called_once_with(event)


@pytest.mark.gpu
def test_an_array_interface_on_the_last_gpu_is_written_in_place_without_a_wait():
    import cupy

    with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1):
        q, cache = cupy.ones((1, 1, 1, 64), "float16"), cupy.zeros((2, 1, 8, 1, 64), "float16")
        fa_numba.attention_with_kvcache(q, *cache, k=q, v=q, cache_seqlens=0)
        spin = "__global__ void spin() { for (auto end = clock64() + 500000000; clock64() < end;); }"
        with cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.RawKernel(f'extern "C" {spin}', "spin")((1,), (1,), ())
            views = [SimpleNamespace(__cuda_array_interface__=half.__cuda_array_interface__) for half in cache]
    fa_numba.attention_with_kvcache(q, *views, k=q, v=q, cache_seqlens=1)
    assert not stream.done
    assert cache.get()[:, 0, :, 0, 0].tolist() == [[1, 1, 0, 0, 0, 0, 0, 0]] * 2 and stream.done


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["v", "mod_args"])
def test_a_temporary_from_another_stream_lives_until_the_call_has_run(name):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    q, side = torch.zeros((1, 256, 4, 64), device="cuda"), torch.cuda.Stream()
    own = {"score_mod": lambda s, b, h, p, j, x: s + x[0, j, 0, 0] * (j == 0), "return_lse": True}

    def call():
        with torch.cuda.stream(side):
            temporary = torch.ones_like(q)
            arguments = {"v": temporary} if name == "v" else {"v": q, "mod_args": {"x": temporary}, **own}
            result = fa_numba.attention(q, q, **arguments)
        return result if name == "v" else result[1], weakref.ref(temporary)

    expected = call()[0].get()
    with cupy.cuda.Stream(non_blocking=True) as busy:
        with torch.cuda.stream(torch.cuda.ExternalStream(busy.ptr)):
            torch.cuda._sleep(300_000_000)
        result, temporary = call()
        gc.collect()
        assert temporary() is not None or busy.done
        with torch.cuda.stream(side):
            reused = [torch.full_like(q, 777) for _ in range(4)]
        np.testing.assert_array_equal(result.get(), expected)
    gc.collect()
    assert temporary() is None and reused


@pytest.mark.gpu
def test_pytorchs_later_work_waits_for_the_call():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    q, v, out = (torch.full((1, 256, 4, 64), value, device="cuda") for value in (0.0, 1.0, 0.0))
    fa_numba.attention(q, q, v, out=torch.empty_like(out))
    with cupy.cuda.Stream(non_blocking=True) as busy:
        with torch.cuda.stream(torch.cuda.ExternalStream(busy.ptr)):
            torch.cuda._sleep(300_000_000)
        fa_numba.attention(q, q, v, out=out)
    v.fill_(777)
    assert (out == 1).all()


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tensor_that_is_no_plain_array_points_to_the_integration(place):
    torch = pytest.importorskip("torch")
    plain = torch.ones((4, 8), device=place)
    others = [plain.clone().requires_grad_(), torch._neg_view(plain), *[plain.bfloat16()] * (place == "cpu")]
    for tensor in others:
        with pytest.raises(TypeError, match=r"k is a PyTorch tensor.*fa_numba\.integrations\.torch"):
            fa_numba.attention(plain, tensor, plain)
        with pytest.raises(TypeError, match=r"bias is a PyTorch tensor.*fa_numba\.integrations\.torch"):
            fa_numba.attention(plain, plain, plain, bias=tensor)


def test_without_cupy_a_gpu_call_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(MissingCudaError, match=r"CuPy.*pip install '\.\[cu13\]'"):
        fa_numba.attention(Foreign(), Foreign(), Foreign())


def test_without_a_gpu_a_gpu_call_says_what_to_install():
    pytest.importorskip("cupy")
    if not why_no_gpu():
        pytest.skip("this machine has a GPU")
    with pytest.raises(MissingCudaError, match="Install NVIDIA's driver"):
        fa_numba.attention(Foreign(), Foreign(), Foreign())


def _not_found(name):
    raise pathfinder.DynamicLibNotFoundError(name)


@pytest.mark.parametrize(
    ("tool", "finder", "stand_in"),
    [("ptxas", "find_nvidia_binary_utility", lambda name: None), ("NVVM", "load_nvidia_dynamic_lib", _not_found)],
)
def test_without_a_compiler_a_gpu_call_says_what_to_install(monkeypatch, tmp_path, tool, finder, stand_in):
    monkeypatch.setattr(pathfinder, finder, stand_in)
    monkeypatch.setattr(kernel_cache, "_in_memory", {})
    monkeypatch.setenv("FA_NUMBA_CACHE_DIR", str(tmp_path))
    fingerprint._tools.cache_clear()
    q = InterpretedDevice().upload(np.ones((3, 5), np.float32))
    with pytest.raises(MissingCudaError, match=f"{tool}.*pip install"):
        fa_numba.attention(q, q, q, backend="portable", scale=0.123)


def test_numpy_calls_work_with_no_cuda_package_at_all(pytestconfig):
    script = """
import sys
sys.modules.update(dict.fromkeys(["cupy", "numba", "cuda.bindings"]))
import numpy as np, fa_numba
print(fa_numba.attention(np.ones((1, 1)), np.ones((2, 1)), np.array([[1.0], [3.0]])).item())
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True) == "2.0\n"
