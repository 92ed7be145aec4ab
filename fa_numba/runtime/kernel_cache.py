"""Compiled kernels, kept in memory and on disk. A disk error or a damaged entry only causes a recompile."""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fa_numba.runtime.arguments import signature
from fa_numba.runtime.cache_files import Entry, path_of, read, write
from fa_numba.runtime.compile_log import compiling
from fa_numba.runtime.cores import try_thread, usable_cores
from fa_numba.runtime.device import Binary
from fa_numba.runtime.fingerprint import GPU_COMPILER, fingerprint, is_unchanged
from fa_numba.runtime.helper_process import call_in_helper, find_python
from fa_numba.runtime.program import KernelSpec, Launch
from fa_numba.runtime.toolkit import check_compiles_for, find_nvvm

SUFFIX = ".kernel"
_LOCK_TIMEOUT = 30.0  # seconds spent waiting for another process to compile the same kernel
_CORES_FOR_A_HELPER = 4

_in_memory: dict[str, Binary] = {}

try:  # Numba imports this through SciPy, which Python refuses once the main thread has ended
    _can_import_numba = bool(importlib.import_module("concurrent.futures.thread"))
except RuntimeError:
    _can_import_numba = False


def fetch_all(kernels: Sequence[Launch], capability: tuple[int, int]) -> None:
    """Brings kernels into memory. Numba takes one at a time, while NVVM and ptxas finish the earlier ones."""
    wanted = {_identity(kernel.spec, kernel.arguments, capability): kernel for kernel in kernels}
    # Main kernels have the most arguments. They go first, so that little is left to do when Numba is done.
    missing = [wanted[identity] for identity in sorted(wanted, key=len, reverse=True) if identity not in _in_memory]
    new = [kernel for kernel in missing if not os.path.exists(file_of(kernel, capability))]
    elsewhere = new[1] if len(new) > 1 and can_start_helper() else None
    errors: list[BaseException] = []

    def fetch(kernel: Launch, lowered: threading.Event) -> None:
        try:
            binary_for(kernel.spec, kernel.arguments, capability, lowered=lowered, in_helper=kernel is elsewhere)
        except BaseException as error:
            errors.append(error)
        lowered.set()

    with _collector_paused(), ExitStack() as threads:
        for kernel in sorted(missing, key=lambda kernel: kernel is not elsewhere):
            if thread := try_thread(fetch, kernel, lowered := threading.Event()):
                threads.callback(thread.join)
                lowered.wait()
            else:
                binary_for(kernel.spec, kernel.arguments, capability)
    if errors:
        raise errors[0]


def file_of(kernel: Launch, capability: tuple[int, int]) -> Path:
    """Where the disk has a kernel, or will have it."""
    return path_of(_disk_identity(kernel.spec, kernel.arguments, capability), SUFFIX)


def can_start_helper() -> bool:
    """Whether a second process would save time. Numba can use only one core in each."""
    return usable_cores() >= _CORES_FOR_A_HELPER and find_python() is not None


def binary_for(
    spec: KernelSpec,
    arguments: tuple[Any, ...],
    capability: tuple[int, int],
    *,
    recompile: bool = False,
    lowered: threading.Event | None = None,
    in_helper: bool = False,
) -> Binary:
    """The kernel for the types of `arguments`. `recompile` replaces what the cache holds.

    A compile sets `lowered` once it has no more use for this process's Numba.
    """
    identity = _identity(spec, arguments, capability)
    if not recompile and identity in _in_memory:
        return _in_memory[identity]

    def compiled() -> Entry:
        compile_it = _compile if _can_import_numba and not in_helper else _compile_in_helper
        fields = asdict(compile_it(spec, arguments, capability, lowered))
        return fields, fields.pop("cubin")

    whole_identity = _disk_identity(spec, arguments, capability)
    fields, cubin = stored(whole_identity, spec.builder, GPU_COMPILER, compiled, recompile=recompile)
    _in_memory[identity] = binary = Binary(**fields, cubin=cubin)
    return binary


def stored(identity: str, builder: str, compiler: str, make: Callable[[], Entry], *, recompile: bool = False) -> Entry:
    """What the disk holds for `identity`, or else what `make` returns, which is then written there."""
    path = path_of(identity, SUFFIX)
    entry = None if recompile else read(path)
    if entry is None:
        with _compile_lock(path):
            entry = None if recompile else read(path)
            if entry is None:
                with compiling(builder, path.parent):
                    entry = make()
                if is_unchanged(builder, compiler):
                    write(path, entry)
    return entry


def _identity(spec: KernelSpec, arguments: tuple[Any, ...], capability: tuple[int, int]) -> str:
    return f"{spec!r} {signature(arguments)} {capability}"


def _disk_identity(spec: KernelSpec, arguments: tuple[Any, ...], capability: tuple[int, int]) -> str:
    return f"{_identity(spec, arguments, capability)} {fingerprint(spec.builder)}"


def _compile_in_helper(
    spec: KernelSpec, arguments: tuple[Any, ...], capability: tuple[int, int], lowered: threading.Event | None
) -> Binary:
    if lowered:
        lowered.set()
    try:
        return call_in_helper(f"{__name__}:_compile", spec, arguments, capability, None)
    except (OSError, pickle.PicklingError, AttributeError):  # the last is how a local class fails to pickle
        return _compile(spec, arguments, capability, None)


def _compile(
    spec: KernelSpec, arguments: tuple[Any, ...], capability: tuple[int, int], lowered: threading.Event | None
) -> Binary:
    find_nvvm()  # Numba's own complaints do not say what to install
    check_compiles_for(capability)
    with _collector_paused():
        from fa_numba.runtime.compiler import compile_kernel  # imports Numba, which takes a second

        return compile_kernel(spec, arguments, capability, lowered.set if lowered else lambda: None)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector. Numba keeps nearly all that it makes, so searching for cycles wastes time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def _compile_lock(path: Path) -> Iterator[None]:
    """Waits a while for whoever is compiling the same kernel. This only saves work, so it may fail."""
    from filelock import FileLock  # its import would double the time to load a kernel from disk

    lock = path.with_suffix(".lock")
    with ExitStack() as cleanup:
        with suppress(OSError, NotImplementedError):  # a timeout is an OSError. Some file systems have no locks
            path.parent.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(FileLock(lock, timeout=_LOCK_TIMEOUT))
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()
