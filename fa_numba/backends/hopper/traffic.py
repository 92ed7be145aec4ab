"""The bytes that the Hopper kernels ask of global memory, kernel by kernel. docs/api.md says what counts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from fa_numba.backends.decode.params import PARTIAL_SPARE
from fa_numba.backends.hopper import configs
from fa_numba.backends.hopper.head_splits import with_backward_splits
from fa_numba.backends.hopper.params import FUSED_KEYS, ForwardConfig, SlicedConfig
from fa_numba.backends.hopper.tile_counts import is_predictable, visits_of
from fa_numba.backends.planning.head_dims import head_dims_of, in_atoms
from fa_numba.backends.planning.report import Report
from fa_numba.backends.planning.splits import with_splits
from fa_numba.hardware.constants import WARP
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

Traffic = tuple[int, int]  # bytes read and written, for one key head and its query heads

LANES_IN_ROW = 4  # of a register tile; each reads the row's statistics for itself
STATE_READERS = 256  # the threads that convert a tile of dQ; each reads the state of its sums
_FLOAT = 4
_STATISTICS = 2 * _FLOAT  # a query's LSE and D


def forward_report(problem: Problem, card: Card) -> Report:
    config = configs.forward_config(problem, card)
    return _report(problem, config.queries, config.keys, _forward(problem, card, config))


def backward_report(whole: Problem, card: Card, deterministic: bool) -> Report:
    problem = with_backward_splits(whole, card)
    gradients = problem.n_k * sum(_row_bytes(problem))  # dK and dV serve the whole group
    written = (0, _gradient_bytes(problem, gradients, in_parts=problem.kv_heads * problem.splits > whole.kv_heads))
    if fused := configs.fused_config(problem, card, deterministic):
        return _report(problem, fused.queries, FUSED_KEYS, chain([written], _fused(problem, fused.queries)))
    by_keys = configs.two_pass_configs(problem)[0]
    return _report(problem, by_keys.columns, by_keys.rows, chain([written], _two_pass(problem, card)))


def lse_readers(problem: Problem) -> int:
    """The threads that share a query in the statistics kernel. Each takes some features, and reads the LSE."""
    return min(WARP, 1 << (head_dims_of(problem).d_v // 8 - 1).bit_length())


def _report(problem: Problem, queries: int, keys: int, kernels: Iterator[Traffic]) -> Report:
    if not is_predictable(problem):
        return Report(queries, keys)
    heads = problem.sequences * problem.kv_heads
    return Report(queries, keys, *(heads * sum(counts) for counts in zip(*kernels, strict=True)))


def _forward(problem: Problem, card: Card, config: ForwardConfig) -> Iterator[Traffic]:
    problem = configs.with_forward_tiles(problem, card, config)
    (q, v), visits = _row_bytes(problem), visits_of(problem, config.queries, config.keys, by_keys=False)
    v //= config.slices  # on average
    partials = problem.splits * (head_dims_of(problem).d_v + PARTIAL_SPARE) * _FLOAT // config.slices
    written = problem.n_q * (partials if problem.splits > 1 else v + _FLOAT)
    yield _in_group(problem, config.heads * visits.resident * q + visits.streamed * (q + v), config.heads * written)


def _fused(problem: Problem, queries: int) -> Iterator[Traffic]:
    q, _ = _row_bytes(problem)
    sums = queries * in_atoms(problem.d) * _FLOAT  # of one tile, which is never clipped
    tiles = -(-problem.n_q // queries)
    steps = visits_of(problem, FUSED_KEYS, queries, by_keys=True).steps
    yield _statistics(problem, queries)
    yield _in_group(problem, 0, tiles * queries * _FLOAT)  # the same kernel zeroes the states of the sums
    yield from _by_keys(problem, FUSED_KEYS, queries)
    yield _in_group(problem, 0, steps * sums)
    yield _in_group(problem, tiles * (sums + STATE_READERS * _FLOAT), problem.n_q * q)


def _two_pass(problem: Problem, card: Card) -> Iterator[Traffic]:
    *by_keys, by_queries = configs.two_pass_configs(problem)
    yield _statistics(problem, by_keys[0].columns)
    for config in by_keys:
        is_dv_alone = isinstance(config, SlicedConfig) and config.gradient == "dv"
        yield from _by_keys(problem, config.rows, config.columns, reads_v=not is_dv_alone)
    split = with_splits(replace(problem, splits=1), card, by_queries.rows)
    yield _by_queries(split, by_queries.rows, by_queries.columns)


def _statistics(problem: Problem, query_block: int) -> Traffic:
    _, v = _row_bytes(problem)
    lse = _FLOAT * lse_readers(problem)
    return _in_group(problem, problem.n_q * (2 * v + lse), -(-problem.n_q // query_block) * query_block * _STATISTICS)


def _by_keys(problem: Problem, keys: int, queries: int, reads_v: bool = True) -> Iterator[Traffic]:
    """The resident tiles serve the whole group, and each query head streams past them."""
    (k, v), visits = _row_bytes(problem), visits_of(problem, keys, queries, by_keys=True)
    yield visits.resident * (k + v * reads_v), 0
    yield _in_group(problem, visits.streamed * (k + v) + visits.steps * queries * _STATISTICS, 0)


def _by_queries(problem: Problem, queries: int, keys: int) -> Traffic:
    (q, v), visits = _row_bytes(problem), visits_of(problem, queries, keys, by_keys=False)
    statistics = visits.work_tiles * queries * LANES_IN_ROW * _STATISTICS
    written = _gradient_bytes(problem, problem.n_q * q, problem.splits > 1)
    return _in_group(problem, (visits.resident + visits.streamed) * (q + v) + statistics, written)


def _gradient_bytes(problem: Problem, whole: int, in_parts: bool) -> int:
    return problem.splits * whole * _FLOAT // problem.dtype.itemsize if in_parts else whole


def _in_group(problem: Problem, read: int, written: int) -> Traffic:
    group = problem.heads // problem.kv_heads
    return group * read, group * written


def _row_bytes(problem: Problem) -> tuple[int, ...]:
    """Of a query or key, and of a value. A head size is padded to a multiple of 8, in a copy."""
    return tuple(-(-size // 8) * 8 * problem.dtype.itemsize for size in (problem.d, problem.d_v))
