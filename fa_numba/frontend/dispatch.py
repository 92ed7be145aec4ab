"""Chooses the back end that runs a problem."""

from __future__ import annotations

import functools
import importlib
import inspect
import warnings
from typing import Any, NamedTuple

from fa_numba.backends.helpers import plan as helpers
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card

BACKENDS = ("hopper", "mma", "portable", "cpu")  # the values of the `backend` option
# The candidates on a GPU for each value, fastest first. Each is a package in `backends`, whose `plan` module has
# `plan_forward`, `plan_backward` and `describe`. Decode and short take only the calls that they
# `suit`, and count as part of mma. The others take every call for which they have no `unsupported_reason`, though
# hopper leaves a few to mma unless it is asked for by name.
_CANDIDATES: dict[str | None, tuple[str, ...]] = {
    None: ("short", "decode", "hopper", "mma", "portable"),
    "hopper": ("hopper",),
    "mma": ("short", "decode", "mma"),
    "portable": ("portable",),
}


class Choice(NamedTuple):
    name: str
    refusals: tuple[tuple[str, str], ...] = ()  # each faster back end, and why it does not take the problem
    forced: str | None = None

    @property
    def backend(self) -> Any:
        module = "helpers.empty" if self.name == "empty" else f"{self.name}.plan"
        return importlib.import_module(f"fa_numba.backends.{module}")

    def plan_forward(self, program: Any, problem: Problem, forward: Forward) -> None:
        """Decode leaves packed sequences with many queries to the next candidate."""
        is_decode = self.name == "decode"
        self.backend.plan_forward(program, problem, forward, *[self._plan_prefill] * is_decode)
        # The decoding kernel checks the keys' indices itself, so that most steps need no further launch.
        if self.name != "cpu" and (not is_decode or problem.cu_seqlens_q or problem.seqlens_q):
            helpers.check_sequences(program, problem, forward, is_mixed=is_decode)

    def plan_backward(self, program: Any, problem: Problem, backward: Backward) -> None:
        self.backend.plan_backward(program, problem, backward)
        if self.name != "cpu":
            helpers.check_sequences(program, problem, backward)

    def _plan_prefill(self, program: Any, problem: Problem, forward: Forward) -> None:
        choose(problem, program.card, self.forced, backward=False).backend.plan_forward(program, problem, forward)


def choose(problem: Problem, card: Card | None, forced: str | None, *, backward: bool) -> Choice:
    """The first candidate that can run the problem. `card` is None for arrays on the host."""
    if card is None:
        if forced not in (None, "cpu"):
            raise ValueError(f"backend={forced!r} needs arrays on a GPU, but q is on the host; use cupy.asarray")
        return Choice("cpu")
    if forced == "cpu":
        raise ValueError(f"backend='cpu' needs NumPy arrays, but q is on {card.name}; use cupy.asnumpy")
    if not (problem.q.size and problem.k.size and problem.n_k and problem.sequences):
        return Choice("empty")
    refusals: list[tuple[str, str]] = []
    for name in _CANDIDATES[forced]:
        choice = Choice(name, tuple(refusals), forced)
        if hasattr(choice.backend, "suits"):
            if choice.backend.suits(problem, card, backward=backward):
                return choice
            continue
        reason = choice.backend.unsupported_reason(problem, card)
        if reason is None and name == "hopper" and forced is None:
            reason = choice.backend.slower_reason(problem, backward=backward)
        if reason is None:
            return choice
        refusals.append((name, reason))
    if forced is not None:
        raise ValueError(f"backend={forced!r} cannot run this call: {reason}. backend=None takes the fastest that can")
    reasons = "; ".join(f"{name}: {reason}" for name, reason in refusals)
    raise ValueError(f"no GPU back end can run this call ({reasons}). The CPU back end can, given NumPy arrays")


def warn_if_slow(choice: Choice, problem: Problem, card: Card | None) -> None:
    """Warns once if a call that could have expected tensor cores falls back to the portable back end."""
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
