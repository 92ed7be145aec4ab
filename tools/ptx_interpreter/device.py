"""The interpreter as a `Device`."""

from __future__ import annotations

import ctypes
import math
import random
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fa_numba.runtime.device import DEVICE_OF, Binary, Card, Description
from fa_numba.runtime.mistakes import MistakeWord
from fa_numba.runtime.tensor import ALIGNMENT, TensorMap
from tools.ptx_interpreter import tensor_maps
from tools.ptx_interpreter.memory import PARAMETERS, Buffer, GlobalMemory, Heap, Launch
from tools.ptx_interpreter.program import load_program
from tools.ptx_interpreter.registers import WARP
from tools.ptx_interpreter.scheduler import run_grid
from tools.simple_device import SimpleDevice

HOPPER = Card("Interpreted sm_90", (9, 0), multiprocessors=2, shared_bytes=232448)


class InterpretedArray:
    """An array on an `InterpretedDevice`. `host` is a NumPy view of its memory, `offset` bytes into `buffer`."""

    def __init__(self, device: InterpretedDevice, buffer: Buffer, offset: int, host: np.ndarray):
        self.device, self.buffer, self.address, self.host = device, buffer, buffer.address + offset, host
        self.shape, self.strides, self.dtype, self.ndim = host.shape, host.strides, host.dtype, host.ndim

    def __repr__(self) -> str:
        return f"InterpretedArray(shape={self.shape}, strides={self.strides}, dtype={self.dtype})"


DEVICE_OF[InterpretedArray] = lambda array: array.device


class InterpretedDevice(SimpleDevice):
    """Runs PTX on the CPU, in an order that `seed` decides. `launches` records what each launch did.

    A kernel is taken never to end when some warps of a block have run `step_limit` steps.
    """

    def __init__(self, card: Card = HOPPER, seed: int = 0, step_limit: int = 3_000_000):
        super().__init__()
        self.card, self.step_limit = card, step_limit
        self.launches: list[Launch] = []
        self._heap, self._rng = Heap(), random.Random(seed)
        self._word = self.upload(np.zeros(1, np.uint64))
        self.mistakes = MistakeWord(self._word.address, ctypes.c_uint64.from_buffer(self._word.host))

    def describe(self, array: InterpretedArray) -> tuple[int, Description]:
        return array.address, (array.shape, array.strides, array.dtype, array.address % ALIGNMENT)

    def empty(
        self, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] = ()
    ) -> tuple[InterpretedArray, int]:
        """Every byte is 0xFF, which is NaN in every float format."""
        buffer = self._heap.allocate(math.prod(shape) * np.dtype(dtype).itemsize)
        return InterpretedArray(self, buffer, 0, np.ndarray(shape, dtype, buffer.storage)), buffer.address

    def allocate(self, nbytes: int) -> tuple[InterpretedArray, int]:
        return self.empty((nbytes,), np.dtype(np.uint8))

    def upload(self, array: np.ndarray) -> InterpretedArray:
        copy, _ = self.empty(array.shape, array.dtype)
        copy.host[...] = array
        return copy

    def mirror(self, view: np.ndarray) -> InterpretedArray:
        """An array with the view's strides and misalignment, over a copy of all the memory that it is a view of."""
        if not view.size:
            return self.upload(view)
        base = owner = view
        while (owner := getattr(owner, "base", None)) is not None:
            base = owner if isinstance(owner, np.ndarray) else base
        start, stop = byte_bounds(base)
        buffer, offset = self._heap.allocate(stop - start, start % 256), view.ctypes.data - start
        np.ndarray(base.shape, base.dtype, buffer.bytes, base.ctypes.data - start, base.strides)[...] = base
        host = np.ndarray(view.shape, view.dtype, buffer.bytes, offset, view.strides)
        return InterpretedArray(self, buffer, offset, host)

    def download(self, array: InterpretedArray) -> np.ndarray:
        return array.host.copy()

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        return tensor_maps.encode(tensor_map, address)

    def prepare(self, binary: Binary, blocks: int, parameters: Sequence[bytes]) -> Callable[[], None]:
        program = load_program(binary.ptx, binary.name)
        places = program.ranges["param"]
        if (given := [len(parameter) for parameter in parameters]) != (sizes := [len(place) for place in places]):
            raise ValueError(f"{binary.name} takes parameters of {sizes} bytes, not {given}")
        if not 1 <= blocks < 2**31 or binary.threads not in range(WARP, 1025, WARP):
            raise ValueError(f"{binary.name} cannot be launched as {blocks} blocks of {binary.threads} threads")
        shared_bytes = binary.shared_bytes + sum(map(len, program.ranges["shared"]))
        if shared_bytes > self.card.shared_bytes:
            raise ValueError(f"{binary.name} needs {shared_bytes} bytes of shared memory, more than {self.card} has")
        packed = b""
        for place, parameter in zip(places, parameters, strict=True):
            packed = packed.ljust(place.start - PARAMETERS, b"\xff") + bytes(parameter)

        def launch() -> None:
            self.launches.append(record := Launch(binary.name, blocks))
            memory = GlobalMemory(self._heap, packed, program.constants, record)
            run_grid(program, binary.threads, binary.shared_bytes, memory, self._rng, self.step_limit, binary.uses_pdl)

        return launch
