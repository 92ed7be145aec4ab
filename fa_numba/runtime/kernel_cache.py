"""Compiled kernels, kept in memory and on disk. A disk error or a damaged entry only causes a recompile."""

from __future__ import annotations

import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fa_numba.runtime.arguments import signature
from fa_numba.runtime.cache_files import Entry, folder, path_of, read, write
from fa_numba.runtime.compile_log import compiling
from fa_numba.runtime.device import Binary
from fa_numba.runtime.fingerprint import GPU_COMPILER, fingerprint, is_unchanged
from fa_numba.runtime.helper_process import can_start_helper, compiling_elsewhere
from fa_numba.runtime.program import KernelSpec, Launch
from fa_numba.runtime.toolkit import check_compiles_for, find_nvvm

SUFFIX = ".kernel"
_LOCK_TIMEOUT = 30.0  # seconds spent waiting for another process to compile the same kernel

_in_memory: dict[str, Binary] = {}


def fetch_all(kernels: Sequence[Launch], capability: tuple[int, int]) -> None:
    """Brings kernels into memory. Numba takes one at a time, while NVVM and ptxas finish the earlier ones."""
    wanted = {_identity(kernel.spec, kernel.arguments, capability): kernel for kernel in kernels}
    # Main kernels have the most arguments. They go first, so that little is left to do when Numba is done.
    missing = [wanted[identity] for identity in sorted(wanted, key=len, reverse=True) if identity not in _in_memory]
    paths = [path_of(_disk_identity(kernel.spec, kernel.arguments, capability), SUFFIX) for kernel in missing]
    new = [kernel for kernel, path in zip(missing, paths, strict=True) if not os.path.exists(path)]
    futures = []
    with _collector_paused(), ExitStack() as stack:
        if len(new) > 1 and can_start_helper():  # this process asks for that kernel last, and waits for its lock
            stack.enter_context(compiling(f"{new[1].spec.builder} in a second process", folder()))
            stack.enter_context(compiling_elsewhere(new[1].spec, new[1].arguments, capability))
            missing.sort(key=lambda kernel: kernel is new[1])
        threads = stack.enter_context(ThreadPoolExecutor(thread_name_prefix="fa_numba compiler"))
        for kernel in missing:
            lowered = threading.Event()
            futures.append(threads.submit(binary_for, kernel.spec, kernel.arguments, capability, lowered=lowered))
            futures[-1].add_done_callback(lambda _, lowered=lowered: lowered.set())  # type: ignore[misc]
            lowered.wait()
    for future in futures:
        future.result()


def binary_for(
    spec: KernelSpec,
    arguments: tuple[Any, ...],
    capability: tuple[int, int],
    *,
    recompile: bool = False,
    lowered: threading.Event | None = None,
) -> Binary:
    """The kernel for the types of `arguments`. `recompile` replaces what the cache holds.

    A compile sets `lowered` once it has no more use for Numba.
    """
    identity = _identity(spec, arguments, capability)
    if not recompile and identity in _in_memory:
        return _in_memory[identity]

    def compiled() -> Entry:
        fields = asdict(_compile(spec, arguments, capability, lowered or threading.Event()))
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


def _compile(
    spec: KernelSpec, arguments: tuple[Any, ...], capability: tuple[int, int], lowered: threading.Event
) -> Binary:
    find_nvvm()  # Numba's own complaints do not say what to install
    check_compiles_for(capability)
    with _collector_paused():
        from fa_numba.runtime.compiler import compile_kernel  # imports Numba, which takes a second

        return compile_kernel(spec, arguments, capability, lowered.set)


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
    lock = path.with_suffix(".lock")
    with ExitStack() as cleanup:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            _acquire(cleanup.enter_context(lock.open("a")).fileno())
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def _acquire(descriptor: int) -> None:
    """Takes a file lock, or gives up after a time. The system releases it when the file or the process closes."""
    if sys.platform != "win32":
        import fcntl

        deadline = time.monotonic() + _LOCK_TIMEOUT
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.05)
