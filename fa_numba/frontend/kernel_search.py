"""Finds the kernels that a call could take at other sizes, by planning it at them. It knows no planner's rules.

On a GPU, a plan is traced at one of many sample sizes. Its guards sort the other samples: those that pass them all have
the same plan, and those that first fail one guard form a group, which is searched in the same way.
"""

from __future__ import annotations

import operator
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from fa_numba.backends.cpu.plan import Steps
from fa_numba.frontend import planners
from fa_numba.frontend.binding import Arguments
from fa_numba.frontend.plans import Planner
from fa_numba.frontend.resizing import Sizes, resized
from fa_numba.runtime.arguments import signature
from fa_numba.runtime.device import Card
from fa_numba.runtime.executable import kernels_of
from fa_numba.runtime.program import KernelSpec, Launch, Program
from fa_numba.runtime.symbolic import Symbol, Trace
from fa_numba.runtime.tensor import Tensor

_SAMPLES, _HOST_SAMPLES = 50_000, 300
_WITH_GAPS = 60  # strides choose only the small kernels that copy, so few samples need odd ones
_BATCH_BITS, _LENGTH_BITS, _TOKEN_BITS = 14, 20, 26  # a batch has up to 2**14 sequences, and so on
# Most guards only size a grid or a split, and their combinations are thousands. So each is followed this many times
# from plans with the same kernels.
_VISITS = 2
_ON_ARRAYS: dict[str, Callable[..., Any]] = {  # the operations that `operator` lacks
    "and": operator.and_,
    "or": operator.or_,
    "float": np.float64,
    "ceil": lambda numbers: np.ceil(numbers).astype(np.int64),
    "bit_length": lambda numbers: np.frexp(numbers)[1].astype(np.int64),
}


def gpu_kernels(planner: Planner, card: Card, arguments: Arguments) -> Iterator[Launch]:
    """Yields each kernel once, as soon as it is found."""
    groups, found, visits = deque([_samples()]), set[Any](), Counter[Any]()
    while groups:
        samples, trace, program = groups.popleft(), Trace(), Program(card)
        _plan(planner, program, card, resized(arguments, Sizes(*map(trace.input, samples[:, 0].tolist()))))
        kernels = {(kernel.spec, signature(kernel.arguments)): kernel for kernel in kernels_of(program)}
        yield from (kernel for identity, kernel in kernels.items() if identity not in found)
        found.update(kernels)
        for guard, group in _failures(trace, samples):
            visits[key := (guard, frozenset(kernels))] += 1
            if visits[key] <= _VISITS:
                groups.append(group)


def cpu_kernels(planner: Planner, arguments: Arguments) -> list[tuple[KernelSpec, Any]]:
    """The host's planners take no symbols, and have few branches."""
    steps = Steps(())
    for sizes in _samples()[:, :_HOST_SAMPLES].T.tolist():
        _plan(planner, steps, None, resized(arguments, Sizes(*sizes)))
    return steps.unprepared


def _plan(planner: Planner, program: Any, card: Card | None, arguments: Arguments) -> None:
    with suppress(ValueError):  # a call of these sizes is refused
        planner(program, card, arguments)
        if planner is planners.backward:  # `attention_vjp` keeps copies of these
            arrays = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
            planners.copies(program, card, {name: each for name, each in arrays.items() if each.dtype.kind in "biu"})


@cache
def _samples() -> np.ndarray:
    """A row for each field of `Sizes`. Small, round and equal sizes are the likeliest, as they are in use."""
    rng = np.random.default_rng(0)
    bits = rng.random((3, _SAMPLES)) ** 1.5 * [[_BATCH_BITS], [_LENGTH_BITS], [_LENGTH_BITS]]
    sizes = np.rint(2 ** np.where(rng.random(bits.shape) < 0.3, bits.round(), bits)).astype(np.int64)
    sizes[2] = np.where(rng.random(_SAMPLES) < 0.2, sizes[1], sizes[2])
    gaps, shares = np.zeros(_SAMPLES, np.int64), rng.integers(2, size=_SAMPLES)
    gaps[:_WITH_GAPS] = rng.choice([1, 2, 4, 8], _WITH_GAPS)
    return np.vstack([sizes, gaps, shares])[:, sizes[0] * sizes[1:].max(0) <= 2**_TOKEN_BITS]


def _failures(trace: Trace, samples: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each guard that some samples are the first to fail, as a hash of its formula, and those samples."""
    values = {symbol.name: row for symbol, row in zip(trace.inputs, samples, strict=True)}
    formulas: dict[str, Any] = {name: name for name in values}
    passing = np.ones(samples.shape[1], bool)
    for operation, operands, result in trace.steps:
        inputs = (values[each.name] if isinstance(each, Symbol) else each for each in operands)
        with np.errstate(all="ignore"):  # a sample that has failed a guard may divide by zero
            value = (_ON_ARRAYS.get(operation) or getattr(operator, operation))(*inputs)
        formula = hash((operation, *(formulas[each.name] if isinstance(each, Symbol) else each for each in operands)))
        if isinstance(result, Symbol):
            values[result.name], formulas[result.name] = value, formula
        elif (failing := passing & (value != result)).any() and not failing[0]:
            passing &= ~failing
            yield hash((formula, result)), samples[:, failing]
