"""A program tied to a device, ready to run on any arrays of the shapes that it was planned for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from fa_numba.runtime.arguments import Packer
from fa_numba.runtime.cache import binary_for
from fa_numba.runtime.device import Binary, Device, RefusedBinaryError
from fa_numba.runtime.program import WORKSPACE, Launch, Program

_REMEMBERED_CALLS = 64  # allocators hand out the same few addresses again and again
_BYTE = np.dtype(np.uint8)


class Executable:
    """Call it, from any thread, with the addresses and `Late` values that `names` lists, in that order."""

    def __init__(self, program: Program, device: Device, names: Sequence[str]):
        self.program, self.device, self.names = program, device, tuple(names)
        self._workspace_shape = (program.workspace_bytes,) if program.workspace_bytes else None
        steps = [_Step(launch, device, (*names, WORKSPACE)) for launch in program.launches]
        standby = [*program.standby]

        def prepare(*values: int) -> list[Callable[[], None]]:
            for recipe, _, arguments in [*standby]:
                binary_for(recipe, arguments, device.card.capability)
            standby.clear()
            return [step.prepare(values) for step in steps]

        self._prepared = lru_cache(_REMEMBERED_CALLS)(prepare)

    def __call__(self, values: tuple[int, ...]) -> None:
        # The workspace is released on return. That is safe, as an allocator reuses it only later in the same stream.
        _workspace, address = self.device.empty(self._workspace_shape, _BYTE) if self._workspace_shape else (None, 0)
        for launch in self._prepared(*values, address):
            launch()


class _Step:
    """One launch of a program. Its kernel is fetched on first use."""

    def __init__(self, launch: Launch, device: Device, names: Sequence[str]):
        self._launch, self._device = launch, device
        self._pack = Packer(launch.arguments, names, device)
        self._binary: Binary | None = None

    def prepare(self, values: Sequence[int]) -> Callable[[], None]:
        recipe, blocks, arguments = self._launch
        device, parameters = self._device, self._pack(values)
        if self._binary is None:
            self._binary = binary_for(recipe, arguments, device.card.capability)
        try:
            return device.prepare(self._binary, blocks, parameters)
        except RefusedBinaryError:
            self._binary = binary_for(recipe, arguments, device.card.capability, recompile=True)
            return device.prepare(self._binary, blocks, parameters)
