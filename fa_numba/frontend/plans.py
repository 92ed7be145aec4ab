"""One plan for each shape of call: what it returns, and how that is computed. Plans are kept for the next such call."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fa_numba.backends.cpu import plan as cpu
from fa_numba.backends.helpers import plan as helpers
from fa_numba.frontend.binding import HOST, LENGTHS, Call, Signature
from fa_numba.frontend.checks import FLOATS, check_dtype, check_lengths, check_shape, checked_seed, problem_of
from fa_numba.frontend.dispatch import Choice, choose, warn_if_slow
from fa_numba.frontend.kvcache_checks import check_cache_indices, kvcache_problem_of
from fa_numba.frontend.layouts import Layout, layout_of
from fa_numba.frontend.operands import Operands
from fa_numba.problem import Append, Backward, Forward, Problem, sum_dtype_of
from fa_numba.runtime.executable import Executable
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor

_LSE_AXES = "(batch, heads, queries), without the axes that the output lacks"
_kept = functools.lru_cache(maxsize=1024)


class Plan(NamedTuple):
    results: tuple[Tensor, ...]
    run: Callable[[tuple[Any, ...]], None]  # takes a call's values, and then the results' addresses
    problem: Problem | None


def execute(call: Call, plan: Plan) -> dict[str, Any]:
    """The results by name."""
    check_readable_lengths(call, plan.problem)
    results, values = {}, call.values.copy()
    for tensor in plan.results:
        results[tensor.buffer], address = call.device.empty(tensor.shape, tensor.dtype)
        values.append(address)
    plan.run(tuple(values))
    return results


def checks_on_device() -> bool:
    return os.environ.get("FA_NUMBA_CHECK") == "1"


def check_readable_lengths(call: Call, problem: Problem | None, *, synchronise: bool = False) -> None:
    """Those on a GPU are read only on request, since that waits for the stream."""
    if problem is None or (problem.cache is None and call.arrays.keys().isdisjoint(LENGTHS)):
        return
    readable = call.on_host | call.arrays if synchronise or checks_on_device() else call.on_host
    for name in LENGTHS:
        if name in readable:
            check_lengths(problem, name, call.read(name))
    if problem.cache is not None and readable:
        check_cache_indices(problem, problem.cache, call, readable)


@_kept
def forward_plan(device: Any, signature: Signature) -> Plan:
    operands, problem, layout, choice = _checked(device, signature)
    return _plan(operands, choice.plan_forward, problem, forward_of(operands, problem, layout), problem=problem)


@_kept
def backward_plan(device: Any, signature: Signature) -> Plan:
    operands, problem, layout, choice = _checked(device, signature)
    return _plan(
        operands, choice.backend.plan_backward, problem, backward_of(operands, problem, layout), problem=problem
    )


@_kept
def kvcache_plan(device: Any, signature: Signature) -> Plan:
    operands = Operands(device, signature)
    problem, append, layout = kvcache_problem_of(operands)
    choice = _chosen(operands, problem)

    def append_and_attend(program: Any, append: Append | None, forward: Forward) -> None:
        q = problem.q if append is None else _helpers(device).plan_append(program, problem, append)
        choice.plan_forward(program, replace(problem, q=q), forward)

    return _plan(operands, append_and_attend, append, forward_of(operands, problem, layout), problem=problem)


@_kept
def merge_plan(device: Any, signature: Signature) -> Plan:
    operands = Operands(device, signature)
    tensors = list(operands.tensors.values())
    outs, lses = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
    first = outs[0]
    check_dtype(first, FLOATS)
    layout = layout_of(first, operands.settings.get("layout"))
    out, lse = _out_and_lse(first.dtype, layout.standardised(first).shape, layout)
    parts = (
        [layout.standardised(_like(part, out, "that of outs[0]")) for part in outs],
        [layout.of_lse.standardised(_like(part, lse, _LSE_AXES)) for part in lses],
    )
    merged = (_result(operands, "out", out, layout), _result(operands, "lse", lse, layout.of_lse))
    return _plan(operands, _helpers(device).plan_merge, *parts, *merged)


@_kept
def dropout_mask_plan(device: Any, signature: Signature, shape: tuple[int, ...]) -> Plan:
    operands = Operands(device, signature)
    mask = operands.result("mask", np.dtype(np.bool_), shape)
    rate = operands.settings.get("dropout_p", 0.0)
    return _plan(operands, _helpers(device).plan_dropout_mask, mask, rate, checked_seed(operands.seed))


@_kept
def own_seed_plan(device: Any, signature: Signature) -> Plan:
    """A new seed array: a copy of the call's, or drawn with its integer as entropy."""
    operands = Operands(device, signature)
    seed = checked_seed(operands.seed)
    if isinstance(seed, Tensor):
        return _plan(operands, _helpers(device).copy, seed, operands.result("own", seed.dtype, (1,)))
    return _plan(operands, _helpers(device).plan_seed, operands.result("own", np.dtype(np.uint64), (1,)), seed)


