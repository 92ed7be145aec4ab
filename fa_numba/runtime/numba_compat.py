"""What the compiler needs from the internals of numba-cuda 0.30."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from numba.cuda import compiler, dispatcher
from numba.cuda.core.compiler_lock import global_compiler_lock


@contextmanager
def compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    """Takes Numba's lock, and makes two repairs that last as long."""
    with global_compiler_lock, ExitStack() as repairs:
        if not hasattr(np, "row_stack"):  # gone from NumPy 2.5, but named when Numba's CUDA target loads
            repairs.enter_context(mock.patch.object(np, "row_stack", lambda arrays: np.vstack(arrays), create=True))
        # A device function asks the driver for the current GPU, even when the kernel's target is given.
        target = SimpleNamespace(compute_capability=capability)
        repairs.enter_context(mock.patch.object(dispatcher, "get_current_device", lambda: target))
        yield


def lower(function: Any, types: tuple[Any, ...], target: tuple[Any, ...], bounds: tuple[int, int]) -> Callable[[], str]:
    """The half of `cuda.compile_ptx` that needs Numba's lock. The returned function runs NVVM, which does not."""
    library, _ = compiler._compile_pyfunc_with_fixup(
        function, types, device=False, cc=target, abi="numba", launch_bounds=bounds
    )
    library.get_llvm_str()  # prints and keeps the IR, parts of which other kernels share
    return lambda: library.get_asm_str(target)
