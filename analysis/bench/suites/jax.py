"""The grid inside `jax.jit`, beside JAX's cuDNN attention."""

import os
import time
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from analysis.bench.cases import Case, Record
from analysis.bench.contenders import Contender, Data, checked_contenders, rehearse
from analysis.bench.timing import Call, Clock
from analysis.bench.workloads import CUDNN, OURS, Workload, grid
from fa_numba.integrations.jax import dot_product_attention

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # other processes and libraries share the card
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


def _measure(work: Workload, record: Record) -> None:
    runners = checked_contenders(replace(work, peers=(CUDNN,)), record, _contender)
    for direction in Contender._fields:
        times = record.time({name: getattr(own, direction) for name, own in runners.items()}, clock=Clock(_turn))
        flops = work.flops(backward=direction == "backward")
        record.add(f"{direction.title()}, TFLOP/s", times, [CUDNN], work=flops / 1e9)


SUITES = {
    "jax": [Case(work.name, partial(_measure, work), partial(rehearse, work, make=_contender)) for work in grid()]
}
