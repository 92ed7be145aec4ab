"""Writes the entries that dropout keeps. A job is one query of one head."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fa_numba.algorithm.dropout import keeps, philox_state
from fa_numba.dsl.numbers import inline, int32
from fa_numba.runtime.cpu.pool import entry_for


def build(unpack: Any) -> Callable[..., None]:
    return entry_for(write_row, unpack)


@inline
def write_row(number: int, launch: Any, mask: Any, heads: int, n_q: int, n_k: int, seed: Any, threshold: int) -> None:
    pair, query = number // n_q, int32(number % n_q)
    rng, row = philox_state(seed, pair // heads, pair % heads), mask + number * n_k
    for key in range(n_k):
        row[key] = keeps(rng, threshold, query, int32(key))
