"""Plans the helper kernels. Each function adds launches to a program, and names the module that has its kernel.

The bias's gradient needs matmuls: see `portable.plan.bias_gradient`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from fa_numba.algorithm.params import (
    FLAG_PARTS,
    Dropout,
    KeyOffsets,
    PagedKv,
    ProblemShape,
    Rotation,
    ScoreMods,
    Statistics,
    TileSchedule,
)
from fa_numba.backends.helpers.configs import (
    KEY_MEAN_BLOCKS,
    PARTS,
    SHARE,
    SINK_ROWS,
    THREADS,
    WARPS,
    Results,
)
from fa_numba.backends.helpers.flat_views import flattened, in_tiles, in_words
from fa_numba.backends.helpers.key_check_plan import plan_key_check
from fa_numba.backends.planning.head_dims import head_dims_of
from fa_numba.backends.planning.kernel_params import (
    ceil_div,
    dropout_threshold,
    key_lists_of,
    knows_row_sums,
    paged,
    placeholder,
    plain_schedule,
    problem_shape_of,
)
from fa_numba.backends.planning.main_kernel import WHOLE, Division, kernel_spec
from fa_numba.problem import Append, Backward, Forward, Hvp, Jvp, Problem, Tangents, sum_dtype_of
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import RuntimeScalar, Tensor

_BLOCKS_TO_FILL_A_MULTIPROCESSOR = 4
_BLOCKS_FOR_A_TABLE = 12  # on each multiprocessor
_KEYS_A_SAMPLE = 200  # at most, for each warp that looks for an offset
_GRADIENT_COPIES, _MOST_COPIED_ELEMENTS = 32, 2**13  # see `algorithm.mod_gradients`


def fill(program: Program, tensor: Tensor, value: float) -> None:
    (words,) = in_words(*flattened(tensor))
    _launch_elementwise(program, "elementwise:build_fill", words, _bits(value, tensor, words))


def copy(program: Program, source: Tensor, target: Tensor) -> None:
    """Copies `source`, which broadcasts to the target's shape and is rounded to its dtype."""
    pair = flattened(target, source.broadcast_to(target.shape))
    target, source = in_words(*pair) if source.dtype == target.dtype else pair
    if target.ndim == 4:
        tiles = in_tiles(target, source)
        program.launch(kernel_spec("helpers.elementwise:build_tiled_copy"), math.prod(tiles.grid), *tiles)
    else:
        _launch_elementwise(program, "elementwise:build_copy", target, source)


def gradient_parts(program: Program, name: str, whole: Tensor, parts: int) -> Tensor:
    """Room for this many float32 parts of a gradient, for `add_heads`. It is empty if there is only one."""
    if parts == 1:
        return placeholder(np.float32, 4)
    partials = program.scratch((whole.shape[0], whole.shape[1] * parts, *whole.shape[2:]), np.float32)
    rows = "queries" if name == "dq" else "keys"
    program.copies.append(f"{name}: it is summed from float32 parts, so that the few {rows} fill the GPU")
    return partials


def add_heads(program: Program, source: Tensor, target: Tensor) -> None:
    """Sums each run of the source's heads, in order, into one head of a (batch, head, token, feature) target.

    The source is float32. The rows of both are whole 16-byte chunks.
    """
    (words,), run = in_words(target), source.shape[1] // target.shape[1]
    spec = kernel_spec("helpers.elementwise:build_add_heads", target.dtype.name, program.card.has_pdl)
    program.launch(spec, ceil_div(words.size, THREADS), words, source, run)


