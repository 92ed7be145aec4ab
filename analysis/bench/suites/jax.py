"""The grid inside `jax.jit`, beside JAX's cuDNN attention."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from analysis.bench.cases import Case
from analysis.bench.contenders import Contender, Data, rehearse
from analysis.bench.suites.attention import measure
from analysis.bench.timing import Call, Clock
from analysis.bench.workloads import CUDNN, OURS, Workload, grid
from fa_numba.integrations.jax import dot_product_attention

FUNCTIONS: dict[str, Any] = {
    OURS: dot_product_attention,
    CUDNN: partial(jax.nn.dot_product_attention, implementation="cudnn"),
}


def _contender(name: str, work: Workload, data: Data) -> Contender:
    """Each pass of a training step as a program of its own. The forward one also computes the LSE."""
    *inputs, dout = (jax.numpy.from_dlpack(data[key]) for key in ("q", "k", "v", "dout"))
    attend = partial(FUNCTIONS[name], is_causal=work.causal)
    forward = jax.jit(lambda *inputs: jax.vjp(attend, *inputs)[0])
    backward = jax.jit(lambda pullback, dout: pullback(dout))
    _, pullback = jax.vjp(jax.jit(attend), *inputs)
    passes = Contender(lambda: forward(*inputs), lambda: backward(pullback, dout))
    jax.block_until_ready([run() for run in passes])
    return passes


def _turn(run: Call, repeats: int) -> float:
    """By the host's clock, since XLA's stream is its own. So one dispatch and one wait count in each turn."""
    jax.block_until_ready(run())
    start = time.perf_counter()
    for _ in range(repeats - 1):
        run()
    jax.block_until_ready(run())
    return (time.perf_counter() - start) * 1e3 / repeats


_measure, _rehearse = partial(measure, make=_contender, clock=Clock(_turn)), partial(rehearse, make=_contender)
_GRID = [replace(work, peers=(CUDNN,)) for work in grid()]
SUITES = {"jax": [Case(work.name, partial(_measure, work), partial(_rehearse, work)) for work in _GRID]}
