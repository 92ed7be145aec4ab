"""The JVP, and a step with a gradient penalty, beside PyTorch's math back end: its only one that has them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import fa_numba
from analysis.bench.cases import Case, Record
from analysis.bench.contenders import sdpa
from analysis.bench.inputs import as_array, random_data
from analysis.bench.timing import GPU, Clock
from analysis.bench.workloads import MATH, OURS, Workload, grid
from fa_numba.integrations.torch import attention

_LARGEST_ERROR = 0.03  # relative to the peer, which rounds to 16 bits too
_FORWARD = "forward"


def _jvp(attend: Callable[..., Any], inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return torch.func.jvp(attend, inputs, inputs[1:] + inputs[:1])[1]


def _penalty_step(attend: Callable[..., Any], inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    leaves = [x.detach().requires_grad_() for x in inputs]
    gradients = torch.autograd.grad(attend(*leaves), leaves, inputs[0], create_graph=True)
    return torch.autograd.grad(gradients, leaves, gradients)[0]


def measure(work: Workload, record: Record, clock: Clock = GPU) -> None:
    data = random_data(work)
    inputs, ours = (data["q"], data["k"], data["v"]), partial(attention, causal=work.causal, backend=work.backend)
    functions = {OURS: ours, MATH: partial(sdpa, MATH, is_causal=work.causal)}
    arrays = [*map(as_array, inputs)]
    jvp = partial(fa_numba.attention_jvp, arrays, arrays[1:] + arrays[:1], causal=work.causal, backend=work.backend)
    on_arrays = {"JVP": {"`attention_jvp`": jvp}}
    for title, run in (("JVP", _jvp), ("Gradient penalty", _penalty_step)):
        calls: dict[str, Any] = {name: partial(run, attend, inputs) for name, attend in functions.items()}
        own, right = (call().float() for call in calls.values())
        record.check(title, (own - right).norm() / right.norm(), _LARGEST_ERROR)
        times = record.time(calls | {_FORWARD: partial(ours, *inputs)} | on_arrays.get(title, {}), clock=clock)
        forward = times.pop(_FORWARD)
        extra = {f"{name}, in forward passes": ms / forward for name, ms in times.items() if name != MATH}
        record.add(f"{title}, ms", times, [MATH], extra=extra)


def _rehearse(work: Workload, record: Record) -> None:
    inputs = tuple(map(random_data(work).__getitem__, "qkv"))
    for run in (_jvp, _penalty_step):
        run(partial(attention, causal=work.causal, backend=work.backend), inputs)


# The peer keeps several float32 matrices of scores for each batch entry.
_GRID = [
    replace(work, name=f"{work.name} on {backend}", batch=1, backend=backend)
    for backend in ("hopper", "mma")
    for work in grid((64, 128), (4096,))
]
SUITES = {"tangents": [Case(work.name, partial(measure, work), partial(_rehearse, work)) for work in _GRID]}