def check_sequences(program: Program, problem: Problem, one: Forward | Backward | Jvp) -> None:
    """Ends a pass. Fills the padding of its results, and checks the indices that only the GPU can read."""
    if not (problem.sequences and problem.heads):
        return
    if problem.chosen:  # first, so that a wrong length is reported and not the entries that it puts out of range
        plan_key_check(program, problem, _results_of(problem, one))
    if not problem.has_indices:
        return
    results = _results_of(problem, one)
    batches, shares, pages = problem.q.shape[0], 1, paged(problem, problem.k)
    if problem.seqlens_q or problem.cu_seqlens_q or (problem.seqlens_k and results.by_key):
        enough = _BLOCKS_TO_FILL_A_MULTIPROCESSOR * program.card.multiprocessors
        largest = max(math.prod(rows.shape[1:]) for rows, _ in results.by_query + results.by_key)
        shares = max(1, min(ceil_div(enough, batches), max(ceil_div(largest, THREADS), problem.sequences // batches)))
    arguments = pages if isinstance(pages, PagedKv) else None, results, batches, shares, program.mistakes
    spec = kernel_spec("helpers.sequence_check:build", program.card.has_pdl)
    program.launch(spec, batches * shares, problem_shape_of(problem), *arguments)


def _results_of(problem: Problem, one: Forward | Backward | Jvp) -> Results:
    if isinstance(one, Forward):
        results = Results(_padded_rows(one, problem.sinks or -math.inf))
    elif isinstance(one, Jvp):
        primals = _padded_rows(one.forward, problem.sinks or -math.inf) if one.forward else ()
        results = Results(primals + _padded_rows(one.results, 0))
    else:
        sums = [_in_rows(tensor, 1) for tensor in (one.dsinks, *dict(one.dmod_args).values()) if tensor]
        if one.dbias:  # its first axis is the batch's, or has one entry
            sums.append(_in_rows(one.dbias, max(one.dbias.shape[0], 1)).transpose(2, 0, 1, 3))
        dq, dk, dv = (_padded_with(0, tensor) for tensor in (one.dq, one.dk, one.dv))
        # Sums are written only after a mistake. In wider words, their sizes would choose the kernel.
        elements = (tensor.view(np.dtype(f"u{tensor.dtype.itemsize}")) for tensor in sums)
        results = Results((dq,), (dk, dv), tuple((words, words.dtype.type(0)) for words in elements))
    return results


def _padded_rows(forward: Forward, lse_padding: float | Tensor) -> tuple[tuple[Tensor, Any], ...]:
    lse = [_padded_with(lse_padding, forward.lse.expand_dims(3))] if forward.lse else []
    return _padded_with(0, forward.out), *lse


def _padded_with(value: float | Tensor, rows: Tensor) -> tuple[Tensor, Any]:
    """An entry of `Results`. A `value` that is a tensor has a number for each head."""
    if isinstance(value, Tensor):
        return rows, value
    (words,) = in_words(rows)
    return words, _bits(value, rows, words)


def with_table(
    program: Program, problem: Problem, schedule: TileSchedule, rows: int, division: Division, *, by_keys: bool
) -> TileSchedule:
    """The schedule, with a table of its tiles if the division needs one."""
    if not division.has_table:
        return schedule
    shape, tokens = problem_shape_of(problem, division), problem.n_k if by_keys else problem.n_q
    skipping = (seqs for seqs in (shape.queries, shape.keys) if seqs.skipped_up_to)
    tiles = tokens // rows + min(
        [problem.sequences, *(seqs.tokens // (seqs.skipped_up_to[0] + 1) for seqs in skipping)]
    )
    if (key := (rows, by_keys)) not in program.tables:
        program.tables[key] = program.scratch((1 + tiles, 2), np.int32)
        spec = kernel_spec("helpers.work_tiles:build", program.card.has_pdl)
        program.launch(spec, 1, program.tables[key], shape, rows, int(by_keys))
    return schedule._replace(work_tiles=schedule.heads * tiles, tiles=tiles, table=(program.tables[key],))


def query_blocks(
    program: Program, problem: Problem, rows: int, division: Division
) -> tuple[ProblemShape, TileSchedule]:
    """The arguments of `query_block_at`, for a kernel before or after the one with this division."""
    division = division._replace(splits=1, head_splits=1)
    schedule = with_table(program, problem, plain_schedule(problem, rows), rows, division, by_keys=False)
    return problem_shape_of(problem, division), schedule


def blocks_for(schedule: TileSchedule, card: Card) -> int:
    """A block for each work tile. With a table there may be none, so each of a few blocks takes several."""
    most = _BLOCKS_FOR_A_TABLE * card.multiprocessors
    return min(schedule.work_tiles, most) if schedule.table else schedule.work_tiles


def row_deltas(program: Program, problem: Problem, backward: Backward) -> Tensor:
    """The paper's D = rowsum(dO ∘ O), less the gradient of the LSE. It has the axes of the LSE."""
    deltas = program.scratch(backward.lse.shape, problem.sum_dtype)
    _launch_by_rows(program, "reductions:build_deltas", backward.out, backward.dout, backward.dlse, deltas)
    return deltas


def row_statistics(
    program: Program,
    problem: Problem,
    backward: Backward,
    query_block: int,
    zeros: int | None,
    division: Division = WHOLE,
) -> tuple[Statistics, Tensor | None]:
    """Computes the LSE and D for a tensor-core backward pass, and this many `zeros` a query, for summing dQ.

    The sinks' gradients follow from those too.
    """
    offsets = key_offsets(program, problem, backward, flagged=True)
    statistics, zeroed, deltas = _row_statistics(program, problem, backward, query_block, division, zeros, offsets)
    sink_gradients(program, problem, backward, deltas)
    return statistics, zeroed


def dual_row_statistics(
    program: Program, problem: Problem, hvp: Hvp, query_block: int, division: Division
) -> tuple[Statistics, Statistics]:
    """`row_statistics` on dual numbers: the statistics, and their tangents."""
    backward, tsinks = hvp.backward, sink_tangents(program, problem, hvp.tangents)
    of_tangents = replace(backward, out=hvp.out_tangent, lse=hvp.lse_tangent, dlse=None)
    statistics, _, deltas = _row_statistics(program, problem, backward, query_block, division)
    # Without sinks, a row of the tangent of dS sums to zero.
    offsets = None if problem.sinks else key_offsets(program, problem, backward, flagged=True)
    tangents, _, tdeltas = _row_statistics(program, problem, of_tangents, query_block, division, None, offsets, True)
    sink_gradients(program, problem, backward, deltas, (tdeltas, hvp.lse_tangent, tsinks))
    return statistics._replace(offsets=offsets), tangents._replace(offsets=None)


def sink_tangents(program: Program, problem: Problem, tangents: Tangents) -> Tensor | None:
    """Those that are given, or zeros if the call has sinks."""
    if tangents.sinks or not problem.sinks:
        return tangents.sinks
    fill(program, zeros := program.scratch(problem.sinks.shape, problem.sinks.dtype), 0)
    return zeros


def _row_statistics(
    program: Program,
    problem: Problem,
    backward: Backward,
    query_block: int,
    division: Division,
    zeros: int | None = None,
    offsets: KeyOffsets | None = None,
    of_tangents: bool = False,
) -> tuple[Statistics, Tensor | None, Tensor | None]:
    """Also returns `row_deltas`, if the sinks need them."""
    schedule = plain_schedule(problem, query_block)
    padded, real = (schedule.batches, schedule.heads, schedule.tiles * query_block), problem.sum_dtype
    statistics = Statistics(program.scratch(padded, real), program.scratch(padded, real), query_block, offsets)
    zeroed = program.scratch((*padded, zeros), real) if zeros else None
    settings = problem.dtype.name, head_dims_of(problem).d_v, query_block, program.card.has_pdl, of_tangents
    sampled = problem.k, problem.v, problem.chosen and key_lists_of(problem)
    inputs = backward.out, backward.dout, backward.lse, backward.dlse, offsets and problem.sinks, *sampled
    parts = _sampled_parts(problem)
    shape, schedule = query_blocks(program, problem, query_block, division)
    flagging = ceil_div(problem.sequences * problem.kv_heads * parts, WARPS) if offsets else 0
    blocks = flagging + blocks_for(schedule, program.card)
    spec = kernel_spec("helpers.backward_preprocess:build", *settings)
    deltas = backward.dsinks and program.scratch(backward.lse.shape, real)
    program.launch(spec, blocks, shape, schedule, statistics, inputs, zeroed, deltas, flagging, parts)
    return statistics, zeroed, deltas


def _sampled_parts(problem: Problem) -> int:
    """How many parts of a head's keys are each sampled for an offset. The samples should be a small share of K."""
    if problem.cu_seqlens_q and not problem.chosen:  # packed sequences have no padding, and may be tiny
        return 1
    return FLAG_PARTS if _may_hide_keys(problem) else min(ceil_div(problem.n_k, _KEYS_A_SAMPLE), FLAG_PARTS)


def _may_hide_keys(problem: Problem) -> bool:
    """Whether keys inside the lengths and the window may be padding."""
    return any((problem.mask, problem.bias, problem.block_mask, problem.mask_mod, problem.score_mod, problem.chosen))


def key_offsets(program: Program, problem: Problem, backward: Backward, *, flagged: bool) -> KeyOffsets | None:
    """Room for the sums that keep the keys' mean out of dQ, and if only `flagged` heads have them, for the flags."""
    if not knows_row_sums(problem):
        return None
    flags = (
        program.scratch((problem.sequences, problem.heads, FLAG_PARTS), np.uint8)
        if flagged
        else placeholder(np.uint8, 3)
    )
    return KeyOffsets(flags, program.scratch((*backward.lse.shape, 2), np.float64))


def subtract_key_mean(
    program: Program,
    problem: Problem,
    backward: Backward,
    offsets: KeyOffsets | None,
    query_block: int,
    division: Division = WHOLE,
) -> None:
    """Corrects the finished dQ. `query_block` is a multiple of the queries in a step of the kernel that summed."""
    if offsets is None:
        return
    dv = backward.dv if _may_hide_keys(problem) else placeholder(problem.dtype, 4)
    shape, schedule = query_blocks(program, problem, query_block, division)
    enough = KEY_MEAN_BLOCKS * program.card.multiprocessors
    blocks = max(min(schedule.work_tiles, enough), ceil_div(schedule.work_tiles, THREADS))
    spec = kernel_spec("helpers.key_mean:build", head_dims_of(problem).d, program.card.has_pdl)
    lists, arrays = problem.chosen and key_lists_of(problem), (problem.k, dv, backward.lse, backward.dq)
    program.launch(spec, blocks, shape, schedule, query_block, offsets, lists, arrays, problem.scale)


def sink_gradients(
    program: Program, problem: Problem, backward: Backward, deltas: Tensor | None = None, tangents: tuple[Any, ...] = ()
) -> None:
    """Writes `backward.dsinks`, if it is asked for. A back end that has `row_deltas` already may pass them.

    Given the `tangents` of those, the LSE and the sinks, it writes the gradient's tangent.
    """
    if backward.dsinks is None:
        return
    deltas = deltas or row_deltas(program, problem, backward)
    terms = program.scratch((*deltas.shape[:2], ceil_div(deltas.shape[2], SINK_ROWS)), np.float64)
    queries = problem_shape_of(problem).queries
    arguments = deltas, backward.lse, problem.sinks, queries, problem.sequences, tangents
    _launch_by_rows(program, "reductions:build_sink_terms", terms, *arguments)
    sum_to(program, terms.expand_dims(3), backward.dsinks.expand_dims(0).expand_dims(2).expand_dims(3))


@contextmanager
def mod_gradients(program: Program, backward: Backward | None, mods: ScoreMods) -> Iterator[ScoreMods]:
    """Yields `mods` with zeroed sums, for the one kernel that adds to them, and then rounds those to `dmod_args`.

    The other kernels pass no `backward`. The sums are float64, since one element may take millions of atomic additions.
    """
    results = {name: result for name, result in (backward.dmod_args if backward else ()) if result.size}
    sums = {}
    for name, result in results.items():
        copies = _GRADIENT_COPIES if result.size <= _MOST_COPIED_ELEMENTS else 1
        sums[name] = program.scratch((copies, *result.shape), np.float64)
        fill(program, _in_rows(sums[name], 1), 0)
    if sums and mods.score_mod:
        gradients = tuple(map(sums.get, mods.score_mod.traced.value.graph.arguments))
        mods = mods._replace(score_mod=mods.score_mod._replace(gradients=gradients))
    yield mods
    for name, total in sums.items():
        source, target = _in_rows(total, total.shape[0]), _in_rows(results[name], 1)
        with program.only_if(total.shape[0] > 1):
            sum_to(program, source, target)
        with program.only_if(total.shape[0] == 1):
            copy(program, source.slice(2, 0, 1), target)


def _in_rows(compact: Tensor, rows: int) -> Tensor:
    """A compact tensor as (1, 1, rows, the rest)."""
    return replace(
        Tensor.compact(compact.buffer, compact.dtype, (1, 1, rows, compact.size // rows)), offset=compact.offset
    )


def sum_to(program: Program, source: Tensor, target: Tensor) -> None:
    """Sums, in a fixed order, over those of the four axes where the target has an extent of one."""
    summed = [whole if kept == 1 else 1 for whole, kept in zip(source.shape, target.shape, strict=True)]
    program.launch(kernel_spec("helpers.reductions:build_sum"), target.size, source, target, tuple(summed))


def plan_merge(
    program: Program, outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor | None
) -> None:
    """Merges attention over disjoint sets of keys. One kernel takes a few parts at a time, with an unrounded carry."""
    real = sum_dtype_of(out.dtype)
    carry_shape = out.shape if len(outs) > PARTS else (0,) * 4
    carry = (program.scratch(carry_shape, real), program.scratch(carry_shape[:3], real))
    for first in range(0, len(outs), PARTS):
        count = min(PARTS, len(outs) - first)
        slots = [first + slot % count for slot in range(PARTS)]  # the spare slots repeat parts, and are not read
        parts = tuple(outs[slot] for slot in slots), tuple(lses[slot] for slot in slots)
        is_last = first + count == len(outs)
        _launch_by_rows(program, "merge_attention:build", out, lse, *parts, count, *carry, int(first > 0), int(is_last))


def plan_append(program: Program, problem: Problem, append: Append) -> Tensor:
    """Appends to the caches. Returns the queries to attend with, which are rotated if the keys are."""
    rotary, no_table = append.rotary, placeholder(np.float32, 2)
    rotation = Rotation(rotary.cos, rotary.sin, int(rotary.interleaved)) if rotary else Rotation(no_table, no_table, 0)
    q = program.scratch(problem.q.shape, problem.dtype) if rotary else problem.q
    heads, tokens = 2 * problem.kv_heads, append.k.shape[2]
    if rotary:
        heads, tokens = heads + problem.heads, max(tokens, problem.n_q)
    rows = (problem.q.shape[0], heads, tokens) if problem.sequences and problem.k.size else (0, 0, 0)
    spec = kernel_spec("helpers.append:build", program.card.has_pdl)
    arrays = append.k, append.v, paged(problem, problem.k), paged(problem, problem.v), problem.q, q
    settings = rows, problem_shape_of(problem), rotation, tuple(map(int, append.saturates)), program.mistakes
    program.launch(spec, ceil_div(math.prod(rows), WARPS), *settings, *arrays)
    return q


def plan_seed(program: Program, seed_tensor: Tensor, entropy: RuntimeScalar) -> None:
    """Draws a 64-bit seed. A graph replays `entropy` unchanged, so the GPU's clock is mixed in."""
    program.launch(kernel_spec("helpers.elementwise:build_seed"), 1, seed_tensor.view(np.dtype(np.uint64)), entropy)


def plan_dropout_mask(program: Program, mask_tensor: Tensor, dropout_p: float, seed: RuntimeScalar | Tensor) -> None:
    """Writes what dropout keeps into (batch, head, query, key) booleans."""
    mask = mask_tensor.view(np.dtype(np.uint8))
    dropout = Dropout(seed, dropout_threshold(dropout_p), None)
    _launch_elementwise(program, "elementwise:build_mask", mask, dropout)


def plan_block_grids(program: Program, live: Tensor, full: Tensor, lists: Sequence[Tensor]) -> None:
    """`lists` are the counts and the indices of each row's partial blocks, and then those of its full ones."""
    grids = (grid.view(np.dtype(np.uint8)) for grid in (live, full))
    _launch_by_rows(program, "block_grids:build", *grids, tuple(lists[:2]), tuple(lists[2:]))


def _launch_elementwise(program: Program, builder: str, target: Tensor, *arguments: Any) -> None:
    program.launch(kernel_spec(f"helpers.{builder}"), ceil_div(target.size, THREADS * SHARE), target, *arguments)


def _launch_by_rows(program: Program, builder: str, rows: Tensor, *arguments: Any) -> None:
    """Launches one warp for each index into the first three axes."""
    program.launch(kernel_spec(f"helpers.{builder}"), ceil_div(math.prod(rows.shape[:3]), WARPS), rows, *arguments)


def _bits(value: float, tensor: Tensor, words: Tensor) -> np.generic:
    """The value of each of `words` when every element of `tensor` is `value`."""
    return np.full(words.dtype.itemsize // tensor.dtype.itemsize, value, tensor.dtype).view(words.dtype)[0]
