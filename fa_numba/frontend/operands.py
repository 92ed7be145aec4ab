"""A call's arguments and results as planning sees them: with shapes, strides and types, but no addresses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fa_numba.frontend.binding import HOST, Signature
from fa_numba.frontend.options import SETTINGS
from fa_numba.runtime.tensor import RuntimeScalar, Tensor


class Operands:
    def __init__(self, device: Any, signature: Signature):
        self.device = device
        self.settings: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self.seed: RuntimeScalar | Tensor | None = None
        self.names: list[str] = []  # of the values that a call binds: its own, and then the results' addresses
        self.results: list[Tensor] = []
        for name, known in signature:
            if name in SETTINGS or name == "block_size":
                self.settings[name] = known
                continue
            self.names.append(name)
            if known is not None:
                shape, strides, dtype, misalignment = known
                self.tensors[name] = self._readable(Tensor(name, dtype, shape, strides, misalignment))
            if name == "seed":
                self.seed = self.tensors.get(name, RuntimeScalar(name))

    def result(self, name: str, dtype: np.dtype, shape: Sequence[int]) -> Tensor:
        """A compact array that each call allocates and returns."""
        self.names.append(name)
        self.results.append(tensor := Tensor.compact(name, dtype, shape))
        return tensor

    def _readable(self, tensor: Tensor) -> Tensor:
        steps = [stride for extent, stride in zip(tensor.shape, tensor.strides, strict=True) if extent > 1]
        width = tensor.dtype.itemsize
        if self.device is not HOST and tensor.size and any(step % width for step in (tensor.misalignment, *steps)):
            raise ValueError(
                f"{tensor.buffer} has elements that do not start at multiples of their {width} bytes "
                f"(strides {tensor.strides}), which a GPU cannot read; pass an ordinary array or a slice of one"
            )
        return tensor
