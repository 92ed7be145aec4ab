"""Runs a hand-made program on NumPy data."""

import numpy as np
import pytest

from fa_numba.backends.helpers import plan as helpers
from fa_numba.runtime.executable import Executable
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor
from tools.ptx_interpreter import InterpretedDevice


@pytest.fixture(params=[pytest.param(mark, marks=getattr(pytest.mark, mark)) for mark in ("interpreted", "gpu")])
def device(request):
    if request.param == "interpreted":
        return InterpretedDevice()
    from fa_numba.runtime.cupy_device import cupy_device

    return cupy_device(0)


class Bench:
    def __init__(self, device):
        self.device, self.program, self._arrays = device, Program(device.card), {}

    def put(self, array):
        name = f"array{len(self._arrays)}"
        self._arrays[name] = self.device.upload(array)
        return Tensor.compact(name, array.dtype, array.shape)

    def blank(self, shape, dtype):
        """All bits set, which is NaN in every float format."""
        return self.put(np.full((*shape, np.dtype(dtype).itemsize), 0xFF, np.uint8).view(dtype)[..., 0])

    def run(self, **late):
        bound = {name: self.device.describe(array)[0] for name, array in self._arrays.items()} | late
        Executable(self.program, self.device, list(bound))(tuple(bound.values()))
        return self

    def get(self, tensor):
        return self.device.download(self._arrays[tensor.buffer])

    def copy_out(self, scratch):
        """Run the program, and return what it left in a part of its workspace."""
        kept = self.blank(scratch.shape, scratch.dtype)
        helpers.copy(self.program, scratch, kept)
        return self.run().get(kept)


ROW = 300


def copier(device):
    """Copies ROW float32 numbers from its first address to its second, by way of a workspace."""
    program = Program(device.card)
    source, target = (Tensor.compact(name, np.dtype(np.float32), (ROW,)) for name in ("source", "target"))
    between = program.scratch((ROW,), np.float32)
    helpers.copy(program, source, between)
    helpers.copy(program, between, target)
    return Executable(program, device, ["source", "target"])
