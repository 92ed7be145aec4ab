"""Time the grid inside `jax.jit`, beside JAX's cuDNN attention: `python -m analysis.jax_benchmark`.

It needs a GPU, JAX and PyTorch.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer

from analysis import benchmark_report
from analysis.peers import LARGEST_ERROR
from analysis.timing import milliseconds
from analysis.workloads import CUDNN, OURS, Workload, grid
from fa_numba.integrations.jax import dot_product_attention

FUNCTIONS: dict[str, Callable[..., Any]] = {
    OURS: dot_product_attention,
    CUDNN: functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
}
_UNTUNED = {"xla_gpu_enable_triton_gemm": False}  # tuning the check's matmuls would take minutes
Passes = dict[str, Callable[[], Any]]


def random_data(work: Workload) -> list[jax.Array]:
    """q, k, v and dout."""
    shapes = work.shapes().values()
    return [jax.random.normal(jax.random.key(n), shape, work.dtype) for n, shape in enumerate(shapes)]


def passes_of(function: Callable[..., Any], work: Workload, data: list[jax.Array]) -> Passes:
    """Each pass of a training step as a program of its own. The forward one also computes the LSE."""
    *inputs, dout = data
    attend = functools.partial(function, is_causal=work.causal)
    forward = jax.jit(lambda *inputs: jax.vjp(attend, *inputs)[0])
    backward = jax.jit(lambda pullback, dout: pullback(dout))
    _, pullback = jax.vjp(jax.jit(attend), *inputs)
    passes = {"forward": lambda: forward(*inputs), "backward": lambda: backward(pullback, dout)}
    jax.block_until_ready([run() for run in passes.values()])
    return passes


def contenders(work: Workload, data: list[jax.Array]) -> tuple[dict[str, Passes], dict[str, str]]:
    """Those that can run, and why cuDNN cannot."""
    ours = {OURS: passes_of(FUNCTIONS[OURS], work, data)}
    try:
        return ours | {CUDNN: passes_of(FUNCTIONS[CUDNN], work, data)}, {}
    except (NotImplementedError, ValueError, RuntimeError) as error:
        return ours, {CUDNN: str(error).partition("\n")[0]}


def errors(work: Workload) -> list[float]:
    """The relative errors of out, dq, dk and dv against plain attention in float32, on one head of one sequence."""

    def part(array: jax.Array) -> jax.Array:
        return array[0, :, :1].astype(jnp.float32)

    def plain(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """A thousand queries at a time, so that the scores of several processes fit in memory."""

        @jax.checkpoint
        def row(position: jax.Array) -> jax.Array:
            mask = jnp.arange(work.n) <= position if work.causal else None
            return jax.nn.dot_product_attention(q[position][None], k, v, mask=mask)[0]

        return jax.lax.map(row, jnp.arange(work.n), batch_size=1024)

    @functools.partial(jax.jit, compiler_options=_UNTUNED)
    def relative_errors(data: list[jax.Array], results: list[jax.Array]) -> list[jax.Array]:
        *inputs, dout = map(part, data)
        out, pullback = jax.vjp(plain, *inputs)
        pairs = zip(map(part, results), (out, *pullback(dout)), strict=True)
        return [jnp.linalg.vector_norm(result - exact) / jnp.linalg.vector_norm(exact) for result, exact in pairs]

    ours = contenders(work, data := random_data(work))[0][OURS]
    results = [ours["forward"](), *ours["backward"]()]
    with jax.default_matmul_precision("highest"):
        return [*map(float, relative_errors(data, results))]


def time_turn(run: Callable[[], Any], repeats: int) -> float:
    """By the host's clock, since XLA's stream is its own. So one dispatch and one wait count in each turn."""
    jax.block_until_ready(run())
    start = time.perf_counter()
    for _ in range(repeats - 1):
        run()
    jax.block_until_ready(run())
    return (time.perf_counter() - start) * 1e3 / repeats


def measure(work: Workload, rounds: int) -> dict[str, Any]:
    runners, refused = contenders(work, random_data(work))
    row: dict[str, Any] = {"name": work.name, "peers": [CUDNN], "refused": refused}
    for direction in ("forward", "backward"):
        times = milliseconds({name: passes[direction] for name, passes in runners.items()}, rounds, time_turn)
        row[direction] = {name: work.flops(backward=direction == "backward") / ms / 1e9 for name, ms in times.items()}
    return row


def main(
    only: Annotated[str, typer.Option(help="Run the workloads whose name has this in it.")] = "", rounds: int = 3
) -> None:
    if not (workloads := [work for work in grid() if only in work.name]):
        raise typer.BadParameter(f"the grid has no workload with {only!r} in its name")
    with tempfile.TemporaryDirectory() as cache:
        # The checks run in parallel processes, which share the card and fill the disk caches.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        with ProcessPoolExecutor(None, multiprocessing.get_context("spawn"), _use_cache, (cache,)) as pool:
            found = list(pool.map(errors, workloads))
        _use_cache(cache)
        rows = [measure(work, rounds) | {"errors": own} for work, own in zip(workloads, found, strict=True)]
    print(benchmark_report.table({"setup": f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", "rows": rows}))
    if not np.max(found) <= LARGEST_ERROR:
        raise SystemExit(f"a result is wrong: its relative error is {np.max(found):.2g}")


def _use_cache(folder: str) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


if __name__ == "__main__":
    typer.run(main)
