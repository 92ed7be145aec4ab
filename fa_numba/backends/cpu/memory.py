"""From a plan's tensors to one call's NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fa_numba.runtime.tensor import RuntimeScalar, Tensor


class Memory(dict[str, Any]):
    """What a call binds to each name."""

    def __init__(self, values: Iterable[tuple[str, Any]]):
        super().__init__(values)
        self._views: dict[Tensor, np.ndarray] = {}  # making one takes as long as a short sequence's arithmetic

    def view(self, tensor: Tensor) -> np.ndarray:
        if (view := self._views.get(tensor)) is None:
            view = self._views[tensor] = as_strided(self[tensor.buffer], tensor.shape, tensor.strides)
        return view

    def seed(self, seed: RuntimeScalar | Tensor) -> int:
        return self[seed.name] if isinstance(seed, RuntimeScalar) else int(self.view(seed)[0]) % 2**64
