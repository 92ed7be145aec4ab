"""Which back end runs a problem."""

from __future__ import annotations

import functools
import importlib
import inspect
import warnings
from typing import Any, NamedTuple

from fa_numba.backends.planning.report import Report
from fa_numba.problem import Forward, Problem
from fa_numba.runtime.device import Card

# Fastest first. Each is a package in `backends` with `refusal`, `plan_forward`, `plan_backward` and `describe`.
GPU_BACKENDS = ("hopper", "mma", "portable")
BACKENDS = (*GPU_BACKENDS, "cpu")


class Choice(NamedTuple):
    name: str
    refusals: tuple[tuple[str, str], ...] = ()  # each faster back end, and why it cannot run the problem
    decodes: bool = False  # whether mma's decoding kernel takes the forward pass of sequences with few queries

    @property
    def backend(self) -> Any:
        return importlib.import_module(
            f"fa_numba.backends.{'helpers.empty' if self.name == 'empty' else self.name + '.plan'}"
        )

    def plan_forward(self, program: Any, problem: Problem, forward: Forward) -> None:
        if self.decodes:
            _decoding().plan_forward(program, problem, forward, self.backend.plan_forward)
        else:
            self.backend.plan_forward(program, problem, forward)

    def describe(self, problem: Problem, card: Card | None, *, backward: bool, deterministic: bool) -> Report:
        if self.decodes and not backward:
            return _decoding().describe(problem, card)
        return self.backend.describe(problem, card, backward=backward, deterministic=deterministic)


def warn_if_slow(choice: Choice, problem: Problem, card: Card | None) -> None:
    if choice.name == "portable" and choice.refusals and Choice("mma").backend.should_warn(problem, card):
        _warn_once(dict(choice.refusals)["mma"])


@functools.cache
def _warn_once(reason: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("fa_numba."):
        frame, level = frame.f_back, level + 1
    slow = "this call runs without tensor cores, many times slower, on the portable back end"
    advice = "backend='portable' silences this"
    warnings.warn(f"{slow}. The mma back end cannot run it: {reason}. {advice}", RuntimeWarning, stacklevel=level)


def _decoding() -> Any:
    return importlib.import_module("fa_numba.backends.decode.plan")


def choose(problem: Problem, card: Card | None, forced: str | None) -> Choice:
    """`card` is None for arrays on the host."""
    if card is None:
        if forced in GPU_BACKENDS:
            raise ValueError(f"backend={forced!r} needs arrays on a GPU, but q is on the host; use cupy.asarray")
        return Choice("cpu")
    if forced == "cpu":
        raise ValueError(f"backend='cpu' needs NumPy arrays, but q is on {card.name}; use cupy.asnumpy")
    if not (problem.q.size and problem.k.size and problem.n_k and problem.sequences):
        return Choice("empty")
    refusals: list[tuple[str, str]] = []
    for name in GPU_BACKENDS if forced is None else (forced,):
        choice = Choice(name, tuple(refusals))
        if (reason := choice.backend.unsupported_reason(problem, card)) is None:
            return choice._replace(decodes=forced in (None, "mma") and _decoding().suits(problem, card))
        refusals.append((name, reason))
    if forced is not None:
        raise ValueError(f"backend={forced!r} cannot run this call: {reason}. backend=None takes the fastest that can")
    reasons = "; ".join(f"{name}: {reason}" for name, reason in refusals)
    raise ValueError(f"no GPU back end can run this call ({reasons}). The CPU back end can, given NumPy arrays")
