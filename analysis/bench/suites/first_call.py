"""A process's first call. This module imports neither PyTorch nor Numba, since the timed processes import it."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import cupy

import fa_numba
from analysis.bench.cases import Case, Record


def first_call(kind: str) -> None:
    """Prints the seconds of a new process's first forward call or training step, once its arrays are on the GPU."""
    q = cupy.zeros((4, 2048, 16, _D), "float16")
    start = time.perf_counter()
    if kind == "forward":
        fa_numba.attention(q, q, q, causal=True)
    else:
        out, backward = fa_numba.attention_vjp(q, q, q, causal=True)
        backward(out)
    print(time.perf_counter() - start)


def _measure(kind: str, record: Record) -> None:
    command = [sys.executable, "-c", f"from {__name__} import first_call; first_call({kind!r})"]
    with tempfile.TemporaryDirectory() as cache:
        run = partial(subprocess.check_output, command, env=os.environ | {"FA_NUMBA_CACHE_DIR": cache}, text=True)
        record.add("First call, s", {"Empty kernel cache": float(run()), "From the disk cache": float(run())})


SUITES = {"first-call": [Case(kind.capitalize(), partial(_measure, kind)) for kind in ("forward", "training step")]}
