import numpy as np
import pytest

import simulator


@pytest.fixture(scope="session")
def random_inputs():
    def make(n, n_k, d, d_v, seed=0):
        rng = np.random.default_rng(seed)
        shapes = {"q": (n, d), "k": (n_k, d), "v": (n_k, d_v), "dout": (n, d_v)}
        return {name: rng.normal(size=shape) for name, shape in shapes.items()}

    return make


@pytest.fixture(scope="session")
def table():
    """Has a point that is too small, and counts past what a spreadsheet shows in full."""
    return simulator.sweep(["standard", "flash2"], n=2**18, d=64, sram=[1024, 2**15, 2**16, 2**17])
