"""Python to an object file with Numba. This runs in a helper process.

There Numba can be set up for speed without touching the caller's own use of it. The caller never loads Numba, several
kernels can compile at once, and the caller stays free to fork or be interrupted.
"""

from __future__ import annotations

import os
import pkgutil
import sys
from typing import Any

from fa_numba.dsl import target
from fa_numba.dsl.processor import Processor, object_code
from fa_numba.runtime.program import KernelSpec


def compile_kernel(spec: KernelSpec, outline: Any, processor: Processor) -> tuple[str, bytes]:
    """The entry's symbol and the object file. A builder takes the kernel function that unpacks the arguments."""
    # Numba's settings are for the caller's own functions. `processor` already holds those that name one.
    for name in [name for name in os.environ if name.startswith("NUMBA_")]:
        del os.environ[name]
    sys.modules["scipy"] = None  # type: ignore[assignment]  # Numba would spend a tenth of its time on finding BLAS
    target.cpu = processor
    from fa_numba.dsl.entries import llvm_ir_of, unpacker

    llvm_ir, symbol = llvm_ir_of(pkgutil.resolve_name(spec.builder)(unpacker(outline), *spec.settings))
    return symbol, object_code(llvm_ir, symbol, processor)
