"""Clears the backward pass's sums, and rounds them to the gradients' dtype, on all the threads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fa_numba.backends.cpu.params import Conversion
from fa_numba.dsl.numbers import inline
from fa_numba.dsl.pointers import write_rows
from fa_numba.runtime.cpu.pool import entry_for


def build(unpack: Any) -> Callable[..., None]:
    return entry_for(convert, unpack)


@inline
def convert(number: int, launch: Any, task: Conversion) -> None:
    first = number * task.job_size
    sums, size = task.sums + first, min(task.size - first, task.job_size)
    if task.itemsize:
        write_rows(sums, 0, task.result + first * task.itemsize, 0, task.itemsize, task.dtype, 1, size)
    else:
        for index in range(size):
            sums[index] = 0
