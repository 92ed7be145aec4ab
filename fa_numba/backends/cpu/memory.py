"""From a plan's tensors to one call's NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fa_numba.runtime.tensor import Late, Tensor


class Memory(dict[str, Any]):
    """What a call binds to each name."""

    def view(self, tensor: Tensor) -> np.ndarray:
        return as_strided(self[tensor.buffer], tensor.shape, tensor.strides)

    def seed(self, seed: Late | Tensor) -> int:
        return self[seed.name] if isinstance(seed, Late) else int(self.view(seed)[0]) % 2**64
