"""Which kernels a problem takes, and with what arguments."""

from __future__ import annotations

from fa_numba.algorithm.rules import Order
from fa_numba.backends import support
from fa_numba.backends.mma import shapes
from fa_numba.backends.mma.call import ForwardCall
from fa_numba.backends.rules import geometry_of, order_of, tile_scoring_of
from fa_numba.backends.stand_ins import StandIns
from fa_numba.problem import Forward, Problem
from fa_numba.runtime.program import Program, Recipe
from fa_numba.runtime.tensor import Tensor


def plan_forward(program: Program, problem: Problem, forward: Forward) -> None:
    arrays, shape = stand_ins(program, problem), shapes.forward_shape(problem, program.card)
    q = arrays.readable("q", problem.q, keys=False)
    k, v = arrays.readable("k", problem.k, keys=True), arrays.readable("v", problem.v, keys=True)
    results = arrays.writable("out", forward.out, keys=False), arrays.lse(forward)
    order, lists = _jobs(program, problem, shape.queries, shape.keys, by_keys=False)
    call = ForwardCall(geometry_of(problem), *tile_scoring_of(problem), order, lists, q, k, v, *results)
    program.launch(_recipe("forward:build", shapes.variant_of(problem, program.card), shape), order.jobs, call)
    arrays.finish()


def stand_ins(program: Program, problem: Problem) -> StandIns:
    return StandIns(program, problem, lambda tensor, _: tensor.has_aligned_rows)


def _jobs(program: Program, problem: Problem, rows: int, columns: int, *, by_keys: bool) -> tuple[Order, Tensor | None]:
    lists = support.tile_lists(program, problem, rows, columns, by_keys=by_keys)
    return order_of(problem, rows, by_keys=by_keys), lists


def _recipe(builder: str, *settings: object) -> Recipe:
    return Recipe(f"{__package__}.{builder}", settings)
