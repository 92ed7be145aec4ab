"""Which Hopper kernels a problem takes, and with what arguments."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from fa_numba.algorithm.rules import Order, Statistics
from fa_numba.backends import portable, support
from fa_numba.backends.hopper import shapes
from fa_numba.backends.hopper.call import Call, Side, Source
from fa_numba.backends.hopper.sources import can_describe, is_ragged, source
from fa_numba.backends.rules import geometry_of, has_uneven_jobs, order_of, slots, tile_scoring_of
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.program import Program, Recipe
from fa_numba.runtime.tensor import Tensor

_GROUP_ROWS = 64


@dataclass
class _Planner:
    program: Program
    problem: Problem
    pending: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # results that still have to be copied out

    def readable(self, name: str, tensor: Tensor, *, keys: bool) -> Tensor:
        """The tensor, or a copy that the copy engine can read."""
        if self._suits(tensor, name, keys):
            return tensor
        stand_in = self._stand_in(tensor)
        if stand_in.shape != tensor.shape:
            support.fill(self.program, stand_in, 0)
        support.copy(self.program, tensor, stand_in.slice(3, 0, tensor.shape[3]))
        return stand_in

    def writable(self, name: str, tensor: Tensor, *, keys: bool) -> Tensor:
        target = tensor
        if not self._suits(tensor, name, keys):
            target = self._stand_in(tensor)
            self.pending.append((target.slice(3, 0, tensor.shape[3]), tensor))
        support.clear_padding(self.program, self.problem, target, keys=keys)
        return target

    def finish(self) -> None:
        for stand_in, tensor in self.pending:
            support.copy(self.program, stand_in, tensor)

    def source(self, tensor: Tensor, rows: int, *, keys: bool) -> Source:
        return source(tensor, rows, ragged=self._is_ragged(keys))

    def launch(
        self, recipe: Recipe, by_keys: bool, rows: int, columns: int, sides: tuple[Side, Side], **rest: object
    ) -> None:
        program, problem = self.program, self.problem
        order = order_of(problem, rows, by_keys=by_keys)
        blocks, counter = min(order.jobs, program.card.multiprocessors), None
        if has_uneven_jobs(problem):
            counter = program.scratch((1,), np.int32)
            support.fill(program, counter, 0)
        lists = support.tile_lists(program, problem, rows, columns, by_keys=by_keys)
        scoring, unit = tile_scoring_of(problem)
        call = Call(geometry_of(problem), scoring, unit, float(problem.scale), order, counter, lists, *sides, **rest)  # type: ignore[arg-type]
        program.launch(recipe, blocks, call)

    def _is_ragged(self, keys: bool) -> bool:
        geometry = geometry_of(self.problem)
        return is_ragged(geometry.keys if keys else geometry.queries)

    def _suits(self, tensor: Tensor, name: str, keys: bool) -> bool:
        if tensor.shape[3] % 8:
            self.program.copies.append(f"{name}: its head size is not a multiple of 8")
        elif not can_describe(tensor, ragged=self._is_ragged(keys)):
            self.program.copies.append(f"{name}: the copy engine cannot follow its strides or alignment")
        else:
            return True
        return False

    def _stand_in(self, tensor: Tensor) -> Tensor:
        batches, heads, tokens, features = tensor.shape
        return self.program.scratch((batches, tokens, heads, -(-features // 8) * 8), tensor.dtype).transpose(0, 2, 1, 3)


def stages_bias(problem: Problem) -> bool:
    """Whether the bias is a full matrix that the copy engine can bring. Any other is read score by score."""
    bias = problem.bias
    if bias is None or bias.dtype != problem.dtype or bias.shape[2:] != (problem.n_q, problem.n_k):
        return False
    return can_describe(bias)


def plan_forward(program: Program, problem: Problem, forward: Forward) -> None:
    plan, staged = _Planner(program, problem), stages_bias(problem)
    shape = shapes.forward_shape(problem, staged)
    rows = _GROUP_ROWS * shape.consumers
    q = plan.source(plan.readable("q", problem.q, keys=False), _GROUP_ROWS, keys=False)
    k = plan.source(plan.readable("k", problem.k, keys=True), shape.keys, keys=True)
    v = plan.source(plan.readable("v", problem.v, keys=True), shape.keys, keys=True)
    out = plan.source(plan.writable("out", forward.out, keys=False), _GROUP_ROWS, keys=False)
    lse = forward.lse
    if lse is None:
        lse = replace(problem.q, dtype=problem.sum_dtype, shape=(0, 0, 0), strides=(0, 0, 0))
    else:
        support.clear_padding(program, problem, lse, keys=False, value=problem.sinks or -math.inf)
    bias = source(problem.bias, rows) if problem.bias and staged else None
    recipe = _recipe("forward:build", _variant(problem, staged), shape)
    plan.launch(recipe, False, rows, shape.keys, (Side(q, k, out), Side(None, v, None)), bias=bias, lse=lse)
    plan.finish()


def plan_backward(program: Program, problem: Problem, backward: Backward) -> None:
    plan = _Planner(program, problem)
    arrays = {"q": problem.q, "k": problem.k, "v": problem.v, "out": backward.out, "dout": backward.dout}
    arrays = {name: plan.readable(name, tensor, keys=name in ("k", "v")) for name, tensor in arrays.items()}
    for name, tensor in {"dq": backward.dq, "dk": backward.dk, "dv": backward.dv}.items():
        arrays[name] = plan.writable(name, tensor, keys=name != "dq")
    dbias = _bias_sums(plan, backward)

    fused = None if backward.deterministic else shapes.fused_shape(problem)
    granule = fused.queries if fused else shapes.sweeps(problem)[0].columns
    geometry = geometry_of(problem)
    batches, tiles = problem.q.shape[0], slots(geometry.queries, problem.sequences, granule)
    padded = (batches, problem.heads, tiles * granule)
    statistics = Statistics(program.scratch(padded, np.float32), program.scratch(padded, np.float32), granule)
    dq_sums = program.scratch((*padded, 64 if problem.d <= 64 else 128), np.float32) if fused else None
    order = Order(batches * problem.heads * tiles, problem.heads, batches, tiles, problem.heads, 0, 0)
    inputs = arrays["out"], arrays["dout"], backward.lse, backward.dlse
    widths = shapes.widths_of(problem)
    recipe = _recipe("backward_ends:build_statistics", problem.dtype.name, widths.d_v, granule)
    program.launch(recipe, order.jobs, geometry, order, statistics, inputs, dq_sums)

    def side(resident: str | None, streamed: str, result: str | None, rows: int, columns: int) -> Side:
        boxes = ((resident, rows), (streamed, columns), (result, _GROUP_ROWS))
        return Side(*(name and plan.source(arrays[name], box, keys=name[-1] in "kv") for name, box in boxes))  # type: ignore[arg-type]

    if fused:
        staged, keys = stages_bias(problem), shapes.FUSED_KEYS
        sides = side("k", "q", "dk", keys, granule), side("v", "dout", "dv", keys, granule)
        bias = source(problem.bias, granule) if problem.bias and staged else None
        recipe = _recipe("backward_fused:build", _variant(problem, staged), fused)
        plan.launch(recipe, True, keys, granule, sides, bias=bias, statistics=statistics, dq_sums=dq_sums, dbias=dbias)
        recipe = _recipe("backward_ends:build_dq", problem.dtype.name, widths.d, granule)
        dq = plan.source(arrays["dq"], granule, keys=False)
        program.launch(recipe, order.jobs, geometry, order, statistics, dq_sums, float(problem.scale), dq)
    else:
        for sweep in shapes.sweeps(problem):
            names = {
                "q": (("q", "k", "dq"), ("dout", "v", None)),
                "k": (("k", "q", "dk"), ("v", "dout", None)),
                "v": (("k", "q", None), (None, "dout", "dv")),
                "kv": (("k", "q", "dk"), ("v", "dout", "dv")),
            }[sweep.gradients]
            sides = side(*names[0], _GROUP_ROWS, sweep.columns), side(*names[1], _GROUP_ROWS, sweep.columns)
            by_keys, rows = sweep.gradients != "q", _GROUP_ROWS * sweep.consumers
            recipe = _recipe("backward_split:build", _variant(problem, False), sweep)
            own_dbias = None if by_keys else dbias
            plan.launch(recipe, by_keys, rows, sweep.columns, sides, bias=None, statistics=statistics, dbias=own_dbias)
    support.sink_gradients(program, problem, backward)
    plan.finish()


def _bias_sums(plan: _Planner, backward: Backward) -> Tensor | None:
    """Zeroed float32 sums for the kernel to add dS to, with the axes of the scores."""
    program, problem, dbias = plan.program, plan.problem, backward.dbias
    if dbias is None:
        return None
    scores = (problem.sequences, problem.heads, problem.n_q, problem.n_k)
    if backward.deterministic and dbias.shape != scores:  # several blocks would add to one element
        portable.bias_gradient(program, problem, backward)
        return None
    sums = dbias
    if dbias.dtype != np.float32:
        sums = program.scratch(dbias.shape, np.float32)
        plan.pending.append((sums, dbias))
    support.fill(program, sums, 0)
    return sums.broadcast_to(scores)


def _variant(problem: Problem, staged: bool) -> shapes.Variant:
    return shapes.Variant(
        problem.dtype.name, shapes.widths_of(problem), staged, 40 if shapes.looks_up_tiles(problem) else 24
    )


def _recipe(builder: str, *settings: object) -> Recipe:
    return Recipe(f"{__package__}.{builder}", settings)
