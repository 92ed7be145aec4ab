"""One card for each architecture that the mma back end serves, and ways to run its kernels without having it."""

import dataclasses
import functools
import re
from contextlib import contextmanager
from unittest import mock

import pytest

from fa_numba.runtime.compiler import _assemble
from fa_numba.runtime.device import Card
from tools.ptx_interpreter import HOPPER, InterpretedDevice

_SHARED_KB = {(7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}
CARDS = {
    f"sm_{major}{minor}": Card(f"sm_{major}{minor}", (major, minor), HOPPER.multiprocessors, 1024 * kilobytes)
    for (major, minor), kilobytes in _SHARED_KB.items()
}


class Collector(InterpretedDevice):
    """Keeps the kernels that a call would launch, and runs none."""

    def __init__(self, card=HOPPER):
        super().__init__(card)
        self.binaries = []

    def prepare(self, binary, blocks, parameters):
        self.binaries.append(binary)
        return lambda: None


@functools.cache
def reassembled(binary, capability):
    """The same PTX as machine code for another GPU. Only the line that names its target changes."""
    architecture = "sm_{}{}".format(*capability)
    ptx = re.sub(r"\.target sm_\w+", f".target {architecture}", binary.ptx)
    return dataclasses.replace(binary, cubin=_assemble(ptx, architecture)[0])


@contextmanager
def posing_as(card, index):
    """Calls on GPU `index` are planned and compiled for `card`."""
    from fa_numba.runtime import cupy_device

    device = cupy_device.CupyDevice(index)
    real, load = device.card, device.load
    if real.capability < min(card.capability, HOPPER.capability) or real.shared_bytes < card.shared_bytes:
        pytest.skip(f"the {real.name} cannot stand in for {card.name}")
    device.card = card
    device.load = lambda binary, widths: load(reassembled(binary, real.capability), widths)
    with mock.patch.dict(cupy_device._devices, {index: device}):
        yield
