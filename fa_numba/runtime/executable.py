"""A program tied to a device: it loads the kernels and launches them."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from fa_numba.runtime.device import Binary, Card, Device, RefusedBinaryError
from fa_numba.runtime.driver_calls import Loaded, calls_of
from fa_numba.runtime.kernel_cache import binary_for, fetch_all
from fa_numba.runtime.native import Call, Word, native_function
from fa_numba.runtime.program import WORKSPACE, Launch, Program
from fa_numba.runtime.symbolic import Trace, example_of, pinned
from fa_numba.runtime.tensor import Tensor, TensorMap


class Executable:
    """Launches a program, from any thread, on the addresses and run-time scalars that `names` lists.

    A program that was planned on symbols comes with their trace. It then serves all inputs that pass the guards, and
    `evaluate` gives its `outputs` for them. Inputs are packed as 64-bit words.
    """

    def __init__(
        self,
        program: Program,
        device: Device,
        names: Sequence[str],
        trace: Trace | None = None,
        outputs: Sequence[Any] = (),
    ):
        self.program, self.device, self.names = program, device, tuple(names)
        self.kernels = kernels_of(program)
        self.loaded: bytes | None = None  # the second table of the native function
        places = {name: index for index, name in enumerate((*names, WORKSPACE))}
        calls: list[Call] = []
        self._widths: list[list[int]] = []
        for number, launch in enumerate(program.launches):
            own = (Word(1, 2 + 4 * number + field, is_narrow=field > 0) for field in range(4))
            own_calls, widths = calls_of(launch, places, Loaded(Word(1, 0), Word(1, 1), *own), Word(0, len(places)))
            calls += own_calls
            self._widths.append(widths)
        self._run = native_function(trace or Trace(), outputs, calls)
        self._pack_values = struct.Struct(f"{len(places) + 1}Q").pack
        self._new_outputs = ctypes.c_int64 * max(len(outputs), 1)
        self._unpack_outputs = struct.Struct(f"{len(outputs)}q").unpack_from

    def __call__(self, values: tuple[int, ...]) -> None:
        """Runs a program that has no symbols on the current stream, with a workspace of its own."""
        _workspace, address = self.device.allocate(self.program.workspace_bytes)
        self.launch(b"", (*values, address), self.device.current_stream())

    def evaluate(self, inputs: bytes) -> tuple[int, ...] | int:
        """The outputs, or the number of the first step that fails."""
        outputs = self._new_outputs()
        return self._run(inputs, outputs, None, None) or self._unpack_outputs(outputs)

    def launch(self, inputs: bytes, values: Sequence[int], stream: int) -> None:
        """`inputs` must have passed `evaluate`. The last of the values is the workspace's address."""
        self.device.call(self._run, (inputs, None, self._pack_values(*values, stream), self.loaded or self.load()))

    def load(self) -> bytes:
        """Compiles and loads the kernels, which the first launch does otherwise."""
        fetch_all(self.kernels, self.device.card.capability)
        words = [*self.device.driver_functions]
        for kernel, widths in zip(self.kernels, self._widths, strict=False):
            try:
                words += self._load_kernel(kernel, widths, recompile=False)
            except RefusedBinaryError:
                words += self._load_kernel(kernel, widths, recompile=True)
        self.loaded = struct.pack(f"{len(words)}Q", *words)
        return self.loaded

    def _load_kernel(self, kernel: Launch, widths: list[int], *, recompile: bool) -> tuple[int, ...]:
        """The last four fields of `Loaded`."""
        binary = binary_for(kernel.spec, kernel.arguments, self.device.card.capability, recompile=recompile)
        binary = _one_per_sm(binary, self.device.card) if kernel.one_block_per_sm else binary
        return self.device.load(binary, widths), binary.threads, binary.shared_bytes, binary.uses_pdl


def kernels_of(program: Program) -> list[Launch]:
    """All that a program compiles, with its launches first."""
    return [_without_symbols(launch) for launch in (*program.launches, *program.precompiled)]


def _without_symbols(launch: Launch) -> Launch:
    """The launch as the compiler needs it. The settings pick the kernel, so any symbol among them is pinned."""
    spec, arguments = _map_leaves(pinned, launch.spec), _map_leaves(_example_of_leaf, launch.arguments)
    return Launch(spec, example_of(launch.blocks), arguments, bool(launch.one_block_per_sm))


def _example_of_leaf(leaf: Any) -> Any:
    if isinstance(leaf, TensorMap):
        return TensorMap(_example_of_leaf(leaf.tensor), _map_leaves(example_of, leaf.box))
    if isinstance(leaf, Tensor):
        shape, strides, offset = _map_leaves(example_of, (leaf.shape, leaf.strides, leaf.offset))
        return replace(leaf, shape=shape, strides=strides, offset=offset)
    return example_of(leaf)


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    return getattr(tree, "_make", tuple)([_map_leaves(function, member) for member in tree])


@cache
def _one_per_sm(binary: Binary, card: Card) -> Binary:
    """The kernel with over half of a multiprocessor's shared memory, so that two blocks never share one."""
    return replace(binary, shared_bytes=max(binary.shared_bytes, card.shared_bytes // 2 + 1024))
