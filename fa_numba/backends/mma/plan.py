"""Which kernels a problem takes, and with what arguments."""

from __future__ import annotations

from fa_numba.algorithm.params import ProblemShape, Real, ScoreMods, TileSchedule
from fa_numba.backends.decode.merge_plan import plan_merge_splits, prefill_partials
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.helpers.sparse_plan import sparse_tile_lists
from fa_numba.backends.mma import configs
from fa_numba.backends.mma.params import BackwardParams, ForwardParams
from fa_numba.backends.planning.aligned_copies import AlignedCopies
from fa_numba.backends.planning.head_dims import MAX_ACCUMULATOR_COLUMNS, why_too_wide
from fa_numba.backends.planning.kernel_params import (
    counted_schedule_of,
    paged,
    plain_schedule,
    problem_shape_of,
    tile_score_mods_of,
)
from fa_numba.backends.planning.kernel_specs import kernel_spec
from fa_numba.backends.planning.report import Report
from fa_numba.backends.planning.splits import with_splits
from fa_numba.backends.planning.value_slices import output_slices, value_slices
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program
from fa_numba.runtime.symbolic import cast
from fa_numba.runtime.tensor import ALIGNMENT, Tensor

_LEAST_QUERY_BLOCK = 64  # queries; fewer would leave a block of the statistics kernel too little to do
_LEAST_CAPABILITY = {"float16": (7, 5), "bfloat16": (8, 0), "float32": (8, 0)}
_FLOAT64_CAPABILITIES = ((8, 0), (9, 0), (10, 0))  # the others have few units for float64
_WIDEST = {"float32": MAX_ACCUMULATOR_COLUMNS, "float64": MAX_ACCUMULATOR_COLUMNS // 2}  # these are not sliced
_LEAST_SLICED_BYTES = 97 * 1024  # of shared memory, for the smallest backward tiles at a head size of 512
_LEAST_FLOAT32_SIZE = 8  # a shorter sum of plain products rounds less than split ones do


def unsupported_reason(problem: Problem, card: Card) -> str | None:
    dtype, size = problem.dtype.name, max(problem.d, problem.d_v)
    if not _takes(dtype, card):
        needed = "8.0, 9.0 or 10.0" if dtype == "float64" else "{}.{}".format(*_LEAST_CAPABILITY[dtype])
        return "{} needs compute capability {}, and the {} has {}.{}".format(dtype, needed, card.name, *card.capability)
    if size > (widest := _WIDEST.get(dtype, size)):
        return f"it takes {dtype} head sizes up to {widest}, not {size}"
    if reason := why_too_wide(problem) or (problem.is_float8 and _why_not_float8(problem)):
        return reason
    if size > MAX_ACCUMULATOR_COLUMNS and card.shared_bytes < _LEAST_SLICED_BYTES:
        return f"the {card.name} has shared memory for head sizes up to {MAX_ACCUMULATOR_COLUMNS}, not {size}"
    if _is_tiny_float32(problem):
        return f"it takes float32 head sizes from {_LEAST_FLOAT32_SIZE}, not {problem.d}"
    return None


def _why_not_float8(problem: Problem) -> str | None:
    """Why this back end cannot read an FP8 cache, which it never copies, or None if it can."""
    if problem.dtype.itemsize != 2:
        return f"it takes FP8 caches with float16 or bfloat16 queries, not {problem.dtype.name}"
    if any(cache.shape[3] % ALIGNMENT or not cache.has_aligned_rows for cache in (problem.k, problem.v)):
        return f"it takes FP8 caches whose rows are contiguous, aligned, and a multiple of {ALIGNMENT} features long"
    return None


def should_warn(problem: Problem, card: Card) -> bool:
    """Whether to warn when this back end cannot run a call: true if a user would expect tensor cores for it."""
    return problem.dtype.itemsize == 2 or (_takes(problem.dtype.name, card) and not _is_tiny_float32(problem))


def _is_tiny_float32(problem: Problem) -> bool:
    return problem.dtype.name == "float32" and problem.d < _LEAST_FLOAT32_SIZE


def _takes(dtype: str, card: Card) -> bool:
    if dtype == "float64":
        return card.capability in _FLOAT64_CAPABILITIES
    return card.capability >= _LEAST_CAPABILITY[dtype]


def describe(problem: Problem, card: Card, *, backward: bool, deterministic: bool) -> Report:
    if backward:
        by_keys = configs.backward_configs(problem, card, deterministic=deterministic)[0]
        return Report(by_keys.columns, by_keys.rows)
    config = configs.forward_config(value_slices(problem)[0], card)
    return Report(config.queries, config.keys)


def plan_forward(program: Program, problem: Problem, forward: Forward) -> None:
    """Wide values have a launch for each slice. Both write the same LSE."""
    for sliced, out in zip(value_slices(problem), output_slices(problem, forward.out), strict=True):
        _plan_slice(program, sliced, Forward(out, forward.lse))


def _plan_slice(program: Program, problem: Problem, forward: Forward) -> None:
    aligned, config = aligned_copies(program, problem), configs.forward_config(problem, program.card)
    q = aligned.readable("q", problem.q, keys=False)
    k, v = (paged(problem, aligned.readable(name, getattr(problem, name), keys=True)) for name in "kv")
    out, lse = aligned.writable("out", forward.out, keys=False), aligned.lse(forward)
    problem = with_splits(problem, program.card, config.queries, resident_blocks=config.resident_blocks)
    common = _common_params(program, problem, config.queries, config.keys, False)
    params = ForwardParams(*common, q, k, v, out, lse, prefill_partials(program, problem))
    spec = kernel_spec("mma.forward:build", configs.traits_of(problem, program.card), config)
    program.launch(spec, params.schedule.work_tiles, params)
    if problem.splits > 1:
        plan_merge_splits(program, problem, problem.splits, params.partials, Forward(out, lse))
    aligned.finish()


def plan_backward(program: Program, problem: Problem, backward: Backward) -> None:
    aligned, traits = aligned_copies(program, problem), configs.traits_of(problem, program.card)
    arrays, dbias = aligned.of_backward(backward), aligned.bias_sums(backward)
    kernels = configs.backward_configs(problem, program.card, deterministic=backward.deterministic)
    query_block = max(_LEAST_QUERY_BLOCK, *(config.columns for config in kernels))
    dq_width = traits.head_dims.d if kernels[0].adds_dq else None
    statistics, dq_accum = helpers.row_statistics(program, problem, backward, arrays, query_block, dq_width)
    scale, operands = (
        cast(problem.sum_dtype.type, problem.scale),
        [arrays[name] for name in ("q", "k", "v", "dout", "dq", "dk", "dv")],
    )
    for config in kernels:
        common = _common_params(program, problem, config.rows, config.columns, config.by_keys)
        has_dq = "q" in config.gradients
        params = BackwardParams(
            *common, scale, statistics, dq_accum if has_dq else None, dbias if has_dq else None, *operands
        )
        builder = "mma.backward_dkv:build" if config.by_keys else "mma.backward_dq:build"
        with helpers.mod_gradients(program, backward if has_dq else None, params.mods) as mods:
            program.launch(kernel_spec(builder, traits, config), params.schedule.work_tiles, params._replace(mods=mods))
    if dq_accum is not None:
        schedule = plain_schedule(problem, kernels[0].columns)
        arguments = problem_shape_of(problem), schedule, statistics, dq_accum, scale, arrays["dq"]
        program.launch(kernel_spec("mma.dq_shares:build", traits, kernels[0]), schedule.work_tiles, *arguments)
    helpers.sink_gradients(program, problem, backward)
    aligned.finish()
    helpers.subtract_key_mean(program, problem, backward, statistics.offsets, statistics.query_block)


def aligned_copies(program: Program, problem: Problem) -> AlignedCopies:
    return AlignedCopies(program, problem, lambda tensor, _: tensor.has_aligned_rows)


def _common_params(
    program: Program, problem: Problem, rows: int, columns: int, by_keys: bool
) -> tuple[ProblemShape, ScoreMods, Real, TileSchedule, Tensor | None]:
    """The fields that every kernel's parameters start with."""
    sparse_tiles = sparse_tile_lists(program, problem, rows, columns, by_keys=by_keys)
    schedule = counted_schedule_of(problem, rows, by_keys=by_keys)
    return problem_shape_of(problem), *tile_score_mods_of(problem), schedule, sparse_tiles
