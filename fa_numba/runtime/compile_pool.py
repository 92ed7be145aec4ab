"""Compiles many GPU kernels in the background, each in a process of its own, on all cores."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from fa_numba.runtime import cache_files, kernel_cache
from fa_numba.runtime.compile_log import show_progress
from fa_numba.runtime.cores import try_thread, usable_cores
from fa_numba.runtime.helper_process import find_python
from fa_numba.runtime.program import Launch


class CompilePool:
    """A `with` block that ends once its kernels are on disk. A call that needs one sooner waits on its lock file."""

    def __init__(self) -> None:
        self._files: set[Path] = set()  # that the cache lacked
        self._threads: list[threading.Thread] = []
        self._errors: list[BaseException] = []
        self._cores, self._lock = threading.Semaphore(usable_cores()), threading.Lock()
        self._done, self._is_open = 0, True

    def __enter__(self) -> Self:
        return self

    def add(self, kernels: Iterable[Launch], capability: tuple[int, int]) -> None:
        for kernel in kernels:
            with self._lock:
                if (file := kernel_cache.file_of(kernel, capability)) in self._files or cache_files.read(file):
                    continue
                self._files.add(file)
            if thread := try_thread(self._compile, kernel, capability):
                self._threads.append(thread)
            else:
                self._compile(kernel, capability)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if not error:
                self._finish()
        finally:
            self._is_open = False
            if self._done:
                show_progress(self._done, len(self._files), is_last=True)

    def _finish(self) -> None:
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
        if not all(map(os.path.exists, self._files)):
            problem = f"the kernels could not be saved in {cache_files.folder()}, so other processes will compile them"
            warnings.warn(f"{problem}; set FA_NUMBA_CACHE_DIR to a folder that you can write", RuntimeWarning, 5)

    def _compile(self, kernel: Launch, capability: tuple[int, int]) -> None:
        with self._cores:
            if self._errors or not self._is_open:
                return
            try:
                kernel_cache.binary_for(kernel.spec, kernel.arguments, capability, in_helper=bool(find_python()))
            except BaseException as error:
                self._errors.append(error)
        with self._lock:
            if self._is_open and not self._errors:
                self._done += 1
                show_progress(self._done, len(self._files))
