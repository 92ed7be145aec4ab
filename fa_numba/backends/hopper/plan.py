"""Which Hopper kernels a problem takes, and with what arguments."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fa_numba.backends.decode.merge_plan import plan_merge_splits, prefill_partials
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.helpers.sparse_plan import sparse_tile_lists
from fa_numba.backends.hopper import configs, dq_order, traffic
from fa_numba.backends.hopper.head_splits import with_backward_splits
from fa_numba.backends.hopper.params import DQ_ROWS, FUSED_KEYS, FusedConfig, Pages, Params, SlicedConfig, TwoPassConfig
from fa_numba.backends.hopper.tensor_maps import can_describe, is_ragged, staged_bias_array, tma_array
from fa_numba.backends.planning.aligned_copies import AlignedCopies
from fa_numba.backends.planning.head_dims import MAX_HEAD_DIM, head_dims_of, in_atoms
from fa_numba.backends.planning.kernel_params import (
    ceil_div,
    counted_schedule_of,
    has_many_heads,
    has_score_mods,
    paged,
    placeholder,
    plain_schedule,
    problem_shape_of,
    tile_count,
    tile_score_mods_of,
)
from fa_numba.backends.planning.kernel_specs import kernel_spec
from fa_numba.backends.planning.report import Report
from fa_numba.backends.planning.splits import with_splits
from fa_numba.hardware.constants import HOPPER, WARPGROUP_ROWS
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.constants import constant
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program
from fa_numba.runtime.tensor import Tensor

_MOST_SERIAL_QUERIES = 512  # of a group, since mma's backward pass does not split one
_SERIAL_QUERIES_A_TILE = 4  # or so many for each tile of keys, where few of those would fill the card


def unsupported_reason(problem: Problem, card: Card) -> str | None:
    if card.capability != HOPPER:
        return "it needs compute capability 9.0, and the {} has {}.{}".format(card.name, *card.capability)
    if problem.dtype.itemsize != 2:
        return f"it takes float16 and bfloat16, not {problem.dtype.name}"
    if problem.is_float8:
        return "its TMA loads cannot widen FP8"
    if max(problem.d, problem.d_v) > MAX_HEAD_DIM:
        return f"it takes head sizes up to {MAX_HEAD_DIM}, not {max(problem.d, problem.d_v)}"
    return None if problem.page_table is None else _unsupported_pages(problem)


def _unsupported_pages(problem: Problem) -> str | None:
    if (size := problem.k.shape[2]) % configs.LEAST_BOX_ROWS:
        return f"it takes pages of a multiple of {configs.LEAST_BOX_ROWS} tokens, not {size}"
    for pool in (problem.k, problem.v):
        if pool.has_aligned_rows and not can_describe(pool, ragged=True):  # mma reads such a pool without a copy
            return f"its TMA loads cannot follow the strides of {pool.buffer}"
    return None


def slower_reason(problem: Problem, *, backward: bool) -> str | None:
    """Why mma is the faster back end for a pass, whose queries would leave most of a tile here empty."""
    if problem.cache is not None or has_score_mods(problem) or problem.n_q > WARPGROUP_ROWS:
        return None
    widest, group = max(head_dims_of(problem)), problem.heads // problem.kv_heads
    if backward and widest == 64 and problem.n_k > FUSED_KEYS:
        tiles = problem.k.shape[0] * problem.kv_heads * ceil_div(problem.n_k, FUSED_KEYS)
        if problem.n_q * group <= min(_MOST_SERIAL_QUERIES, max(WARPGROUP_ROWS, _SERIAL_QUERIES_A_TILE * tiles)):
            return "its backward pass takes 128 queries a step, and these heads have few"
    if not backward and 128 < widest <= 256 and problem.n_k <= WARPGROUP_ROWS and has_many_heads(problem):
        return "its forward pass takes 128 queries a tile, and these wide heads have few"
    return None


def describe(problem: Problem, card: Card, *, backward: bool, deterministic: bool) -> Report:
    return traffic.backward_report(problem, card, deterministic) if backward else traffic.forward_report(problem, card)


def plan_forward(program: Program, problem: Problem, forward: Forward) -> None:
    aligned, config = _aligned_copies(program, problem), configs.forward_config(problem, program.card)
    arrays = {name: aligned.readable(name, getattr(problem, name), keys=name != "q") for name in "qkv"}
    arrays["out"] = aligned.writable("out", forward.out, keys=False)
    keys = configs.box_rows(problem, config.keys)
    operands = _tma_arrays(problem, arrays, q=WARPGROUP_ROWS, k=keys, v=keys, out=WARPGROUP_ROWS)
    if problem.page_table is not None:
        operands["pages"] = Pages(paged(problem, arrays["k"]), constant(keys))
    operands |= {"bias": staged_bias_array(problem, config.queries), "lse": aligned.lse(forward)}
    tiled = configs.with_forward_tiles(problem, program.card, config)
    split = replace(problem, splits=tiled.splits)
    operands |= {"partials": prefill_partials(program, split), "head_splits": split.splits}
    _launch(program, split, "forward", config, (config.queries, config.keys), operands, scheduled=tiled)
    if split.splits > 1:
        plan_merge_splits(program, problem, split.splits, operands["partials"], Forward(arrays["out"], operands["lse"]))
    aligned.finish()


def plan_backward(program: Program, problem: Problem, backward: Backward) -> None:
    aligned = _aligned_copies(program, problem)
    arrays, dbias = aligned.of_backward(backward), aligned.bias_sums(backward)
    split = with_backward_splits(problem, program.card)
    head_splits = split.kv_heads // problem.kv_heads * split.splits
    partials = {name: helpers.gradient_parts(program, name, arrays[name], head_splits) for name in ("dk", "dv")}
    fused = configs.fused_config(split, program.card, backward.deterministic)
    *by_keys, by_queries = configs.two_pass_configs(problem)
    queries = fused.queries if fused else by_keys[0].columns
    statistics, dq_states = helpers.row_statistics(program, problem, backward, arrays, queries, 1 if fused else None)

    keys = FUSED_KEYS if fused else WARPGROUP_ROWS  # in one TMA load
    operands = _tma_arrays(
        problem, arrays, q=queries, dout=queries, k=keys, v=keys, dk=WARPGROUP_ROWS, dv=WARPGROUP_ROWS
    )
    operands |= {"statistics": statistics, "head_splits": head_splits}
    operands |= {"dk_partials": partials["dk"], "dv_partials": partials["dv"]}
    if fused:
        d = head_dims_of(problem).d
        batches, heads, rows = statistics.lse.shape
        if problem.cu_seqlens_q is not None:  # the last block is read whole
            rows = tile_count(problem_shape_of(problem).queries, problem.sequences, DQ_ROWS) * DQ_ROWS + queries
        dq_accum = program.scratch((batches, heads, rows, in_atoms(d)), np.float32)
        operands |= {
            "bias": staged_bias_array(problem, queries),
            "dq_accum": dq_accum,
            "dq_states": dq_states,
            "dbias": dbias,
        }
        _launch(program, split, "backward_fused", fused, (FUSED_KEYS, queries), operands, backward)
        schedule, dq = plain_schedule(problem, queries), _tma_arrays(problem, arrays, dq=queries)["dq"]
        arguments = problem_shape_of(problem), schedule, statistics, dq_accum, dq_states, problem.scale, dq
        program.launch(
            kernel_spec("hopper.dq_convert:build", problem.dtype.name, d, queries), schedule.work_tiles, *arguments
        )
    else:
        for config in by_keys:
            _launch(program, split, f"backward_{config.kernel}", config, (config.rows, queries), operands)
        _plan_dq(program, problem, backward, by_queries, arrays, {"statistics": statistics, "dbias": dbias})
    with program.only_if(head_splits > 1):
        for name, partial in partials.items():
            helpers.add_heads(program, partial, arrays[name])
    helpers.sink_gradients(program, problem, backward)
    aligned.finish()
    helpers.subtract_key_mean(program, problem, backward, statistics.offsets, statistics.query_block)


def _plan_dq(
    program: Program,
    problem: Problem,
    backward: Backward,
    config: TwoPassConfig | SlicedConfig,
    arrays: dict[str, Tensor],
    operands: dict[str, Any],
) -> None:
    """The second of two passes. Like the forward pass, it splits the keys if the queries do not fill the card."""
    split, rows, keys = with_splits(problem, program.card, config.rows), WARPGROUP_ROWS, config.columns
    partials = helpers.gradient_parts(program, "dq", arrays["dq"], split.splits)
    operands = operands | _tma_arrays(problem, arrays, q=rows, dout=rows, k=keys, v=keys, dq=rows)
    operands |= {"partials": partials, "head_splits": split.splits}
    _launch(program, split, f"backward_{config.kernel}", config, (config.rows, keys), operands, backward)
    with program.only_if(split.splits > 1):
        helpers.add_heads(program, partials, arrays["dq"])


def _launch(
    program: Program,
    problem: Problem,
    kernel: str,
    config: Any,
    tile: tuple[int, int],
    operands: dict[str, Any],
    backward: Backward | None = None,
    scheduled: Problem | None = None,
) -> None:
    """Adds a persistent kernel. `tile` is its rows and columns, and `operands` are the fields of `Params` from q on.

    The kernel that is given `backward` sums the gradients of `mod_args`. Any `scheduled` has the work tiles.
    """
    by_keys, multiprocessors = "dk" in operands, program.card.multiprocessors
    sparse_tiles = sparse_tile_lists(program, problem, *tile, by_keys=by_keys)
    schedule = counted_schedule_of(scheduled or problem, tile[0], by_keys=by_keys)
    if in_order := isinstance(config, FusedConfig) and config.in_order:
        schedule = dq_order.ordered(schedule, problem, program.card, config.queries)
    has_counter = in_order or schedule.work_tiles > multiprocessors
    counter = program.scratch((1,), np.int64) if has_counter else placeholder(np.int64, 1)
    scores = *tile_score_mods_of(problem), problem.scale
    params = Params(problem_shape_of(problem), *scores, schedule, counter, sparse_tiles, **operands)
    spec = kernel_spec(f"hopper.{kernel}:build", configs.traits_of(problem, params.bias is not None), config)
    with helpers.mod_gradients(program, backward, params.mods) as mods:
        program.launch(spec, min(multiprocessors, schedule.work_tiles), params._replace(mods=mods))


def _tma_arrays(problem: Problem, arrays: dict[str, Tensor], **tile_rows: int) -> dict[str, Any]:
    """Describes each named array to TMA, for tiles of so many tokens."""
    return {
        name: tma_array(arrays[name], rows, ragged=is_ragged(problem, keys=name in ("k", "v", "dk", "dv")))
        for name, rows in tile_rows.items()
    }


def _aligned_copies(program: Program, problem: Problem) -> AlignedCopies:
    return AlignedCopies(program, problem, lambda tensor, keys: can_describe(tensor, ragged=is_ragged(problem, keys)))
