"""From a CPU kernel's name to its address: in memory, from the disk cache, or by compiling it."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from typing import Any

from fa_numba.dsl.processor import Processor, llvm_lock, load, processor
from fa_numba.runtime import kernel_cache
from fa_numba.runtime.fingerprint import source_digests
from fa_numba.runtime.program import KernelSpec

_COMPILER = "fa_numba.runtime.cpu.compiler"
_addresses: dict[tuple[KernelSpec, Any], int] = {}


def address_of(spec: KernelSpec, outline: Any) -> int:
    """The kernel for arguments of these types."""
    if (address := _addresses.get((spec, outline))) is None:
        versions = sys.version_info[:2], metadata.version("numba"), metadata.version("llvmlite")
        with llvm_lock:  # Python 3.11's `ast` is not safe between threads either
            identity = repr((spec, outline, processor(), versions, source_digests(spec.builder, _COMPILER)))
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

    waiting = [threading.Thread(target=fetch, args=each, daemon=True) for each in set(kernels) - _addresses.keys()]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in waiting:
            step(thread)


def compiled(spec: KernelSpec, outline: Any, target: Processor) -> tuple[str, bytes]:
    """The entry's symbol and the object file."""
    # Numba's settings are for the caller's own functions. `target` already holds those that name a processor.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    child = subprocess.run(
        [sys.executable, "-P", "-m", _COMPILER],
        input=pickle.dumps((spec, outline, target)),
        capture_output=True,
        env=environment,
    )
    if child.returncode:
        raise RuntimeError(f"compiling {spec.builder} for the CPU failed:\n{child.stderr.decode(errors='replace')}")
    symbol, _, code = child.stdout.partition(b"\0")
    return json.loads(symbol), code
