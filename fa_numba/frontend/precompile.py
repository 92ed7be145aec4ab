"""Compiles kernels before the calls that need them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fa_numba.frontend import kernel_search, planners, plans
from fa_numba.frontend.binding import Arguments, Call, arguments_of
from fa_numba.frontend.checks import problem_of
from fa_numba.frontend.resizing import Sizes, resized
from fa_numba.frontend.results import with_saved_results
from fa_numba.runtime.compile_pool import CompilePool
from fa_numba.runtime.cpu.kernels import prepare
from fa_numba.runtime.device import Card
from fa_numba.runtime.executable import kernels_of
from fa_numba.runtime.kernel_cache import fetch_all
from fa_numba.runtime.program import Program

_ANY_SIZES = Sizes(batch=2, queries=3, keys=5, gap=0, shares=1)


@contextmanager
def precompile() -> Iterator[None]:
    """A `with` block in which each call also compiles the kernels for every other batch size, length and stride.

    That holds for calls through any interface, and from any thread. They run as usual, while all cores compile. The
    block ends when the kernels are in the cache on disk.
    """
    with CompilePool() as pool:
        plans.observers.append(observer := _Observer(pool))
        try:
            yield
        finally:
            plans.observers.remove(observer)


class _Observer:
    """Searches once for all the calls that differ only in their sizes."""

    def __init__(self, pool: CompilePool):
        self._pool, self._searched = pool, set[Any]()

    def see(self, planner: plans.Planner, call: Call) -> None:
        if planner in (planners.forward, planners.backward, planners.kvcache):  # sizes choose no other's kernels
            self.search(planner, call.device.card, arguments_of(call.kind, call.numbers, call.device))

    def search(self, planner: plans.Planner, card: Card | None, arguments: Arguments) -> None:
        """A bad call raises here as it would in its planner."""
        given = {name: value for name, value in resized(arguments, _ANY_SIZES).items() if value}
        if (key := (planner, card, frozenset((given | {"return_lse": True}).items()))) in self._searched:
            return
        if card is None:
            prepare(kernel_search.cpu_kernels(planner, arguments))
        else:
            planner(program := Program(card), card, arguments)
            self._pool.add(kernels_of(program), card.capability)  # first, since the call waits for them
            self._pool.add(kernel_search.gpu_kernels(planner, card, arguments), card.capability)
        self._searched.add(key)


def compile_both_passes(call: Call, forward: plans.Plan, **settings: Any) -> None:
    """Compiles a forward call and its backward pass together. `settings` are the backward pass's own.

    NVVM and ptxas then work on one pass while Numba works on the other.
    """
    if (executable := forward[0].executable) is None or executable.loaded:
        return
    arguments, card = arguments_of(call.kind, call.numbers, call.device) | settings, call.device.card
    with suppress(ValueError):  # the backward call will raise it, if it is ever made
        arguments = with_saved_results(arguments, *problem_of(arguments))
        planners.backward(backward := Program(card), card, arguments)
        for observer in plans.observers:
            observer.search(planners.backward, card, arguments)
        fetch_all([*executable.kernels, *kernels_of(backward)], card.capability)
