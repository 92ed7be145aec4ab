"""Two repairs that numba-cuda 0.30 needs, in force only while a kernel compiles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
from numba.cuda import dispatcher
from numba.cuda.core.compiler_lock import global_compiler_lock


@contextmanager
def compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    with global_compiler_lock, ExitStack() as repairs:
        if not hasattr(np, "row_stack"):  # gone from NumPy 2.5, but named when Numba's CUDA target loads
            repairs.enter_context(mock.patch.object(np, "row_stack", lambda arrays: np.vstack(arrays), create=True))
        # A device function asks the driver for the current GPU, even when the kernel's target is given.
        target = SimpleNamespace(compute_capability=capability)
        repairs.enter_context(mock.patch.object(dispatcher, "get_current_device", lambda: target))
        yield
