"""Which kernels a problem takes, and with what arguments."""

from __future__ import annotations

from fa_numba.algorithm.params import TileSchedule
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.mma import configs
from fa_numba.backends.mma.params import BackwardCall, ForwardCall, Side
from fa_numba.backends.planning.aligned_copies import AlignedCopies
from fa_numba.backends.planning.head_dims import MAX_HEAD_DIM
from fa_numba.backends.planning.kernel_params import (
    paged,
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

_LEAST_GRANULE = 64  # queries; fewer would leave a block of the statistics kernel too little to do


_LEAST_CAPABILITY = {"float16": (7, 5), "bfloat16": (8, 0), "float32": (8, 0)}
_FLOAT64_CAPABILITIES = ((8, 0), (9, 0), (10, 0))  # the others have few units for float64
_FLOAT64_WIDTH = 128  # a wider accumulator would fill all of a thread's registers
_LEAST_FLOAT32_SIZE = 8  # a shorter sum of plain products rounds less than split ones do


def unsupported_reason(problem: Problem, card: Card) -> str | None:
    if problem.score_mod or problem.mask_mod:
        return "it takes no score_mod or mask_mod"
    dtype, size = problem.dtype.name, max(problem.d, problem.d_v)
    if not _takes(dtype, card):
        needed = "8.0, 9.0 or 10.0" if dtype == "float64" else "{}.{}".format(*_LEAST_CAPABILITY[dtype])
        return "{} needs compute capability {}, and the {} has {}.{}".format(dtype, needed, card.name, *card.capability)
    if size > (widest := _FLOAT64_WIDTH if dtype == "float64" else MAX_HEAD_DIM):
        return f"it takes {dtype} head sizes up to {widest}, not {size}"
    if _is_too_fine(problem):
        return f"it takes float32 head sizes from {_LEAST_FLOAT32_SIZE}, not {problem.d}"
    return None


def should_warn(problem: Problem, card: Card) -> bool:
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
    config = configs.forward_shape(problem, card)
    return Report(config.queries, config.keys)


def plan_forward(program: Program, problem: Problem, forward: Forward) -> None:
    arrays, config = aligned_copies(program, problem), configs.forward_shape(problem, program.card)
    q = arrays.readable("q", problem.q, keys=False)
    k, v = (paged(problem, arrays.readable(name, getattr(problem, name), keys=True)) for name in "kv")
    results = arrays.writable("out", forward.out, keys=False), arrays.lse(forward)
    schedule, sparse_tiles = _jobs(program, problem, config.queries, config.keys, by_keys=False)
    call = ForwardCall(
        problem_shape_of(problem), *tile_score_mods_of(problem), schedule, sparse_tiles, q, k, v, *results
    )
    program.launch(_spec("forward:build", configs.variant_of(problem, program.card), config), schedule.work_tiles, call)
    arrays.finish()


def plan_backward(program: Program, problem: Problem, backward: Backward) -> None:
    own, variant = aligned_copies(program, problem), configs.variant_of(problem, program.card)
    arrays, dbias = own.of_backward(backward), own.bias_sums(backward)
    sweeps = configs.sweeps(problem, program.card, deterministic=backward.deterministic)
    query_block = max(_LEAST_GRANULE, *(sweep.columns for sweep in sweeps))
    dq_width = variant.head_dims.d if sweeps[0].adds_dq else None
    statistics, dq_accum = helpers.row_statistics(program, problem, backward, arrays, query_block, dq_width)
    shape, scale = problem_shape_of(problem), problem.sum_dtype.type(problem.scale)
    for sweep in sweeps:
        names = ("k q dk", "v dout dv") if sweep.by_keys else ("q k dq", "dout v dout")
        first, second = (Side(*map(arrays.__getitem__, side.split())) for side in names)
        schedule, sparse_tiles = _jobs(program, problem, sweep.rows, sweep.columns, by_keys=sweep.by_keys)
        sums = (dq_accum, dbias) if "q" in sweep.gradients else (None, None)
        call = BackwardCall(
            shape, *tile_score_mods_of(problem), schedule, sparse_tiles, scale, first, second, statistics, *sums
        )
        program.launch(_spec("backward:build", variant, sweep), schedule.work_tiles, call)
    if dq_accum is not None:
        schedule = plain_schedule(problem, sweeps[0].columns)
        spec = _spec("dq_convert:build", variant, sweeps[0])
        program.launch(spec, schedule.work_tiles, shape, schedule, statistics, dq_accum, scale, arrays["dq"])
    helpers.sink_gradients(program, problem, backward)
    own.finish()


def aligned_copies(program: Program, problem: Problem) -> AlignedCopies:
    return AlignedCopies(program, problem, lambda tensor, _: tensor.has_aligned_rows)


def _jobs(
    program: Program, problem: Problem, rows: int, columns: int, *, by_keys: bool
) -> tuple[TileSchedule, Tensor | None]:
    sparse_tiles = helpers.sparse_tile_lists(program, problem, rows, columns, by_keys=by_keys)
    return schedule_of(problem, rows, by_keys=by_keys), sparse_tiles


def _spec(builder: str, *settings: object) -> KernelSpec:
    return KernelSpec(f"{__package__}.{builder}", settings)
