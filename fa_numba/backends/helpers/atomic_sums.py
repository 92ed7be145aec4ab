"""Plans the sums of gradients, for the kernels that add to them with atomics."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fa_numba.backends.helpers import plan as helpers
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor


@contextmanager
def atomic_sums(program: Program, result: Tensor, dtype: Any, width: int) -> Iterator[Tensor]:
    """Yields zeroed sums with the axes of a result and so many features, and then rounds them into it."""
    batches, heads, tokens, features = result.shape
    sums = program.scratch((batches, tokens, heads, width), dtype).transpose(0, 2, 1, 3)
    helpers.fill(program, sums, 0)
    yield sums
    helpers.copy(program, sums.slice(3, 0, features), result)
