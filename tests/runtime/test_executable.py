"""Binding values to a program, on the interpreter and on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from fa_numba.backends.helpers import plan as helpers
from fa_numba.runtime import kernel_cache
from fa_numba.runtime.device import RefusedBinaryError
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
    with mock.patch.object(device, "load", wraps=device.load) as load:
        assert not bench.run().get(ones).any()
    assert (2 * load.call_args.args[0].shared_bytes > device.card.shared_bytes) == one_block_per_sm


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

        def load(binary, widths, load=device.load):
            if not any(binary.cubin):
                raise RefusedBinaryError
            return load(binary, widths)

        monkeypatch.setattr(device, "load", load)
    assert set(copy_with(copier(device), 5)) == {5}
    assert list(tmp_path.glob(f"*{kernel_cache.SUFFIX}"))
