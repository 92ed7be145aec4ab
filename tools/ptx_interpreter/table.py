"""The table of known instructions. The modules in `instructions` fill it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple


class Effect(Enum):
    """What an instruction touches, which decides how far it may move to join a batch."""

    PURE = auto()  # only registers; the first operand is the result
    LOAD = auto()  # also reads memory
    STORE = auto()  # writes memory, and no register
    CHAIN = auto()  # adds to its first operand; joins the one just before it, if that adds to the same
    ALONE = auto()  # anything else: it joins no batch, and no instruction passes it


class Rule(NamedTuple):
    """`build` and `gate` take the `Operands` and the pattern's groups, and return a function of a block and lanes.

    The first runs the instruction. The second says which lanes may run it now: `Lanes` or None.
    """

    build: Callable
    effect: Effect
    gate: Callable | None
    fields: tuple[str | None, ...] = ()


_RULES: list[tuple[re.Pattern, Rule]] = []


def instruction(pattern: str, effect: Effect = Effect.ALONE, gate: Callable | None = None) -> Callable:
    """Register a builder for the opcodes that match `pattern`, in which a dot is only a dot."""

    def register(build: Callable) -> Callable:
        _RULES.append((re.compile(pattern.replace(".", r"\.")), Rule(build, effect, gate)))
        return build

    return register


@functools.cache
def rule_for(opcode: str) -> Rule | None:
    for pattern, rule in _RULES:
        if match := pattern.fullmatch(opcode):
            return rule._replace(fields=match.groups())
    return None
