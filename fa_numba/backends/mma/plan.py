"""Which kernels a problem takes, and with what arguments."""

from __future__ import annotations

from fa_numba.algorithm.params import Order
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.mma import configs
from fa_numba.backends.mma.params import BackwardCall, ForwardCall, Side
from fa_numba.backends.planning.aligned_copies import StandIns
from fa_numba.backends.planning.head_dims import MAX_WIDTH
from fa_numba.backends.planning.kernel_params import geometry_of, order_of, paged, plain_order, tile_scoring_of
from fa_numba.backends.planning.report import Report
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program, Recipe
from fa_numba.runtime.tensor import Tensor

_LEAST_GRANULE = 64  # queries; fewer would leave a block of the statistics kernel too little to do


_LEAST_CAPABILITY = {"float16": (7, 5), "bfloat16": (8, 0), "float32": (8, 0)}
_FLOAT64_CAPABILITIES = ((8, 0), (9, 0), (10, 0))  # the others have few units for float64
_FLOAT64_WIDTH = 128  # a wider accumulator would fill all of a thread's registers
_LEAST_FLOAT32_SIZE = 8  # a shorter sum of plain products rounds less than split ones do


def refusal(problem: Problem, card: Card) -> str | None:
    dtype, size = problem.dtype.name, max(problem.d, problem.d_v)
    if not _takes(dtype, card):
        needed = "8.0, 9.0 or 10.0" if dtype == "float64" else "{}.{}".format(*_LEAST_CAPABILITY[dtype])
        return "{} needs compute capability {}, and the {} has {}.{}".format(dtype, needed, card.name, *card.capability)
    if size > (widest := _FLOAT64_WIDTH if dtype == "float64" else MAX_WIDTH):
        return f"it takes {dtype} head sizes up to {widest}, not {size}"
    if _is_too_fine(problem):
        return f"it takes float32 head sizes from {_LEAST_FLOAT32_SIZE}, not {problem.d}"
    return None


def is_missed(problem: Problem, card: Card) -> bool:
    """Of a refused call, whether its user will have counted on tensor cores."""
    return problem.dtype.itemsize == 2 or (_takes(problem.dtype.name, card) and not _is_too_fine(problem))


def _is_too_fine(problem: Problem) -> bool:
    return problem.dtype.name == "float32" and problem.d < _LEAST_FLOAT32_SIZE


def _takes(dtype: str, card: Card) -> bool:
    if dtype == "float64":
        return card.capability in _FLOAT64_CAPABILITIES
    return card.capability >= _LEAST_CAPABILITY[dtype]


def describe(problem: Problem, card: Card, *, backward: bool, deterministic: bool) -> Report:
    if backward:
        sweep = configs.sweeps(problem, card, deterministic=deterministic)[0]
        return Report(sweep.columns, sweep.rows)
    shape = configs.forward_shape(problem, card)
    return Report(shape.queries, shape.keys)


def plan_forward(program: Program, problem: Problem, forward: Forward) -> None:
    arrays, shape = stand_ins(program, problem), configs.forward_shape(problem, program.card)
    q = arrays.readable("q", problem.q, keys=False)
    k, v = (paged(problem, arrays.readable(name, getattr(problem, name), keys=True)) for name in "kv")
    results = arrays.writable("out", forward.out, keys=False), arrays.lse(forward)
    order, lists = _jobs(program, problem, shape.queries, shape.keys, by_keys=False)
    call = ForwardCall(geometry_of(problem), *tile_scoring_of(problem), order, lists, q, k, v, *results)
    program.launch(_recipe("forward:build", configs.variant_of(problem, program.card), shape), order.jobs, call)
    arrays.finish()


def plan_backward(program: Program, problem: Problem, backward: Backward) -> None:
    own, variant = stand_ins(program, problem), configs.variant_of(problem, program.card)
    arrays, dbias = own.of_backward(backward), own.bias_sums(backward)
    sweeps = configs.sweeps(problem, program.card, deterministic=backward.deterministic)
    granule = max(_LEAST_GRANULE, *(sweep.columns for sweep in sweeps))
    dq_width = variant.widths.d if sweeps[0].adds_dq else None
    statistics, dq_sums = helpers.row_statistics(program, problem, backward, arrays, granule, dq_width)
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
        recipe = _recipe("dq_convert:build", variant, sweeps[0])
        program.launch(recipe, order.jobs, geometry, order, statistics, dq_sums, scale, arrays["dq"])
    helpers.sink_gradients(program, problem, backward)
    own.finish()


def stand_ins(program: Program, problem: Problem) -> StandIns:
    return StandIns(program, problem, lambda tensor, _: tensor.has_aligned_rows)


def _jobs(program: Program, problem: Problem, rows: int, columns: int, *, by_keys: bool) -> tuple[Order, Tensor | None]:
    lists = helpers.tile_lists(program, problem, rows, columns, by_keys=by_keys)
    return order_of(problem, rows, by_keys=by_keys), lists


def _recipe(builder: str, *settings: object) -> Recipe:
    return Recipe(f"{__package__}.{builder}", settings)
