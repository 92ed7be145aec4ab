"""Which Hopper kernels a problem takes, and with what arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fa_numba.algorithm.params import Statistics, TileSchedule
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.hopper import configs, traffic
from fa_numba.backends.hopper.configs import FUSED_KEYS, GROUP_ROWS
from fa_numba.backends.hopper.params import Call, Side
from fa_numba.backends.hopper.tensor_maps import can_describe, is_ragged, source, stages_bias
from fa_numba.backends.planning.aligned_copies import AlignedCopies
from fa_numba.backends.planning.head_dims import MAX_HEAD_DIM, head_dims_of
from fa_numba.backends.planning.kernel_params import (
    has_uneven_work,
    placeholder,
    plain_schedule,
    problem_shape_of,
    schedule_of,
    tile_score_mods_of,
)
from fa_numba.backends.planning.report import Report
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import KernelSpec, Program
from fa_numba.runtime.tensor import Tensor

# The arrays on each side of a kernel: resident, streamed, and the result. Kernels are named by what they compute.
_SIDES = {
    "out": (("q", "k", "out"), (None, "v", None)),
    "q": (("q", "k", "dq"), ("dout", "v", None)),
    "kv": (("k", "q", "dk"), ("v", "dout", "dv")),
}


class _Tiles(NamedTuple):
    computes: str  # a key of _SIDES
    rows: int
    columns: int
    resident_rows: int = GROUP_ROWS  # in one slot


def unsupported_reason(problem: Problem, card: Card) -> str | None:
    if problem.score_mod or problem.mask_mod:
        return "it takes no score_mod or mask_mod"
    if card.capability != (9, 0):
        return "it needs compute capability 9.0, and the {} has {}.{}".format(card.name, *card.capability)
    if problem.dtype.itemsize != 2:
        return f"it takes float16 and bfloat16, not {problem.dtype.name}"
    if max(problem.d, problem.d_v) > MAX_HEAD_DIM:
        return f"it takes head sizes up to {MAX_HEAD_DIM}, not {max(problem.d, problem.d_v)}"
    if problem.page_table is not None:
        return "its copy engine does not follow page tables"
    return None


def describe(problem: Problem, card: Card, *, backward: bool, deterministic: bool) -> Report:
    if backward:
        return traffic.backward_report(problem, card, deterministic)
    return traffic.forward_report(problem)


def plan_forward(program: Program, problem: Problem, forward: Forward) -> None:
    aligned, staged = _aligned_copies(program, problem), stages_bias(problem)
    arrays = {name: aligned.readable(name, getattr(problem, name), keys=name != "q") for name in "qkv"}
    arrays["out"] = aligned.writable("out", forward.out, keys=False)
    config = configs.forward_shape(problem, staged)
    tiles = _Tiles("out", GROUP_ROWS * config.consumers, config.keys)
    _launch(program, problem, "forward", config, tiles, arrays, staged, lse=aligned.lse(forward))
    aligned.finish()


def plan_backward(program: Program, problem: Problem, backward: Backward) -> None:
    aligned = _aligned_copies(program, problem)
    arrays, dbias = aligned.of_backward(backward), aligned.bias_sums(backward)
    by_keys = configs.with_enough_key_heads(problem, program.card)
    has_parts = by_keys.kv_heads > problem.kv_heads
    if has_parts:
        arrays |= {f"{name} parts": _parts_of(name, arrays[name], program, by_keys) for name in ("dk", "dv")}
    fused = None if backward.deterministic else configs.fused_shape(problem)
    query_block = fused.queries if fused else configs.sweeps(problem)[0].columns

    statistics, dq_states = helpers.row_statistics(
        program, problem, backward, arrays, query_block, 1 if fused else None
    )
    if fused:
        d = head_dims_of(problem).d
        dq_accum = program.scratch((*statistics.lse.shape, configs.padded(d)), np.float32)
        tiles, sums = _Tiles("kv", FUSED_KEYS, query_block, FUSED_KEYS), {"dq_accum": dq_accum, "dq_states": dq_states}
        staged = stages_bias(problem)
        _launch(program, by_keys, "backward_fused", fused, tiles, arrays, staged, statistics, **sums, dbias=dbias)
        schedule, dq = plain_schedule(problem, query_block), _source(problem, arrays, "dq", query_block)
        arguments = problem_shape_of(problem), schedule, statistics, dq_accum, dq_states, float(problem.scale), dq
        program.launch(_spec("dq_convert:build", problem.dtype.name, d, query_block), schedule.work_tiles, *arguments)
    else:
        for sweep in configs.sweeps(problem):
            tiles = _Tiles(sweep.gradients, sweep.rows, sweep.columns)
            divided, own_dbias = (problem, dbias) if sweep.gradients == "q" else (by_keys, None)
            module = "backward_paired" if sweep.paired else "backward_split"
            _launch(program, divided, module, sweep, tiles, arrays, False, statistics, dbias=own_dbias)
    with program.only_if(has_parts):
        for name in ("dk", "dv"):
            helpers.add_heads(program, _parts(problem, arrays, name), arrays[name])
    helpers.sink_gradients(program, problem, backward)
    aligned.finish()


def _launch(
    program: Program,
    problem: Problem,
    module: str,
    config: Any,
    tiles: _Tiles,
    arrays: dict[str, Tensor],
    staged: bool,
    statistics: Statistics | None = None,
    **results: Any,
) -> None:
    by_keys, boxes = _is_by_keys(tiles.computes), (tiles.resident_rows, tiles.columns, GROUP_ROWS)
    sharing = problem.kv_heads // arrays["k"].shape[1]

    def side(*names: str | None) -> Side:
        resident, streamed, result = (_source(problem, arrays, *each) for each in zip(names, boxes, strict=True))
        return Side(resident, streamed, result, sharing, statistics and _parts(problem, arrays, names[-1]))

    first, second = (side(*names) for names in _SIDES[tiles.computes])
    bias = source(problem.bias, tiles.columns if by_keys else tiles.rows) if problem.bias and staged else None
    sparse_tiles = helpers.sparse_tile_lists(program, problem, tiles.rows, tiles.columns, by_keys=by_keys)
    schedule = schedule_of(problem, tiles.rows, by_keys=by_keys)
    counter = _counter(program, problem, schedule)
    rules = (problem_shape_of(problem), *tile_score_mods_of(problem), float(problem.scale))
    call = Call(*rules, schedule, counter, sparse_tiles, first, second, bias, statistics, **results)
    spec = _spec(f"{module}:build", configs.variant_of(problem, staged), config)
    program.launch(spec, min(schedule.work_tiles, program.card.multiprocessors), call)


def _counter(program: Program, problem: Problem, schedule: TileSchedule) -> Tensor:
    """Blocks draw their later jobs from it, if jobs differ in size."""
    needed = has_uneven_work(problem) and schedule.work_tiles > program.card.multiprocessors
    counter = program.scratch((1,), np.int32) if needed else placeholder(problem, np.int32, 1)
    if has_uneven_work(problem):
        with program.only_if(needed):
            program.launch(_spec("warp_roles:build_counter"), 1, counter)
    return counter


def _parts_of(name: str, whole: Tensor, program: Program, by_keys: Problem) -> Tensor:
    parts = program.scratch((*by_keys.k.shape[:3], whole.shape[3]), np.float32)
    helpers.clear_padding(program, by_keys, parts, keys=True)
    program.copies.append(f"{name}: it is summed from float32 parts, so that the few key heads fill the GPU")
    return parts


def _parts(problem: Problem, arrays: dict[str, Tensor], name: str | None) -> Tensor:
    return arrays.get(f"{name} parts") or placeholder(problem, np.float32, 4)


def _aligned_copies(program: Program, problem: Problem) -> AlignedCopies:
    return AlignedCopies(program, problem, lambda tensor, keys: can_describe(tensor, ragged=is_ragged(problem, keys)))


def _source(problem: Problem, arrays: dict[str, Tensor], name: str | None, rows: int) -> Any:
    return name and source(arrays[name], rows, ragged=is_ragged(problem, _is_by_keys(name)))


def _is_by_keys(name: str) -> bool:
    return name[-1] in "kv"


def _spec(builder: str, *settings: object) -> KernelSpec:
    return KernelSpec(f"{__package__}.{builder}", settings)
