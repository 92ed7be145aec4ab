"""A program tied to a device, ready to run on any arrays of the shapes that it was planned for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache

from fa_numba.runtime.arguments import Packer
from fa_numba.runtime.device import Binary, Card, Device, RefusedBinaryError
from fa_numba.runtime.kernel_cache import binary_for
from fa_numba.runtime.program import WORKSPACE, Launch, Program

_REMEMBERED_CALLS = 64  # allocators hand out the same few addresses again and again


class Executable:
    """Call it, from any thread, with the addresses and `Late` values that `names` lists, in that order."""

    def __init__(self, program: Program, device: Device, names: Sequence[str]):
        self.program, self.device, self.names = program, device, tuple(names)
        steps = [_Step(launch, device, (*names, WORKSPACE)) for launch in program.launches]
        precompiled = [*program.precompiled]

        def prepare(*values: int) -> list[Callable[[], None]]:
            for launch in [*precompiled]:
                binary_for(launch.spec, launch.arguments, device.card.capability)
            precompiled.clear()
            return [step.prepare(values) for step in steps]

        self._prepared = lru_cache(_REMEMBERED_CALLS)(prepare)

    def __call__(self, values: tuple[int, ...]) -> None:
        # The workspace is released on return. That is safe, as an allocator reuses it only later in the same stream.
        nbytes = self.program.workspace_bytes
        _workspace, address = self.device.allocate(nbytes) if nbytes else (None, 0)
        for launch in self._prepared(*values, address):
            launch()


class _Step:
    """One launch of a program. Its kernel is fetched on first use."""

    def __init__(self, launch: Launch, device: Device, names: Sequence[str]):
        self._launch, self._device = launch, device
        self._pack = Packer(launch.arguments, names, device)
        self._binary: Binary | None = None

    def prepare(self, values: Sequence[int]) -> Callable[[], None]:
        blocks, parameters = self._launch.blocks, self._pack(values)
        self._binary = self._binary or self._fetch()
        try:
            return self._device.prepare(self._binary, blocks, parameters)
        except RefusedBinaryError:
            self._binary = self._fetch(recompile=True)
            return self._device.prepare(self._binary, blocks, parameters)

    def _fetch(self, *, recompile: bool = False) -> Binary:
        launch, card = self._launch, self._device.card
        binary = binary_for(launch.spec, launch.arguments, card.capability, recompile=recompile)
        return _too_large_to_pair(binary, card) if launch.one_block_per_sm else binary


@cache
def _too_large_to_pair(binary: Binary, card: Card) -> Binary:
    return replace(binary, shared_bytes=max(binary.shared_bytes, card.shared_bytes // 2 + 1024))
