"""Checks the values of lengths, offsets and cache indices. No plan holds these checks, so each call repeats them."""

from __future__ import annotations

import os
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from fa_numba.frontend.binding import Arguments, Call
from fa_numba.frontend.options import INDICES, LENGTHS
from fa_numba.problem import Problem


class IndexLimits(NamedTuple):
    n_q: int
    n_k: int  # for a cache, its capacity
    appended: int  # -1 unless k and v are caches
    places: int  # slots or pages
    page_size: int
    rotary_positions: int  # 0 without rotary tables


def limits_of(problem: Problem | None, arguments: Arguments) -> IndexLimits | None:
    """The bounds on a call's indices, or None if it has no indices."""
    if problem is None or INDICES.isdisjoint(arguments):
        return None
    appended, positions = (-1, 0) if problem.cache is None else (problem.cache.appended, problem.cache.positions or 0)
    return IndexLimits(problem.n_q, problem.n_k, appended, problem.k.shape[0], problem.k.shape[2], positions)


def check_indices(call: Call, limits: tuple[Any, ...], *, synchronise: bool = False) -> None:
    """Checks the indices on the host. Kernels check those on a GPU, unless asked here: reading them synchronises."""
    readable = call.on_host
    if synchronise or os.environ.get("FA_NUMBA_CHECK") == "1":
        readable = readable | call.arrays
    if not (names := INDICES.intersection(readable)):
        return
    limits = IndexLimits._make(limits)
    if len(names) == 1 and "cache_seqlens" not in call.arrays and _surely_fits(readable.get("cache_seqlens"), limits):
        return
    for name in LENGTHS:
        if name in names:
            _check_lengths(name, call.read(name), limits)
    if limits.appended >= 0:
        _check_cache_indices(call, names, limits)


def _surely_fits(fill: Any, limits: IndexLimits) -> bool:
    """Passes the usual integer `cache_seqlens` without NumPy, which would take longer than the rest of the call."""
    if fill is None or not 0 <= (fill := int(fill)) <= limits.n_k - limits.appended:
        return False
    return not limits.rotary_positions or fill + limits.n_q <= limits.rotary_positions


def _check_lengths(name: str, values: np.ndarray, limits: IndexLimits) -> None:
    side, tokens = ("q", limits.n_q) if name.endswith("q") else ("k", limits.n_k)
    wrong = (values < 0) | (values > tokens)
    rule = f"lengths must be from 0 to the {tokens} tokens of {side}"
    if name.startswith("cu_"):
        wrong[0] |= values[0] != 0
        wrong[1:] |= values[1:] < values[:-1]
        rule = f"offsets must start at 0, never decrease, and end within the {tokens} tokens of {side}"
    _refuse(name, values, wrong, rule)


def _check_cache_indices(call: Call, readable: Container[str], limits: IndexLimits) -> None:
    """Checks a cache's indices, except those of packed sequences with no queries, which no kernel reads."""

    def read(name: str) -> Any:
        return call.read(name) if name in readable else None

    n_q: Any
    appended: Any
    n_q, capacity, appended, places, page_size, positions = limits
    is_full = "cache_seqlens" not in call.arrays and "cache_seqlens" not in readable
    seqlens = np.asarray(capacity) if is_full else read("cache_seqlens")
    page_table, batch_idx, leftpad = map(read, ("page_table", "cache_batch_idx", "cache_leftpad"))
    is_active: Any = True
    if "cu_seqlens_q" in call.arrays:
        if (offsets := read("cu_seqlens_q")) is None:
            n_q = appended = 0
        else:
            n_q = np.diff(offsets.astype(np.int64))
            appended, is_active = n_q * bool(appended), n_q > 0
    if batch_idx is not None:
        rule = f"k_cache has {places} slots"
        _refuse("cache_batch_idx", batch_idx, is_active & ((batch_idx < 0) | (batch_idx >= places)), rule)
    if seqlens is not None:
        rule = f"it must be from 0 to the capacity of {capacity} tokens"
        _refuse("cache_seqlens", seqlens, is_active & ((seqlens < 0) | (seqlens > capacity)), rule)
        seqlens = seqlens.astype(np.int64)
        rule = f"the new tokens would pass the capacity of {capacity}, so nothing was written; use a larger cache"
        _refuse("cache_seqlens", seqlens, is_active & (seqlens + appended > capacity), rule)
        if positions:
            rule = f"the queries from there on would pass the {positions} positions of rotary_cos"
            _refuse("cache_seqlens", seqlens, is_active & (seqlens + n_q > positions), rule)
    if leftpad is not None:
        wrong = (leftpad < 0) | (leftpad > (capacity if seqlens is None else seqlens))
        _refuse("cache_leftpad", leftpad, is_active & wrong, "it must be from 0 to cache_seqlens, which includes it")
    if page_table is not None and seqlens is not None:
        stops = np.reshape((seqlens + appended) * is_active, (-1, 1))
        in_use = np.arange(page_table.shape[1]) * page_size < stops
        wrong = in_use & ((page_table < 0) | (page_table >= places))
        _refuse("page_table", page_table, wrong, f"k_cache has {places} pages")
    if (page_table is not None or batch_idx is not None) and seqlens is not None and np.any(appended):
        _check_appends_are_apart(page_table, batch_idx, seqlens, appended, page_size)


def _check_appends_are_apart(page_table: Any, batch_idx: Any, seqlens: Any, appended: Any, page_size: int) -> None:
    """Refuses two new tokens for one place. A slot is like a single page."""
    name, table = ("cache_batch_idx", batch_idx[:, None]) if page_table is None else ("page_table", page_table)
    counts = np.broadcast_to(appended, len(table))
    owners = np.repeat(np.arange(len(table)), counts)
    pages, rows = np.divmod((seqlens - (np.cumsum(counts) - counts))[owners] + np.arange(len(owners)), page_size)
    places = table[owners, pages].astype(np.int64) * page_size + rows
    order = np.argsort(places, kind="stable")
    if (repeats := np.flatnonzero(np.diff(places[order]) == 0)).size:
        first, second = order[repeats[0] :][:2]
        place = f"row {rows[first]} of {'slot' if page_table is None else 'page'} {places[first] // page_size}"
        raise ValueError(
            f"{name} has sequences {owners[first]} and {owners[second]} both append to {place}, so nothing was "
            "written; give each a place of its own"
        )


def _refuse(name: str, values: np.ndarray, wrong: Any, rule: str) -> None:
    if np.any(wrong):
        index = np.unravel_index(np.argmax(wrong), np.shape(wrong)) if values.ndim else ()
        where = f"[{', '.join(map(str, index))}]" if index else ""
        raise ValueError(f"{name}{where} is {values[index]}; {rule}")
