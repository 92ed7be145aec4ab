"""Binding values to a program, on the interpreter and on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from fa_numba.backends.helpers import plan as helpers
from fa_numba.runtime import kernel_cache
from fa_numba.runtime.arguments import Packer
from fa_numba.runtime.device import RefusedBinaryError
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
    with mock.patch("fa_numba.runtime.executable.binary_for", wraps=kernel_cache.binary_for) as fetch:
        assert bench.run().get(ones).all()
    assert fetch.call_args.args[0].builder.endswith("build_fill")


@pytest.mark.parametrize("apart", [False, True])
def test_blocks_that_must_be_apart_take_over_half_of_shared_memory(device, one_block_per_sm):  # noqa: F811
    bench = Bench(device)
    ones = bench.put(np.ones(ROW, np.float32))
    helpers.fill(bench.program, ones, 0)
    bench.program.launches[0] = bench.program.launches[0]._replace(one_block_per_sm=one_block_per_sm)
    with mock.patch.object(device, "prepare", wraps=device.prepare) as prepare:
        assert not bench.run().get(ones).any()
    assert (2 * prepare.call_args.args[0].shared_bytes > device.card.shared_bytes) == one_block_per_sm


@pytest.mark.gpu
def test_threads_with_no_context_share_an_executable():
    from fa_numba.runtime.cupy_device import cupy, cupy_device

    executable = copier(cupy_device(0))

    def on_own_stream(value):
        with cupy.cuda.Stream(non_blocking=True):
            return set(copy_with(executable, value))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(on_own_stream, range(200))) == [{value} for value in range(200)]


def test_launches_are_prepared_once_for_the_same_addresses_and_not_kept_for_ever():
    own = mock.Mock(card=InterpretedDevice().card)
    own.allocate.return_value = None, 4096
    executable = copier(own)
    for _ in range(3):
        executable((256, 512))
    assert (own.prepare.call_count, own.prepare.return_value.call_count) == (2, 6)
    for address in range(1, 100):
        executable((256, 512 + 256 * address))
    own.prepare.reset_mock()
    executable((256, 512))
    assert own.prepare.call_count == 2


def test_a_cubin_that_the_driver_refuses_is_compiled_again(device, monkeypatch, tmp_path):  # noqa: F811
    executable = copier(device)
    copy_with(executable, 1)
    broken = {identity: replace(binary, cubin=bytes(4096)) for identity, binary in kernel_cache._in_memory.items()}
    monkeypatch.setattr(kernel_cache, "_in_memory", broken)
    monkeypatch.setenv("FA_NUMBA_CACHE_DIR", str(tmp_path))
    if isinstance(device, InterpretedDevice):  # which reads only the PTX

        def prepare(binary, *launch, prepare=device.prepare):
            if not any(binary.cubin):
                raise RefusedBinaryError
            return prepare(binary, *launch)

        monkeypatch.setattr(device, "prepare", prepare)
    assert set(copy_with(copier(device), 5)) == {5}
    assert list(tmp_path.glob(f"*{kernel_cache.SUFFIX}"))


def test_a_packer_encodes_only_the_tensor_maps_whose_address_is_new():
    own = mock.Mock()
    own.encode.side_effect = lambda _, address: address.to_bytes(128, "little")
    a, b = (Tensor.compact(name, np.dtype(np.float16), (8, 64)) for name in "ab")
    arguments = TensorMap(a, (8, 64)), RuntimeScalar("seed"), TensorMap(b.slice(0, 1, 8), (8, 64))
    pack = Packer(arguments, ["seed", "b", "a"], own)
    pack((1, 2048, 1024))
    first, seed, second, descriptors = pack((2**64 - 1, 4096, 1024))
    assert (first, seed, second) == (bytes(4), b"\xff" * 8, np.int32(128).tobytes())
    assert descriptors == (1024).to_bytes(128, "little") + (4096 + 128).to_bytes(128, "little")
    assert own.encode.call_count == 3
