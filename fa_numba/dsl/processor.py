"""The CPU that kernels are compiled for, and LLVM's steps from IR to a function's address. This file needs no Numba."""

from __future__ import annotations

import os
import threading
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding

_engines: list[Any] = []  # each owns the memory of one loaded kernel
llvm_lock = threading.Lock()  # `fork` waits for it


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def register_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def vector_bytes(self) -> int:
        """A kernel's vector is two registers, or four of NEON's 32 narrow ones."""
        return self.register_bytes * (4 if self.is_arm else 2)

    @property
    def matmul_rows(self) -> int:
        """The vectors of sums that a matmul keeps in registers: 16 of AVX-512's 32, 24 of NEON's, or 12 of 16."""
        return 8 if self.has("avx512f") else 6


@cache
def processor() -> Processor:
    """This machine's, unless Numba's `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` describe another."""
    name = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if name == "generic" else binding.get_host_cpu_features().flatten()
    return Processor(binding.get_process_triple(), name, features)


def object_code(llvm_ir: str, entry: str, target: Processor) -> bytes:
    """Optimise a module as a whole, and compile it to an object file that exports only `entry`."""
    machine, module = _machine(target), binding.parse_assembly(llvm_ir)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != entry:
            symbol.linkage = "internal"
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = True
    options.loop_unrolling = options.loop_interleaving = False  # they gain nothing here, and take long to compile
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


def load(code: bytes, entry: str) -> int:
    """The address of a function in an object file, which stays in memory until the process ends."""
    with llvm_lock:
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(processor()))
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address(entry)


def _machine(target: Processor) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    relocation = "static" if target.triple.startswith("x86") else "default"  # as Numba chooses for its own code
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.name, target.features, opt=2, reloc=relocation, codemodel="jitdefault", jit=True
    )


if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM halfway through a load
    os.register_at_fork(before=llvm_lock.acquire, after_in_parent=llvm_lock.release, after_in_child=llvm_lock.release)
