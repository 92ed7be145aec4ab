"""What a CUDA tensor's call asks of the driver. CPU tensors and a stand-in driver play the parts."""

import ml_dtypes
import numpy as np
import pytest

from tests.integrations.places import randn, torch
from tests.runtime.test_driver import PARAMETERS, binary, stand_in  # noqa: F401

# isort: split
from fa_numba.integrations.torch import exchange
from fa_numba.runtime.device import device_of


@pytest.fixture
def device(stand_in, monkeypatch):  # noqa: F811
    monkeypatch.setattr(exchange, "_current_stream", lambda index: 70 + index)
    device = exchange.TorchDevice(1)
    assert device._place == torch.device("cuda:1")
    device._place = torch.device("cpu")
    return device


def test_a_view_is_described_in_bytes(device):
    whole = torch.zeros(4, 6, 8, dtype=torch.bfloat16)
    address, description = device.describe(exchange.Lent(whole[1:, ::2, 3:].transpose(0, 1)))
    assert address == whole.data_ptr() + 2 * (48 + 3)
    assert description == ((3, 3, 5), (32, 96, 2), np.dtype(ml_dtypes.bfloat16), 6) and type(description[0]) is tuple


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int32, np.uint64, ml_dtypes.bfloat16, np.float32])
def test_arrays_go_there_and_back(device, dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)[::-1].T
    np.testing.assert_array_equal(device.download(device.upload(array)), array, strict=True)
    tensor, address = device.empty((3, 2), array.dtype)
    assert device.describe(exchange.Lent(tensor)) == (address, ((3, 2), array.copy().strides, array.dtype, 0))


def test_a_launch_takes_the_stream_of_its_own_gpu(device, stand_in):  # noqa: F811
    device.prepare(binary(), 1, PARAMETERS)()
    assert [launch.stream for launch in stand_in.launches] == [71]


def test_the_core_still_treats_plain_tensors_as_foreign_arrays():
    assert device_of(randn("cpu", (2, 2))[0]) is None
