"""A program tied to a device: it loads the kernels, packs their parameters and launches them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from fa_numba.runtime.arguments import DESCRIPTOR_BYTES, as_scalar, leaves
from fa_numba.runtime.device import Binary, Card, Device, Launcher, RefusedBinaryError
from fa_numba.runtime.kernel_cache import binary_for, fetch_all
from fa_numba.runtime.program import WORKSPACE, Launch, Program
from fa_numba.runtime.symbolic import Apply, Symbol, Trace, example_of, map_leaves
from fa_numba.runtime.tensor import RuntimeScalar, Tensor, TensorMap

_KEPT_ADDRESSES = 128  # allocators hand out the same few addresses again and again


class Executable:
    """Launches a program, from any thread, on the addresses and run-time scalars that `names` lists.

    A program that was planned on symbols comes with their trace, and with `sizes`, the nested tuples that hold them.
    """

    def __init__(
        self, program: Program, device: Device, names: Sequence[str], trace: Trace | None = None, sizes: Any = ()
    ):
        self.program, self.device, self.names = program, device, tuple(names)
        self.kernels = [_without_symbols(launch) for launch in (*program.launches, *program.precompiled)]
        self._trace, self._sizes = trace or Trace(), sizes
        self._values = {name: self._trace.symbol(0) for name in (*names, WORKSPACE)}
        self._parameters = [_parameters_of(launch.arguments, self._values, device) for launch in program.launches]
        self._pack: Callable[[Any, tuple[int, ...]], Any] | None = None

    @property
    def is_loaded(self) -> bool:
        return self._pack is not None

    def __call__(self, values: tuple[int, ...]) -> None:
        """Runs a program that has no symbols on the current stream, with a workspace of its own."""
        _workspace, address = self.device.allocate(self.program.workspace_bytes)
        self.at(())((*values, address), self.device.current_stream())

    def at(self, sizes: Any) -> Callable[[tuple[int, ...], int], None]:
        """A function that launches at these sizes. It takes the values, with the workspace last, and a stream."""
        packed: dict[tuple[int, ...], Any] = {}

        def launch(values: tuple[int, ...], stream: int) -> None:
            if (launches := packed.get(values)) is None:
                if len(packed) >= _KEPT_ADDRESSES:
                    packed.clear()
                try:
                    launches = packed[values] = (self._pack or self._load())(sizes, values)
                except struct.error as error:
                    raise ValueError("this call has 2**31 or more tiles or sequences; split its batch") from error
            for launcher, blocks, parameters in launches:
                launcher(blocks, parameters, stream)

        return launch

    def _load(self) -> Callable[[Any, tuple[int, ...]], Any]:
        """Fetches the kernels, and generates the function that gives each one's launcher, grid and parameters."""
        fetch_all(self.kernels, self.device.card.capability)
        launches = tuple(
            (self._launcher(kernel, widths), launch.blocks, packed)
            for launch, kernel, (widths, packed) in zip(
                self.program.launches, self.kernels, self._parameters, strict=False
            )
        )
        self._pack = pack = self._trace.function((self._sizes, tuple(self._values.values())), launches)
        return pack

    def _launcher(self, kernel: Launch, widths: list[int], *, recompile: bool = False) -> Launcher:
        card = self.device.card
        binary = binary_for(kernel.spec, kernel.arguments, card.capability, recompile=recompile)
        try:
            return self.device.launcher(_one_per_sm(binary, card) if kernel.one_block_per_sm else binary, widths)
        except RefusedBinaryError:
            if recompile:
                raise
            return self._launcher(kernel, widths, recompile=True)


def _without_symbols(launch: Launch) -> Launch:
    """The launch as the compiler needs it. The settings pick the kernel, so any symbol among them is pinned."""
    spec = map_leaves(lambda leaf: leaf.pinned() if isinstance(leaf, Symbol) else leaf, launch.spec)
    arguments = map_leaves(_zero_for_number, launch.arguments)
    return Launch(spec, example_of(launch.blocks), arguments, bool(launch.one_block_per_sm))


def _zero_for_number(leaf: Any) -> Any:
    """Only a number's type picks the kernel."""
    leaf = example_of(leaf)
    return type(leaf)(0) if isinstance(leaf, int | float) else leaf


def _parameters_of(arguments: tuple[Any, ...], values: dict[str, Any], device: Device) -> tuple[list[int], Apply]:
    """The width in bytes of each parameter of a kernel's PTX entry, and the call that packs them all end to end."""
    fields: list[tuple[str, Any]] = []  # a format of `struct`, and a value
    tensor_maps: list[Apply] = []
    for leaf in leaves(arguments):
        match leaf:
            case None:
                fields.append(("8x", None))
            case Tensor():  # Numba's array: two unused pointers, size, item size, address, shape, strides
                fields += ("8x", None), ("8x", None), ("q", leaf.size), ("q", leaf.dtype.itemsize)
                fields.append(("Q", values[leaf.buffer] + leaf.offset))
                fields += (("q", number) for number in (*leaf.shape, *leaf.strides))
            case TensorMap(tensor, box):
                fields.append(("i", DESCRIPTOR_BYTES * len(tensor_maps)))
                layout = values[tensor.buffer] + tensor.offset, tensor.shape, tensor.strides
                tensor_maps.append(Apply(device.tensor_map_encoder(tensor.dtype, tuple(map(int, box))), layout))
            case RuntimeScalar(name):
                fields.append(("Q", values[name]))
            case _:
                fields.append((_format_of(as_scalar(_zero_for_number(leaf)).dtype), leaf))
    widths = [struct.calcsize(f"<{code}") for code, _ in fields]
    pack = struct.Struct("<" + "".join(code for code, _ in fields)).pack
    packed = Apply(pack, tuple(value for _, value in fields if value is not None))
    if not tensor_maps:
        return widths, packed
    return [*widths, DESCRIPTOR_BYTES * len(tensor_maps)], Apply(b"".join, ((packed, *tensor_maps),))


def _format_of(dtype: np.dtype) -> str:
    """NumPy's code, except that `struct` gives "l" four bytes."""
    return {"i8": "q", "u8": "Q"}.get(dtype.str[1:], dtype.char)


@cache
def _one_per_sm(binary: Binary, card: Card) -> Binary:
    """The kernel with over half of a multiprocessor's shared memory, so that two blocks never share one."""
    return replace(binary, shared_bytes=max(binary.shared_bytes, card.shared_bytes // 2 + 1024))
