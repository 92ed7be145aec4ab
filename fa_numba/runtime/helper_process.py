"""Compiles one kernel into the disk cache from a second process, since Numba can use only one core in each."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_LEAST_CORES = 4
_PROGRAM = (
    "import pickle, sys; from fa_numba.runtime.kernel_cache import binary_for as f; f(*pickle.load(sys.stdin.buffer))"
)


def can_start_helper() -> bool:
    """Whether there are cores to spare, and a Python to start. In a frozen program, `sys.executable` is the program."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return cores >= _LEAST_CORES and bool(sys.executable) and not getattr(sys, "frozen", False)


@contextmanager
def compiling_elsewhere(*arguments: Any) -> Iterator[None]:
    """Runs `binary_for(*arguments)` in a process that ends with the block. Its failure only costs time."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    quiet = subprocess.DEVNULL
    with ExitStack() as cleanup:
        with suppress(OSError, pickle.PicklingError, AttributeError):  # the last is how a local class fails to pickle
            task, command = pickle.dumps(arguments), [sys.executable, "-P", "-c", _PROGRAM]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=environment)
            cleanup.enter_context(child)
            cleanup.callback(child.kill)
            with child.stdin as pipe:  # type: ignore[union-attr]
                pipe.write(task)
        yield
