"""Compiles the backward pass together with a forward pass that it is known to follow."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from fa_numba.frontend import planners
from fa_numba.frontend.binding import Call, arguments_of
from fa_numba.frontend.checks import problem_of
from fa_numba.frontend.plans import Plan
from fa_numba.frontend.results import with_saved_results
from fa_numba.runtime.kernel_cache import fetch_all
from fa_numba.runtime.program import Program


def compile_both_passes(call: Call, forward: Plan, **settings: Any) -> None:
    """Compiles a forward call and its backward pass together. `settings` are the backward pass's own.

    NVVM and ptxas then work on one pass while Numba works on the other.
    """
    if (executable := forward[0].executable) is None or executable.loaded:
        return
    arguments, backward = (
        arguments_of(call.kind, call.numbers, call.device) | settings,
        Program(card := call.device.card),
    )
    with suppress(ValueError):  # the backward call will raise it, if it is ever made
        planners.backward(backward, card, with_saved_results(arguments, *problem_of(arguments)))
        fetch_all([*executable.kernels, *backward.launches, *backward.precompiled], card.capability)
