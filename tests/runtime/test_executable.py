"""Binding values to a program, on the interpreter and on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from fa_numba.backends.helpers import plan as helpers
from fa_numba.runtime import kernel_cache
from fa_numba.runtime.device import RefusedBinaryError
from fa_numba.runtime.executable import Executable
from fa_numba.runtime.program import KernelSpec, Program
from fa_numba.runtime.tensor import RuntimeScalar, Tensor, TensorMap
from tests.runtime.bench import ROW, Bench, copier, device  # noqa: F401
from tools.ptx_interpreter import InterpretedDevice


def copy_with(executable, value):
    own = executable.device
    source, (target, address) = own.upload(np.full(ROW, value, np.float32)), own.empty((ROW,), np.dtype(np.float32))
    executable((own.describe(source)[0], address))
    return own.download(target)


def test_each_call_uses_its_own_arrays(device):  # noqa: F811
    executable = copier(device)
    assert [set(copy_with(executable, value)) for value in range(3)] == [{0}, {1}, {2}]


def test_a_launch_that_is_not_needed_is_compiled_and_not_run(device):  # noqa: F811
    bench = Bench(device)
    ones = bench.put(np.ones(ROW, np.float32))
    with bench.program.only_if(False):
        helpers.fill(bench.program, ones, 0)
    with mock.patch("fa_numba.runtime.executable.fetch_all", wraps=kernel_cache.fetch_all) as fetch:
        assert bench.run().get(ones).all()
    assert fetch.call_args.args[0][0].spec.builder.endswith("build_fill")


@pytest.mark.parametrize("one_block_per_sm", [False, True])
def test_blocks_that_must_be_apart_take_over_half_of_shared_memory(device, one_block_per_sm):  # noqa: F811
    bench = Bench(device)
    ones = bench.put(np.ones(ROW, np.float32))
    helpers.fill(bench.program, ones, 0)
    bench.program.launches[0] = bench.program.launches[0]._replace(one_block_per_sm=one_block_per_sm)
    with mock.patch.object(device, "launcher", wraps=device.launcher) as launcher:
        assert not bench.run().get(ones).any()
    assert (2 * launcher.call_args.args[0].shared_bytes > device.card.shared_bytes) == one_block_per_sm


@pytest.mark.gpu
def test_threads_with_no_context_share_an_executable():
    from fa_numba.runtime.cupy_device import cupy, cupy_device

    executable = copier(cupy_device(0))

    def on_own_stream(value):
        with cupy.cuda.Stream(non_blocking=True):
            return set(copy_with(executable, value))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(on_own_stream, range(200))) == [{value} for value in range(200)]


def test_a_cubin_that_the_driver_refuses_is_compiled_again(device, monkeypatch, tmp_path):  # noqa: F811
    executable = copier(device)
    copy_with(executable, 1)
    broken = {identity: replace(binary, cubin=bytes(4096)) for identity, binary in kernel_cache._in_memory.items()}
    monkeypatch.setattr(kernel_cache, "_in_memory", broken)
    monkeypatch.setenv("FA_NUMBA_CACHE_DIR", str(tmp_path))
    if isinstance(device, InterpretedDevice):  # which reads only the PTX

        def launcher(binary, widths, launcher=device.launcher):
            if not any(binary.cubin):
                raise RefusedBinaryError
            return launcher(binary, widths)

        monkeypatch.setattr(device, "launcher", launcher)
    assert set(copy_with(copier(device), 5)) == {5}
    assert list(tmp_path.glob(f"*{kernel_cache.SUFFIX}"))


def test_parameters_are_packed_once_for_the_same_addresses_and_not_kept_for_ever():
    own = mock.Mock(card=InterpretedDevice().card)
    encode, launcher = own.tensor_map_encoder.return_value, own.launcher.return_value
    encode.side_effect = lambda address, *_: address.to_bytes(128, "little")
    a, b = (Tensor.compact(name, np.dtype(np.float16), (8, 64)) for name in "ab")
    maps = TensorMap(a, (8, 64)), TensorMap(b.slice(0, 1, 8), (8, 64))
    (program := Program(own.card)).launch(KernelSpec(""), 3, maps[0], RuntimeScalar("seed"), maps[1])
    launch = Executable(program, own, ["seed", "b", "a"]).at(())
    with mock.patch.multiple("fa_numba.runtime.executable", binary_for=mock.DEFAULT, fetch_all=mock.DEFAULT):
        for stream in (5, 6):
            launch((2**64 - 1, 4096, 1024, 0), stream)
    descriptors = (1024).to_bytes(128, "little") + (4096 + 128).to_bytes(128, "little")
    packed = bytes(4) + b"\xff" * 8 + np.int32(128).tobytes() + descriptors
    assert launcher.call_args_list == [mock.call(3, packed, 5), mock.call(3, packed, 6)]
    assert (own.launcher.call_args.args[1], encode.call_count) == ([4, 8, 4, 256], 2)
    for seed in (*range(200), 2**64 - 1):
        launch((seed, 4096, 1024, 0), 0)
    assert encode.call_count == 2 * 202
