"""The grid inside `jax.jit`, beside JAX's cuDNN attention."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from analysis.bench.cases import Case, Record
from analysis.bench.timing import Clock
from analysis.bench.workloads import CUDNN, OURS, Workload, grid
from fa_numba.integrations.jax import dot_product_attention

FUNCTIONS: dict[str, Callable[..., Any]] = {
    OURS: dot_product_attention,
    CUDNN: partial(jax.nn.dot_product_attention, implementation="cudnn"),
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
    attend = partial(function, is_causal=work.causal)
    forward = jax.jit(lambda *inputs: jax.vjp(attend, *inputs)[0])
    backward = jax.jit(lambda pullback, dout: pullback(dout))
    _, pullback = jax.vjp(jax.jit(attend), *inputs)
    passes = {"forward": lambda: forward(*inputs), "backward": lambda: backward(pullback, dout)}
    jax.block_until_ready([run() for run in passes.values()])
    return passes


def errors(work: Workload, data: list[jax.Array], ours: Passes) -> list[float]:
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

    @partial(jax.jit, compiler_options=_UNTUNED)
    def relative_errors(data: list[jax.Array], results: list[jax.Array]) -> list[jax.Array]:
        *inputs, dout = map(part, data)
        out, pullback = jax.vjp(plain, *inputs)
        pairs = zip(map(part, results), (out, *pullback(dout)), strict=True)
        return [jnp.linalg.vector_norm(result - exact) / jnp.linalg.vector_norm(exact) for result, exact in pairs]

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


def _contenders(work: Workload, record: Record) -> dict[str, Passes]:
    """Those that can run. Ours has been checked."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # other processes and libraries share the card
    jax.config.update("jax_compilation_cache_dir", record.scratch)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    runners = {OURS: passes_of(FUNCTIONS[OURS], work, data := random_data(work))}
    for name, error in zip(("out", "dq", "dk", "dv"), errors(work, data, runners[OURS]), strict=True):
        record.check(name, error)
    try:
        runners[CUDNN] = passes_of(FUNCTIONS[CUDNN], work, data)
    except (NotImplementedError, ValueError, RuntimeError) as refusal:
        record.refuse(CUDNN, refusal)
    return runners


def _measure(work: Workload, record: Record) -> None:
    runners = _contenders(work, record)
    for direction in ("forward", "backward"):
        times = record.time({name: passes[direction] for name, passes in runners.items()}, clock=Clock(time_turn))
        flops = work.flops(backward=direction == "backward")
        record.add(f"{direction.title()}, TFLOP/s", times, [CUDNN], work=flops / 1e9)


SUITES = {"jax": [Case(work.name, partial(_measure, work), [partial(_contenders, work)]) for work in grid()]}
