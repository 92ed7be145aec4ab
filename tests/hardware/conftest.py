import pytest

from tests.runtime.bench import Bench, device  # noqa: F401


@pytest.fixture
def bench(device):  # noqa: F811
    if device.card.capability != (9, 0):
        pytest.skip("these primitives are Hopper's")
    return Bench(device)
