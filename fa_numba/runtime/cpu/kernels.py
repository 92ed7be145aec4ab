"""From a CPU kernel's name to its address: in memory, from the disk cache, or by compiling it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from fa_numba.dsl.processor import Processor, llvm_lock, load, processor
from fa_numba.runtime import kernel_cache
from fa_numba.runtime.cores import try_thread
from fa_numba.runtime.fingerprint import source_fingerprint
from fa_numba.runtime.helper_process import call_in_helper
from fa_numba.runtime.program import KernelSpec

_COMPILER = "fa_numba.runtime.cpu.compiler"
_addresses: dict[tuple[KernelSpec, Any], int] = {}


def address_of(spec: KernelSpec, outline: Any) -> int:
    """The kernel for arguments of these types."""
    if (address := _addresses.get((spec, outline))) is None:
        with llvm_lock:  # Python 3.11's `ast` is not safe between threads either
            identity = repr((spec, outline, processor(), source_fingerprint(spec.builder, _COMPILER)))
        symbol, code = kernel_cache.stored(
            identity, spec.builder, _COMPILER, lambda: compiled(spec, outline, processor())
        )
        address = _addresses[spec, outline] = load(code, symbol)
    return address


def prepare(kernels: Iterable[tuple[KernelSpec, Any]]) -> None:
    """Compile or load several kernels at once. An error is left for `address_of` to meet again."""

    def fetch(spec: KernelSpec, outline: Any) -> None:
        with suppress(RuntimeError):
            address_of(spec, outline)

    for thread in [try_thread(fetch, *each) for each in set(kernels) - _addresses.keys()]:
        if thread:
            thread.join()


def compiled(spec: KernelSpec, outline: Any, target: Processor) -> tuple[str, bytes]:
    """The entry's symbol and the object file."""
    try:
        return call_in_helper(f"{_COMPILER}:compile_kernel", spec, outline, target)
    except OSError as error:
        raise RuntimeError(f"compiling {spec.builder} for the CPU failed:\n{error}") from None
