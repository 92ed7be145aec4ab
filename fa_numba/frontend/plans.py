"""Makes plans, keeps them, and runs them.

On a GPU, a planner runs once, on symbolic sizes. Its trace serves every later call that takes the same branches, for
the cost of the arithmetic alone. A call that fails a guard, as any bad one does, runs the planner again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fa_numba.backends.cpu import plan as cpu
from fa_numba.frontend.binding import HOST, Arguments, Call, Signature, arguments_of
from fa_numba.frontend.checks import check_element_alignment
from fa_numba.frontend.index_checks import check_indices, limits_of
from fa_numba.frontend.options import RUN_TIME_SETTINGS
from fa_numba.frontend.planners import Planned
from fa_numba.runtime.device import Card
from fa_numba.runtime.executable import Executable
from fa_numba.runtime.program import Program
from fa_numba.runtime.symbolic import Step, Trace, common_steps, map_leaves
from fa_numba.runtime.tensor import Tensor

Planner = Callable[[Any, Card | None, Arguments], Planned]  # one of `planners`
_MOST_TRACES = 256  # for one kind of call


@dataclass(slots=True)
class Plan:
    """What a call of known sizes needs. Making it takes no array, and allocates, compiles and launches nothing."""

    results: tuple[tuple[str, tuple[Any, ...]], ...]  # each one's name, and the arguments of `Device.empty` for it
    workspace_bytes: int
    limits: tuple[Any, ...] | None  # the fields of `IndexLimits`, if the call has indices
    launch: Callable[[tuple[Any, ...], int], None]  # takes (*call.values, *results, workspace), and a stream
    executable: Executable | None = None


@dataclass(slots=True)
class _Traced:
    """One path through a planner."""

    steps: list[Step]
    evaluate: Callable[[Signature], Any]  # gives a plan's first three fields, or the number of a guard that fails
    executable: Executable
    alternatives: dict[int, _Traced] = field(default_factory=dict)  # by the number of the guard at which they part


@dataclass(slots=True)
class _Traces:
    """The paths that calls of one kind have taken, as a tree."""

    first: dict[int, _Traced] = field(default_factory=dict)
    count: int = 0


def run(planner: Planner, call: Call) -> dict[str, Any]:
    """Runs a call, and returns its results by name."""
    return execute(call, plan_for(planner, call.device, call.signature))


def execute(call: Call, plan: Plan) -> dict[str, Any]:
    """Allocates a plan's results and workspace on the call's device, and launches it on the current stream."""
    if plan.limits:
        check_indices(call, plan.limits)
    device, results, values = call.device, {}, call.values.copy()
    for name, allocation in plan.results:
        results[name], address = device.empty(*allocation)
        values.append(address)
    # The workspace is released on return. That is safe, as an allocator reuses it only later in the same stream.
    _workspace, address = device.allocate(plan.workspace_bytes) if plan.workspace_bytes else (None, 0)
    plan.launch((*values, address), device.current_stream())
    return results


@functools.lru_cache(maxsize=256)
def plan_for(planner: Planner, device: Any, signature: Signature) -> Plan:
    if device is HOST:
        return _plan_on_host(planner, signature)
    traces = _traces_of(planner, device, _kind_of(signature))
    parent, branches, guard = None, traces.first, 0
    while traced := branches.get(guard):
        if type(found := traced.evaluate(signature)) is not int:
            return Plan(*found, traced.executable.at(signature), traced.executable)  # type: ignore[call-arg]
        parent, branches, guard = traced, traced.alternatives, found
    branches[guard] = traced = _trace(planner, device, signature, parent.steps[: guard + 1] if parent else [])
    traces.count += 1
    if traces.count >= _MOST_TRACES:
        traces.first, traces.count = {}, 0
    return Plan(*traced.evaluate(signature), traced.executable.at(signature), traced.executable)  # type: ignore[call-arg]


@functools.lru_cache(maxsize=256)
def _traces_of(planner: Planner, device: Any, kind: tuple[Any, ...]) -> _Traces:
    return _Traces()


def _kind_of(signature: Signature) -> tuple[Any, ...]:
    """The signature without the numbers that `_symbolic` replaces."""
    settings, descriptions = signature
    kind: list[Any] = []
    for name, value in settings:
        if name in RUN_TIME_SETTINGS:
            value = type(value) is tuple and tuple([member is None for member in value])
        kind += name, value
    for name, description in descriptions:
        kind += name, description and (len(description[0]), description[2], description[3])
    return tuple(kind)


def _symbolic(signature: Signature, trace: Trace) -> Signature:
    """The signature with a symbol for each extent, stride and run-time setting."""
    symbols = functools.partial(map_leaves, lambda number: None if number is None else trace.symbol(number))
    settings, descriptions = signature
    return (
        tuple((name, symbols(value) if name in RUN_TIME_SETTINGS else value) for name, value in settings),
        tuple((name, known and (symbols(known[0]), symbols(known[1]), *known[2:])) for name, known in descriptions),
    )


def _trace(planner: Planner, device: Any, signature: Signature, tried: list[Step]) -> _Traced:
    """`tried` are the steps that led here. The last is the guard that failed, and the others need no second check."""
    trace, program = Trace(), Program(device.card)
    signature = _symbolic(signature, trace)
    arguments = arguments_of(signature, device)
    for argument in arguments.values():
        if isinstance(argument, Tensor):
            check_element_alignment(argument)
    results, problem = planner(program, device.card, arguments)
    fields = _allocations(results, arguments), program.workspace_bytes, limits_of(problem, arguments)
    executable = Executable(program, device, _names(signature, results), trace, signature)
    evaluate = trace.function((signature,), fields, guards_from=common_steps(tried, trace.steps))
    return _Traced(trace.steps, evaluate, executable)


def _plan_on_host(planner: Planner, signature: Signature) -> Plan:
    arguments, steps = arguments_of(signature, HOST), cpu.Steps(())
    results, problem = planner(steps, None, arguments)
    steps.names = _names(signature, results)
    return Plan(
        _allocations(results, arguments), 0, limits_of(problem, arguments), lambda values, _: steps(values[:-1])
    )


def _names(signature: Signature, results: list[Tensor]) -> tuple[str, ...]:
    return (*dict(signature[1]), *(tensor.buffer for tensor in results))


def _allocations(results: list[Tensor], arguments: Arguments) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    """Results are compact, and so need no strides, unless the call is `transposed`."""

    def strides(tensor: Tensor) -> list[tuple[int, ...]]:
        return [tuple(step // tensor.dtype.itemsize for step in tensor.strides)] if "transposed" in arguments else []

    return tuple((tensor.buffer, (tensor.shape, tensor.dtype, *strides(tensor))) for tensor in results)
