"""`fa-numba demo`: both passes on the best device present, beside plain attention."""

from __future__ import annotations

import time
import tracemalloc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import typer
from rich.console import Console
from rich.table import Table

import fa_numba
from fa_numba.cli import plain
from fa_numba.cli.simulating.sweep import demo_sweep
from fa_numba.runtime.toolkit import MissingCudaError, find_nvvm, find_ptxas, import_cupy

Arrays = tuple[Any, ...]


class _Cpu:
    xp: Any = np
    dtypes: tuple[str, ...] = ("float32",)
    shape, repeats = (4, 2048, 64), 5  # heads, tokens, features

    def download(self, array: Any) -> np.ndarray:
        return array

    def synchronize(self) -> None:
        """NumPy has finished when it returns."""

    def peak_bytes(self, run: Callable[[], Any]) -> int:
        tracemalloc.start()
        try:
            run()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


class _Gpu:
    dtypes, shape, repeats = ("float16", "float32"), (8, 4096, 128), 10

    def __init__(self) -> None:
        self.xp: Any = import_cupy()
        find_nvvm(), find_ptxas()
        from fa_numba.runtime.driver import gpu_count  # it needs the CUDA packages

        gpu_count()

    def download(self, array: Any) -> np.ndarray:
        return array.get()

    def synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    def peak_bytes(self, run: Callable[[], Any]) -> int:
        pool = self.xp.cuda.MemoryPool()
        with self.xp.cuda.using_allocator(pool.malloc):
            run()
        self.synchronize()
        return pool.total_bytes()


class _Measurement(NamedTuple):
    error: float
    seconds: float
    peak_bytes: int


def demo() -> None:
    """Run attention forward and backward on the best device present, beside plain attention."""
    machine: _Cpu | _Gpu
    try:
        machine = _Gpu()
    except MissingCudaError:
        machine = _Cpu()
        typer.echo("No GPU is ready, so this runs on the CPU. `fa-numba doctor` says why.")
    for dtype in machine.dtypes:
        _compare(machine, dtype)
    demo_sweep()


def _compare(machine: _Cpu | _Gpu, dtype: str) -> None:
    host = np.random.default_rng(0).standard_normal((4, *machine.shape), np.float32).astype(dtype)
    dout, q, k, v = map(machine.xp.asarray, host)
    plan = fa_numba.explain(q, k, v, layout="hsd")
    heads, tokens, d = machine.shape
    typer.echo(f"{heads} heads x {tokens} tokens x {d} features in {dtype}: {plan.backend} on {plan.device}")

    first_head = host[:, 0]
    exact = {
        "forward": (fa_numba.reference.attention(*first_head[1:]),),
        "backward": tuple(fa_numba.reference.attention_backward(*first_head)),
    }
    out, lse = fa_numba.attention(q, k, v, layout="hsd", return_lse=True)
    contenders: dict[tuple[str, str], Callable[[], Arrays]] = {
        ("forward", "fa-numba"): lambda: (fa_numba.attention(q, k, v, layout="hsd"),),
        ("backward", "fa-numba"): lambda: tuple(fa_numba.attention_backward(dout, q, k, v, out, lse, layout="hsd")),
    }
    try:
        saved = plain.forward(machine.xp, q, k, v)
    except ImportError:  # CuPy loads cuBLAS at its first matmul
        typer.echo("Plain attention is left out, as it needs cuBLAS: `pip install 'cuda-toolkit[cublas]'`.")
    else:
        contenders["forward", "plain"] = lambda: plain.forward(machine.xp, q, k, v)[:1]
        contenders["backward", "plain"] = lambda: plain.backward(dout, q, k, v, *saved)

    table = Table("pass", "attention", "error", "time", "TFLOP/s", "memory")
    table.caption = "Error: largest, against float64, in the first head. Memory: the peak beyond the inputs."
    measured = {label: _measure(machine, run, exact[label[0]]) for label, run in contenders.items()}
    for direction, name in sorted(measured, key=lambda label: label[0] == "backward"):
        error, seconds, peak = measured[direction, name]
        rate = getattr(plan, direction).flops / seconds / 1e12
        table.add_row(direction, name, f"{error:.1e}", f"{seconds * 1e3:.3f} ms", f"{rate:.3g}", f"{peak / 1e6:.1f} MB")
    Console().print(table)
    if theirs := measured.get(("forward", "plain")):
        ours = measured["forward", "fa-numba"]
        speed, memory = theirs.seconds / ours.seconds, theirs.peak_bytes / ours.peak_bytes
        typer.echo(
            f"The forward pass runs at {speed:.1f} times plain attention's speed, in 1/{memory:.0f} of its memory."
        )


def _measure(machine: _Cpu | _Gpu, run: Callable[[], Arrays], exact: Arrays) -> _Measurement:
    errors = [np.abs(machine.download(found)[0] - wanted).max() for found, wanted in zip(run(), exact, strict=True)]
    start = time.perf_counter()  # the run above compiled the kernels, and its download waited for them
    for _ in range(machine.repeats):
        run()
    machine.synchronize()
    return _Measurement(np.max(errors), (time.perf_counter() - start) / machine.repeats, machine.peak_bytes(run))
