"""Plans each kind of call on the host."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fa_numba.backends.cpu import support
from fa_numba.backends.cpu.append import append_to_caches, rotate_queries
from fa_numba.backends.cpu.kernel_params import inputs_of, operand_of, optional_array, optional_operand, precision_of
from fa_numba.backends.cpu.params import BackwardOperands, Conversion, Order, Splits, Tiling
from fa_numba.backends.cpu.steps import Memory, Steps
from fa_numba.backends.cpu.tiling import (
    DECODE_KEY_TILE,
    KEY_TILE,
    backward_buffers,
    decode_buffers,
    forward_buffers,
    key_tile_of,
    lanes_of,
    most_job_rows,
    tiling_of,
)
from fa_numba.backends.planning.report import Report
from fa_numba.problem import Append, Backward, Forward, Problem
from fa_numba.runtime.cpu.arguments import Pointer
from fa_numba.runtime.cpu.threads import thread_count
from fa_numba.runtime.program import KernelSpec
from fa_numba.runtime.tensor import Tensor

_FORWARD, _DECODE, _BACKWARD, _CONVERT = (
    KernelSpec(f"fa_numba.backends.cpu.{name}:build") for name in ("forward", "decode", "backward", "convert")
)
_CONVERTED_AT_ONCE = 2**15
_JOBS_PER_SEQUENCE, _FEWEST_SPLIT_KEYS = 64, 512  # in decoding
_ROWS_PER_READ = 6  # reading a key takes about as long as its products with this many queries
_SECONDS_PER_PRODUCT, _SECONDS_PER_ELEMENT = 3e-11, 3e-10  # of one core, roughly
_MOST_COPIED = 2**22  # elements, over all the copies of a gradient of `mod_args`
_NOMINAL_THREADS = 16  # that a deterministic pass is cut for, since the cuts decide the order of its sums


def plan_forward(steps: Steps, problem: Problem, forward: Forward) -> None:
    if problem.cu_seqlens_q or problem.seqlens_q:
        steps.add(_fill_padding, problem, forward)
    if not _has_queries(problem):
        return
    few, results = _few_queries(problem), (operand_of(forward.out), optional_operand(forward.lse))
    if few:
        _plan_decode(steps, problem, few, results)
    if few < problem.n_q:
        _plan_tiles(steps, replace(problem, skipped=few), results)


def _few_queries(problem: Problem) -> int:
    """Sequences with up to this many go to the decoding kernel."""
    few = min(problem.n_q, lanes_of(precision_of(problem)) // 2)
    if problem.cache is not None and problem.cu_seqlens_q is not None:  # prompts and single tokens in one batch
        return few
    has_many_keys = problem.cache is not None or problem.n_k > KEY_TILE
    return few if few == problem.n_q and has_many_keys and problem.block_mask is None else 0


def _plan_tiles(steps: Steps, problem: Problem, results: tuple[Any, ...]) -> None:
    real = precision_of(problem)
    tiling = tiling_of(problem, real, thread_count())
    inputs = inputs_of(steps, problem, tiling)
    buffers = forward_buffers(tiling, inputs.pitch, real)
    steps.launch(_FORWARD, tiling.schedule.work_tiles, _seconds(problem), inputs, *results, buffers)


def _plan_decode(steps: Steps, problem: Problem, queries: int, results: tuple[Any, ...]) -> None:
    real, pairs = precision_of(problem), problem.sequences * problem.kv_heads
    tiling = Tiling(None, queries, problem.heads // problem.kv_heads, DECODE_KEY_TILE, problem.kv_heads)
    inputs = inputs_of(steps, problem, tiling)
    most = min(-(-_JOBS_PER_SEQUENCE // problem.kv_heads), problem.n_k // _FEWEST_SPLIT_KEYS + 1)
    partials = steps.empty((most, queries, problem.sequences, problem.heads, inputs.pitch + 2), real)
    finished = steps.zeros((pairs,), np.int64)
    splits = Splits(most, _FEWEST_SPLIT_KEYS, Pointer(partials, real), Pointer(finished, finished.dtype))
    rows = queries * tiling.heads + _ROWS_PER_READ
    seconds = pairs * rows * (problem.n_k + 32) * (problem.d + problem.d_v) * _SECONDS_PER_PRODUCT
    steps.launch(_DECODE, pairs * most, seconds, inputs, *results, splits, decode_buffers(tiling, inputs.pitch, real))


def _fill_padding(problem: Problem, forward: Forward, memory: Memory) -> None:
    memory.view(forward.out)[...] = 0
    if forward.lse is not None:
        memory.view(forward.lse)[...] = -np.inf if problem.sinks is None else memory.view(problem.sinks)[:, None]


def plan_backward(steps: Steps, problem: Problem, backward: Backward) -> None:
    real = precision_of(problem)
    if problem.cu_seqlens_q or problem.seqlens_q:
        steps.add(support.clear, backward.dq)
    dk, dv = _sums_for(steps, backward.dk, real), _sums_for(steps, backward.dv, real)
    dbias = backward.dbias and _sums_for(steps, backward.dbias, real)
    dsinks = backward.dsinks and steps.zeros(backward.lse.shape, np.float64)
    # Jobs add to these in order. Each sequence and key head has its own copy if there is room, or else all take turns.
    copies = problem.q.shape[0], problem.kv_heads
    is_serial = any(result.size * copies[0] * copies[1] > _MOST_COPIED for _, result in backward.dmod_args)
    copies = (1, 1) if is_serial else copies
    mod_sums = {name: steps.zeros(copies + result.shape, np.float64) for name, result in backward.dmod_args}
    if _has_queries(problem):
        chains, batch_first = (1, True) if is_serial else _chains_of(problem, dbias)
        threads = _NOMINAL_THREADS if backward.deterministic else thread_count()
        tiling = tiling_of(problem, real, threads, batch_first=batch_first)
        pairs = problem.sequences, problem.kv_heads
        dmod_args = {name: sums.broadcast_to(pairs + sums.shape[2:]) for name, sums in mod_sums.items()}
        inputs, jobs = inputs_of(steps, problem, tiling, dbias, dmod_args), tiling.schedule.work_tiles
        operands = BackwardOperands(
            *map(operand_of, (backward.dout, backward.out, backward.lse)),
            dlse=optional_operand(backward.dlse),
            dq=operand_of(backward.dq),
            dk=operand_of(dk),
            dv=operand_of(dv),
            dsinks=optional_array(dsinks, np.dtype(np.float64), 3),
        )
        progress = steps.zeros((jobs + 1,), np.int64)
        counters = (Pointer(tensor, progress.dtype) for tensor in (progress, progress.slice(0, jobs, jobs + 1)))
        lead = -1 if dbias is None else 0 if dbias.shape[3] == problem.n_k else problem.n_k  # all keys share one sum
        order = Order(chains, *counters, problem.n_k if mod_sums else lead)  # type: ignore[call-arg]
        buffers = backward_buffers(tiling, inputs.pitch, real)
        steps.launch(_BACKWARD, jobs, 2.5 * _seconds(problem), inputs, operands, order, buffers)
    for sums, result in ((dk, backward.dk), (dv, backward.dv), (dbias, backward.dbias)):
        if sums and sums is not result:
            _convert(steps, sums, result)
    if dsinks is not None:
        steps.add(_sum_over, (0, 2), dsinks, backward.dsinks)
    for name, result in backward.dmod_args:
        steps.add(_sum_over, (0, 1), mod_sums[name], result)


def _sums_for(steps: Steps, result: Tensor, real: np.dtype) -> Tensor:
    """Zeros to add a gradient to: the result itself, if it has the precision."""
    sums = result
    if result.dtype != real:
        strides = tuple(stride // result.dtype.itemsize * real.itemsize for stride in result.strides)
        sums = replace(steps.empty(result.shape, real), strides=strides)
    _convert(steps, sums, None)
    return sums


def _convert(steps: Steps, sums: Tensor, result: Tensor | None) -> None:
    """Without a result, it clears the sums."""
    target = operand_of(result or sums)
    sizes: Any = map(np.int64, (result.dtype.itemsize if result else 0, sums.size, _CONVERTED_AT_ONCE))
    task = Conversion(Pointer(sums, sums.dtype), target.start, target.dtype, *sizes)
    steps.launch(_CONVERT, -(-sums.size // _CONVERTED_AT_ONCE), sums.size * _SECONDS_PER_ELEMENT, task)


def _chains_of(problem: Problem, dbias: Tensor | None) -> tuple[int, bool]:
    """The count of chains, and whether job numbers must count the batch fastest to space each chain evenly."""
    batches = problem.q.shape[0]
    if dbias is not None and dbias.shape[1] < problem.heads:
        return dbias.shape[0], True
    if dbias is not None and dbias.shape[0] < batches:
        return problem.kv_heads, False
    return batches * problem.kv_heads, True


def _sum_over(axes: tuple[int, ...], parts: Tensor, result: Tensor, memory: Memory) -> None:
    memory.view(result)[...] = memory.view(parts).sum(axes)


def _has_queries(problem: Problem) -> bool:
    return bool(problem.sequences and problem.heads and problem.n_q)


def _seconds(problem: Problem) -> float:
    """An upper estimate of the forward pass on one core, with no tile skipped."""
    rows = problem.q.shape[0] * problem.heads * max(problem.n_q, lanes_of(precision_of(problem)))
    return rows * (problem.n_k + 16) * (problem.d + problem.d_v + 16) * _SECONDS_PER_PRODUCT


def plan_append(steps: Steps, problem: Problem, append: Append) -> Tensor:
    """Returns the queries to attend with."""
    steps.add(append_to_caches, problem, append)
    if append.rotary is None:
        return problem.q
    rotated = steps.empty(problem.q.shape, problem.dtype)
    steps.add(rotate_queries, problem, append.rotary, rotated)
    return rotated


def plan_merge(steps: Steps, *arguments: Any) -> None:
    steps.add(support.merge, *arguments)


def plan_dropout_mask(steps: Steps, *arguments: Any) -> None:
    steps.add(support.write_dropout_mask, *arguments)


def plan_seed(steps: Steps, *arguments: Any) -> None:
    steps.add(support.draw_seed, *arguments)


def copy(steps: Steps, source: Tensor, target: Tensor) -> None:
    steps.add(support.copy, source, target)


def describe(problem: Problem, card: None, *, backward: bool, deterministic: bool) -> Report:
    return Report(most_job_rows(problem, precision_of(problem)), key_tile_of(problem))
