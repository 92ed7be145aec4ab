"""Makes a plan for each signature, keeps it, and runs it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from fa_numba.backends.cpu import plan as cpu
from fa_numba.frontend.binding import HOST, Arguments, Call, Signature, arguments_of
from fa_numba.frontend.checks import check_element_alignment, check_lengths
from fa_numba.frontend.kvcache_checks import check_cache_indices
from fa_numba.frontend.options import LENGTHS
from fa_numba.frontend.planners import Planned
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.executable import Executable
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor

Planner = Callable[[Any, Card | None, Arguments], Planned]  # one of `planners`


class Plan(NamedTuple):
    results: list[Tensor]
    run: Callable[[tuple[Any, ...]], None]  # takes a call's values, and then the results' addresses
    problem: Problem | None


@functools.lru_cache(maxsize=1024)
def plan_for(planner: Planner, device: Any, signature: Signature) -> Plan:
    arguments = arguments_of(signature)
    program: Any = cpu.Steps(()) if device is HOST else Program(device.card)
    for argument in arguments.values():
        if isinstance(argument, Tensor) and device is not HOST:
            check_element_alignment(argument)
    results, problem = planner(program, device.card, arguments)
    names = (*dict(signature[1]), *(tensor.buffer for tensor in results))
    if device is HOST:
        program.names = names
        return Plan(results, program, problem)
    return Plan(results, Executable(program, device, names), problem)


def run(planner: Planner, call: Call) -> dict[str, Any]:
    """Runs a call, and returns its results by name."""
    return execute(call, plan_for(planner, call.device, call.signature))


def execute(call: Call, plan: Plan) -> dict[str, Any]:
    check_indices(call, plan.problem)
    results, values = {}, call.values.copy()
    for tensor in plan.results:
        results[tensor.buffer], address = call.device.empty(tensor.shape, tensor.dtype)
        values.append(address)
    plan.run(tuple(values))
    return results


def checks_on_device() -> bool:
    return os.environ.get("FA_NUMBA_CHECK") == "1"


def check_indices(call: Call, problem: Problem | None, *, synchronise: bool = False) -> None:
    """Checks the values of lengths, offsets and cache indices. Reading those on a GPU waits, so it is optional."""
    if problem is None or (problem.cache is None and call.arrays.keys().isdisjoint(LENGTHS)):
        return
    readable = call.on_host | call.arrays if synchronise or checks_on_device() else call.on_host
    for name in LENGTHS:
        if name in readable:
            check_lengths(problem, name, call.read(name))
    if problem.cache is not None and readable:
        check_cache_indices(problem, problem.cache, call, readable)
