"""Plans the sums of gradients, for the kernels that add to them with atomics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fa_numba.backends.helpers import plan as helpers
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor


@contextmanager
def atomic_sums(
    program: Program, results: Sequence[Tensor], dtype: Any, widths: Sequence[int]
) -> Iterator[list[Tensor]]:
    """Yields zeroed sums with the axes of the results and so many features, and then rounds them into those."""
    sums = []
    for result, width in zip(results, widths, strict=True):
        batches, heads, tokens, _ = result.shape
        sums.append(program.scratch((batches, tokens, heads, width), dtype).transpose(0, 2, 1, 3))
        helpers.fill(program, sums[-1], 0)
    yield sums
    for total, result in zip(sums, results, strict=True):
        helpers.copy(program, total.slice(3, 0, result.shape[3]), result)
