"""Which Hopper kernels a problem takes, and with what arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fa_numba.algorithm.params import Order, Statistics
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.hopper import configs, traffic
from fa_numba.backends.hopper.configs import FUSED_KEYS, GROUP_ROWS
from fa_numba.backends.hopper.params import Call, Side
from fa_numba.backends.hopper.tensor_maps import can_describe, is_ragged, source, stages_bias
from fa_numba.backends.planning.aligned_copies import StandIns
from fa_numba.backends.planning.head_dims import MAX_WIDTH, widths_of
from fa_numba.backends.planning.kernel_params import (
    absent,
    geometry_of,
    has_uneven_jobs,
    order_of,
    plain_order,
    tile_scoring_of,
)
from fa_numba.backends.planning.report import Report
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program, Recipe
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


def refusal(problem: Problem, card: Card) -> str | None:
    if card.capability != (9, 0):
        return "it needs compute capability 9.0, and the {} has {}.{}".format(card.name, *card.capability)
    if problem.dtype.itemsize != 2:
        return f"it takes float16 and bfloat16, not {problem.dtype.name}"
    if max(problem.d, problem.d_v) > MAX_WIDTH:
        return f"it takes head sizes up to {MAX_WIDTH}, not {max(problem.d, problem.d_v)}"
    if problem.pages is not None:
        return "its copy engine does not follow page tables"
    return None


def describe(problem: Problem, card: Card, *, backward: bool, deterministic: bool) -> Report:
    if backward:
        return traffic.backward_report(problem, card, deterministic)
    return traffic.forward_report(problem)


def plan_forward(program: Program, problem: Problem, forward: Forward) -> None:
    stand_ins, staged = _stand_ins(program, problem), stages_bias(problem)
    arrays = {name: stand_ins.readable(name, getattr(problem, name), keys=name != "q") for name in "qkv"}
    arrays["out"] = stand_ins.writable("out", forward.out, keys=False)
    shape = configs.forward_shape(problem, staged)
    tiles = _Tiles("out", GROUP_ROWS * shape.consumers, shape.keys)
    _launch(program, problem, "forward", shape, tiles, arrays, staged, lse=stand_ins.lse(forward))
    stand_ins.finish()


def plan_backward(program: Program, problem: Problem, backward: Backward) -> None:
    stand_ins = _stand_ins(program, problem)
    arrays, dbias = stand_ins.of_backward(backward), stand_ins.bias_sums(backward)
    by_keys = configs.with_enough_key_heads(problem, program.card)
    has_parts = by_keys.kv_heads > problem.kv_heads
    if has_parts:
        arrays |= {f"{name} parts": _parts_of(name, arrays[name], program, by_keys) for name in ("dk", "dv")}
    fused = None if backward.deterministic else configs.fused_shape(problem)
    granule = fused.queries if fused else configs.sweeps(problem)[0].columns

    statistics, dq_states = helpers.row_statistics(program, problem, backward, arrays, granule, 1 if fused else None)
    if fused:
        d = widths_of(problem).d
        dq_sums = program.scratch((*statistics.lse.shape, configs.padded(d)), np.float32)
        tiles, sums = _Tiles("kv", FUSED_KEYS, granule, FUSED_KEYS), {"dq_sums": dq_sums, "dq_states": dq_states}
        staged = stages_bias(problem)
        _launch(program, by_keys, "backward_fused", fused, tiles, arrays, staged, statistics, **sums, dbias=dbias)
        order, dq = plain_order(problem, granule), _source(problem, arrays, "dq", granule)
        arguments = geometry_of(problem), order, statistics, dq_sums, dq_states, float(problem.scale), dq
        program.launch(_recipe("dq_convert:build", problem.dtype.name, d, granule), order.jobs, *arguments)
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
    stand_ins.finish()


def _launch(
    program: Program,
    problem: Problem,
    module: str,
    shape: Any,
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
    lists = helpers.tile_lists(program, problem, tiles.rows, tiles.columns, by_keys=by_keys)
    order = order_of(problem, tiles.rows, by_keys=by_keys)
    counter = _counter(program, problem, order)
    rules = (geometry_of(problem), *tile_scoring_of(problem), float(problem.scale))
    call = Call(*rules, order, counter, lists, first, second, bias, statistics, **results)
    recipe = _recipe(f"{module}:build", configs.variant_of(problem, staged), shape)
    program.launch(recipe, min(order.jobs, program.card.multiprocessors), call)


def _counter(program: Program, problem: Problem, order: Order) -> Tensor:
    """Blocks draw their later jobs from it, if jobs differ in size."""
    needed = has_uneven_jobs(problem) and order.jobs > program.card.multiprocessors
    counter = program.scratch((1,), np.int32) if needed else absent(problem, np.int32, 1)
    if has_uneven_jobs(problem):
        with program.only_if(needed):
            program.launch(_recipe("warp_roles:build_counter"), 1, counter)
    return counter


def _parts_of(name: str, whole: Tensor, program: Program, by_keys: Problem) -> Tensor:
    parts = program.scratch((*by_keys.k.shape[:3], whole.shape[3]), np.float32)
    helpers.clear_padding(program, by_keys, parts, keys=True)
    program.copies.append(f"{name}: it is summed from float32 parts, so that the few key heads fill the GPU")
    return parts


def _parts(problem: Problem, arrays: dict[str, Tensor], name: str | None) -> Tensor:
    return arrays.get(f"{name} parts") or absent(problem, np.float32, 4)


def _stand_ins(program: Program, problem: Problem) -> StandIns:
    return StandIns(program, problem, lambda tensor, keys: can_describe(tensor, ragged=is_ragged(problem, keys)))


def _source(problem: Problem, arrays: dict[str, Tensor], name: str | None, rows: int) -> Any:
    return name and source(arrays[name], rows, ragged=is_ragged(problem, _is_by_keys(name)))


def _is_by_keys(name: str) -> bool:
    return name[-1] in "kv"


def _recipe(builder: str, *settings: object) -> Recipe:
    return Recipe(f"{__package__}.{builder}", settings)