def forward_of(operands: Operands, problem: Problem, layout: Layout) -> Forward:
    out, lse = results_of(problem, layout)
    return Forward(
        _result(operands, "out", out, layout),
        _result(operands, "lse", lse, layout.of_lse) if operands.settings.get("return_lse") else None,
    )


def backward_of(operands: Operands, problem: Problem, layout: Layout) -> Backward:
    given, (out, lse) = operands.tensors, results_of(problem, layout)
    dout, out = (layout.standardised(_like(given[name], out, "that of attention's output")) for name in ("dout", "out"))
    dlse = layout.of_lse.standardised(_like(given["dlse"], lse, _LSE_AXES)) if "dlse" in given else None
    lse = layout.of_lse.standardised(_like(given["lse"], lse, _LSE_AXES))
    dq, dk, dv = (_result(operands, f"d{name}", given[name], layout) for name in "qkv")
    dbias = dsinks = None
    if operands.settings.get("bias_grad"):
        bias = given["bias"]
        operands.result("dbias", bias.dtype, bias.shape)
        dbias = Tensor.compact("dbias", bias.dtype, (1,) * (4 - bias.ndim) + bias.shape)
    if problem.sinks is not None:
        dsinks = operands.result("dsinks", problem.sinks.dtype, problem.sinks.shape)
    return Backward(dout, out, lse, dlse, dq, dk, dv, dbias, dsinks, operands.settings.get("deterministic", False))


def results_of(problem: Problem, layout: Layout) -> tuple[Tensor, Tensor]:
    """The output and the LSE, as the caller sees them."""
    return _out_and_lse(problem.dtype, (*problem.q.shape[:3], problem.d_v), layout)


def _checked(device: Any, signature: Signature) -> tuple[Operands, Problem, Layout, Choice]:
    operands = Operands(device, signature)
    problem, layout = problem_of(operands)
    return operands, problem, layout, _chosen(operands, problem)


def _chosen(operands: Operands, problem: Problem) -> Choice:
    choice = choose(problem, operands.device.card, operands.settings.get("backend"))
    warn_if_slow(choice, problem, operands.device.card)
    return choice


def _out_and_lse(dtype: np.dtype, extents: tuple[int, ...], layout: Layout) -> tuple[Tensor, Tensor]:
    out = Tensor.compact("out", dtype, layout.shape(extents))
    return out, Tensor.compact("lse", sum_dtype_of(dtype), layout.of_lse.shape(extents))


def _like(tensor: Tensor, model: Tensor, meaning: str) -> Tensor:
    check_dtype(tensor, [model.dtype])
    check_shape(tensor, [model.shape], meaning)
    return tensor


def _result(operands: Operands, name: str, model: Tensor, layout: Layout) -> Tensor:
    return layout.standardised(operands.result(name, model.dtype, model.shape))


def _helpers(device: Any) -> ModuleType:
    return cpu if device is HOST else helpers


def _plan(operands: Operands, planner: Callable[..., None], *arguments: Any, problem: Problem | None = None) -> Plan:
    names = tuple(operands.names)
    if operands.device is HOST:
        planner(steps := cpu.Steps(names), *arguments)
        return Plan(tuple(operands.results), steps, problem)
    planner(program := Program(operands.device.card), *arguments)
    return Plan(tuple(operands.results), Executable(program, operands.device, names), problem)
