"""Compiles a small function of LLVM IR for this process, as quickly as LLVM can. This file needs no Numba."""

from __future__ import annotations

import ctypes
from functools import lru_cache
from typing import Any

from llvmlite import binding


@lru_cache(maxsize=64)
def compiled(llvm_ir: str, entry: str) -> Any:
    """A ctypes function that returns an int. It owns its machine code, and releases the GIL while it runs."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(opt=0, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(llvm_ir), machine)
    engine.finalize_object()
    function: Any = ctypes.CFUNCTYPE(ctypes.c_int)(engine.get_function_address(entry))
    function.engine = engine
    return function
