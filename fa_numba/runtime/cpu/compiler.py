"""Python to an object file with Numba. This runs as a child process, and reads its request from standard input.

There Numba can skip its own optimisation of each small function, which is most of its time, without changing a setting
of the caller's. The caller never loads Numba, and stays free to fork or be interrupted.
"""

from __future__ import annotations

import gc
import json
import pickle
import pkgutil
import sys
from typing import Any

from fa_numba.dsl import target
from fa_numba.dsl.processor import Processor, object_code
from fa_numba.runtime.program import KernelSpec


def compile_kernel(spec: KernelSpec, outline: Any, processor: Processor) -> tuple[str, bytes]:
    """The entry's symbol and the object file. A builder takes the kernel function that unpacks the arguments."""
    target.cpu = processor
    from fa_numba.dsl.entries import llvm_ir_of, unpacker

    llvm_ir, symbol = llvm_ir_of(pkgutil.resolve_name(spec.builder)(unpacker(outline), *spec.settings))
    return symbol, object_code(llvm_ir, symbol, processor)


if __name__ == "__main__":
    gc.disable()  # Numba keeps nearly all that it makes
    symbol, code = compile_kernel(*pickle.load(sys.stdin.buffer))
    sys.stdout.buffer.write(json.dumps(symbol).encode() + b"\0" + code)
