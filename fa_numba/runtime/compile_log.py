"""Reports compiles: each one to the logger "fa_numba", and to a terminal the first, and the progress of many."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_logger = logging.getLogger("fa_numba")
_notice = threading.Lock()  # taken for good by the first compile


@contextmanager
def compiling(kernel: str, cache: Path) -> Iterator[None]:
    if _notice.acquire(blocking=False) and _has_terminal():
        print(f"fa_numba: compiling kernels, for a few seconds. Later runs read them from {cache}", file=sys.stderr)
    start = time.perf_counter()
    yield
    _logger.info("compiled %s in %.1f s", kernel, time.perf_counter() - start)


def show_progress(done: int, total: int, *, is_last: bool = False) -> None:
    if _has_terminal():
        print(f"\rfa_numba: compiled {done} of {total} kernels", end="\n" * is_last, file=sys.stderr, flush=True)


def _has_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())
