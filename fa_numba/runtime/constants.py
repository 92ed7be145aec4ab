"""Lets a kernel's argument carry a value that is known when the kernel compiles."""

from __future__ import annotations

import hashlib
from collections import namedtuple
from functools import cache
from typing import Any


class _Constant(tuple[()]):
    value: Any

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __ne__(self, other: object) -> bool:
        return type(self) is not type(other)

    def __hash__(self) -> int:
        return hash(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return constant, (self.value,)


@cache
def constant(value: Any) -> Any:
    """An empty named tuple, whose class has the attribute `value` and a name that holds a digest of its repr.

    So it takes up no parameter, is part of the kernel's Numba type, and is in the kernel cache's key.
    """
    name = f"Constant_{hashlib.sha256(repr(value).encode()).hexdigest()[:32]}"
    return type(name, (_Constant, namedtuple(name, ())), {"value": value})()
