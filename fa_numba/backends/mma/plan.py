"""Which kernels a problem takes, and with what arguments."""

from __future__ import annotations

from fa_numba.algorithm.rules import Order
from fa_numba.backends import support
from fa_numba.backends.mma import shapes
from fa_numba.backends.mma.call import BackwardCall, ForwardCall, Side
from fa_numba.backends.rules import geometry_of, order_of, paged, plain_order, tile_scoring_of
from fa_numba.backends.stand_ins import StandIns
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.program import Program, Recipe
from fa_numba.runtime.tensor import Tensor

_LEAST_GRANULE = 64  # queries; fewer would leave a block of the statistics kernel too little to do


def plan_forward(program: Program, problem: Problem, forward: Forward) -> None:
    arrays, shape = stand_ins(program, problem), shapes.forward_shape(problem, program.card)
    q = arrays.readable("q", problem.q, keys=False)
    k, v = (paged(problem, arrays.readable(name, getattr(problem, name), keys=True)) for name in "kv")
    results = arrays.writable("out", forward.out, keys=False), arrays.lse(forward)
    order, lists = _jobs(program, problem, shape.queries, shape.keys, by_keys=False)
    call = ForwardCall(geometry_of(problem), *tile_scoring_of(problem), order, lists, q, k, v, *results)
    program.launch(_recipe("forward:build", shapes.variant_of(problem, program.card), shape), order.jobs, call)
    arrays.finish()


def plan_backward(program: Program, problem: Problem, backward: Backward) -> None:
    own, variant = stand_ins(program, problem), shapes.variant_of(problem, program.card)
    arrays, dbias = own.of_backward(backward), own.bias_sums(backward)
    sweeps = shapes.sweeps(problem, program.card, deterministic=backward.deterministic)
    granule = max(_LEAST_GRANULE, *(sweep.columns for sweep in sweeps))
    dq_width = variant.widths.d if sweeps[0].adds_dq else None
    statistics, dq_sums = support.row_statistics(program, problem, backward, arrays, granule, dq_width)
    geometry, scale = geometry_of(problem), problem.sum_dtype.type(problem.scale)
    for sweep in sweeps:
        names = ("k q dk", "v dout dv") if sweep.by_keys else ("q k dq", "dout v dout")
        first, second = (Side(*map(arrays.__getitem__, side.split())) for side in names)
        order, lists = _jobs(program, problem, sweep.rows, sweep.columns, by_keys=sweep.by_keys)
        sums = (dq_sums, dbias) if "q" in sweep.gradients else (None, None)
        call = BackwardCall(geometry, *tile_scoring_of(problem), order, lists, scale, first, second, statistics, *sums)
        program.launch(_recipe("backward:build", variant, sweep), order.jobs, call)
    if dq_sums is not None:
        order = plain_order(problem, sweeps[0].columns)
        recipe = _recipe("dq_sums:build", variant, sweeps[0])
        program.launch(recipe, order.jobs, geometry, order, statistics, dq_sums, scale, arrays["dq"])
    support.sink_gradients(program, problem, backward)
    own.finish()


def stand_ins(program: Program, problem: Problem) -> StandIns:
    return StandIns(program, problem, lambda tensor, _: tensor.has_aligned_rows)


def _jobs(program: Program, problem: Problem, rows: int, columns: int, *, by_keys: bool) -> tuple[Order, Tensor | None]:
    lists = support.tile_lists(program, problem, rows, columns, by_keys=by_keys)
    return order_of(problem, rows, by_keys=by_keys), lists


def _recipe(builder: str, *settings: object) -> Recipe:
    return Recipe(f"{__package__}.{builder}", settings)
