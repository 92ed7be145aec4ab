"""Which kernels a problem takes, and with what arguments."""

from __future__ import annotations

from typing import Any

from fa_numba.algorithm.params import DualArray, PairedArray, ProblemShape, Real, ScoreMods, TileSchedule
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.helpers.configs import Listing
from fa_numba.backends.helpers.copy_plan import copy_tokens
from fa_numba.backends.helpers.merge_plan import plan_merge_splits, prefill_partials
from fa_numba.backends.helpers.sparse_plan import tile_rules
from fa_numba.backends.mma import configs
from fa_numba.backends.mma.configs import traits_of
from fa_numba.backends.mma.params import BackwardConfig, BackwardParams, ForwardConfig, ForwardParams
from fa_numba.backends.planning import duals
from fa_numba.backends.planning.head_dims import output_slices, value_slices
from fa_numba.backends.planning.kernel_params import (
    lse_or_placeholder,
    paged,
    placeholder,
    problem_shape_of,
    schedule_of,
)
from fa_numba.backends.planning.main_kernel import Division, Kernels, MainKernel, Request, kernel_spec
from fa_numba.backends.planning.mma_traits import why_not_tf32, why_unsupported
from fa_numba.backends.planning.splits import with_splits
from fa_numba.problem import Backward, Forward, Hvp, Jvp, Problem, Tangents
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program
from fa_numba.runtime.symbolic import cast
from fa_numba.runtime.tensor import Tensor

_LEAST_QUERY_BLOCK = 64  # queries; fewer would leave a block of the statistics kernel too little to do


def unsupported_reason(problem: Problem, card: Card, request: Request) -> str | None:
    reason = duals.why_no_tangents(problem, request) or why_unsupported(problem, card)
    return reason or (None if _has_pairs(problem, request) else why_not_tf32(problem, card))


def _has_pairs(problem: Problem, request: Request) -> bool:
    return problem.dtype.name == "float32" and not (request.avoids_pairs or problem.cache)


def configure(problem: Problem, card: Card, request: Request) -> Kernels:
    """The forward pass of wide values has a kernel for each slice."""
    has_pairs = _has_pairs(problem, request)
    if request.has_tangents:
        found = configs.dual_configs(problem, card, backward=request.backward)
    elif request.backward:
        found = configs.backward_configs(problem, card, deterministic=request.deterministic, has_pairs=has_pairs)
    else:
        return tuple(_forward_kernel(sliced, card, request) for sliced in value_slices(problem))
    return tuple(_main_kernel(config, request.division)._replace(has_pairs=has_pairs) for config in found)


def _main_kernel(config: ForwardConfig | BackwardConfig, division: Division) -> MainKernel:
    if isinstance(config, ForwardConfig):
        return MainKernel("mma.forward:build", config, config.queries, config.keys, division)
    if config.by_keys:
        return MainKernel("mma.backward:build_by_keys", config, config.columns, config.rows, division)
    return MainKernel("mma.backward:build_by_queries", config, config.rows, config.columns, division)


def _forward_kernel(problem: Problem, card: Card, request: Request) -> MainKernel:
    config = configs.forward_config(problem, card, has_pairs := _has_pairs(problem, request))
    division = with_splits(request.division, problem, card, config.queries, resident_blocks=config.resident_blocks)
    return _main_kernel(config, division)._replace(has_pairs=has_pairs)


def _operands(program: Program, problem: Problem, one: Forward | Backward, kernel: MainKernel) -> dict[str, Any]:
    """The arrays that the kernels multiply, by name."""
    if not kernel.has_pairs:
        return vars(one) | {"q": problem.q, "k": paged(problem, problem.k), "v": paged(problem, problem.v)}
    copies = copy_tokens(program, problem, one, kernel.division, pads_scales=False)
    return {name: PairedArray(copy.tokens, copy.scales) for name, copy in copies.items()}


def plan_forward(program: Program, problem: Problem, forward: Forward, kernels: Kernels) -> None:
    """Each slice of the values writes the same LSE."""
    lse, operands = lse_or_placeholder(problem, forward), _operands(program, problem, forward, kernels[0])
    if isinstance(v := operands["v"], PairedArray):
        values: list[Any] = [v._replace(pairs=half) for half in output_slices(problem, v.pairs)]
    else:
        values = [paged(problem, half) for half in output_slices(problem, problem.v)]
    slices = value_slices(problem), values, output_slices(problem, forward.out)
    for kernel, sliced, v, out in zip(kernels, *slices, strict=True):
        common, splits = _common_params(program, sliced, kernel, by_keys=False), kernel.division.splits
        traits = traits_of(sliced, program.card, kernel.has_pairs)
        partials = prefill_partials(program, sliced, splits, traits.head_dims.d_v)
        params = ForwardParams(*common, operands["q"], operands["k"], v, out, lse, partials)
        program.launch(kernel_spec(kernel.name, traits, kernel.config), params.schedule.work_tiles, params)
        if splits > 1:
            plan_merge_splits(program, sliced, kernel.division, partials, Forward(out, lse))


def plan_backward(program: Program, problem: Problem, backward: Backward, kernels: Kernels) -> None:
    first, division = kernels[0].config, kernels[0].division
    traits = traits_of(problem, program.card, kernels[0].has_pairs)
    query_block = max(_LEAST_QUERY_BLOCK, *(kernel.config.columns for kernel in kernels))
    dq_width = traits.head_dims.d if first.adds_dq else None
    statistics, dq_accum = helpers.row_statistics(program, problem, backward, query_block, dq_width, division)
    scale = cast(problem.sum_dtype.type, problem.scale)
    inputs = _operands(program, problem, backward, kernels[0])
    operands = *(inputs[name] for name in ("q", "k", "v", "dout")), backward.dq, backward.dk, backward.dv
    for kernel in kernels:
        common = _common_params(program, problem, kernel, by_keys=kernel.config.by_keys)
        has_dq = "q" in kernel.config.gradients
        sums = (dq_accum, backward.dbias) if has_dq else (None, None)
        params, spec = (
            BackwardParams(*common, scale, statistics, *sums, *operands),
            kernel_spec(kernel.name, traits, kernel.config),
        )
        with helpers.mod_gradients(program, backward if has_dq else None, params.mods) as mods:
            program.launch(spec, params.schedule.work_tiles, params._replace(mods=mods))
    if dq_accum is not None:
        shape, schedule = helpers.query_blocks(program, problem, first.columns, division)
        arguments = shape, schedule, statistics, dq_accum, scale, backward.dq
        program.launch(kernel_spec("mma.backward:build_dq", traits, first), schedule.work_tiles, *arguments)
    helpers.subtract_key_mean(program, problem, backward, statistics.offsets, statistics.query_block, division)


def plan_jvp(program: Program, problem: Problem, jvp: Jvp, kernels: Kernels) -> None:
    (kernel,), (forward, rows) = kernels, duals.forward_results(program, problem, jvp)
    common = _common_params(program, problem, kernel, by_keys=False, bias_tangent=jvp.tangents.bias)
    results = DualArray(forward.out, jvp.results.out), lse_or_placeholder(problem, forward), placeholder("float32", 4)
    params = ForwardParams(*common, *_dual_arrays(problem, jvp.tangents), *results, rows)
    spec = kernel_spec(kernel.name, traits_of(problem, program.card).on_duals(), kernel.config)
    program.launch(spec, params.schedule.work_tiles, params)


def plan_hvp(program: Program, problem: Problem, hvp: Hvp, kernels: Kernels) -> None:
    backward, traits = hvp.backward, traits_of(problem, program.card).on_duals()
    statistics, tangents = helpers.dual_row_statistics(program, problem, hvp, _LEAST_QUERY_BLOCK, kernels[0].division)
    operands = *_dual_arrays(problem, hvp.tangents), backward.dout, backward.dq, backward.dk, backward.dv, tangents
    for kernel in kernels:
        by_keys, scale = kernel.config.by_keys, cast(problem.sum_dtype.type, problem.scale)
        common = _common_params(program, problem, kernel, by_keys=by_keys, bias_tangent=hvp.tangents.bias)
        params = BackwardParams(*common, scale, statistics, None, None if by_keys else backward.dbias, *operands)
        program.launch(kernel_spec(kernel.name, traits, kernel.config), params.schedule.work_tiles, params)
    helpers.subtract_key_mean(program, problem, backward, statistics.offsets, _LEAST_QUERY_BLOCK, kernels[0].division)


def _dual_arrays(problem: Problem, tangents: Tangents) -> tuple[DualArray, DualArray, DualArray]:
    pairs = (problem.q, tangents.q), (problem.k, tangents.k), (problem.v, tangents.v)
    q, k, v = (DualArray(value, tangent or value.slice(3, 0, 0)) for value, tangent in pairs)
    return q, k, v


def _common_params(
    program: Program, problem: Problem, kernel: MainKernel, *, by_keys: bool, bias_tangent: Tensor | None = None
) -> tuple[ProblemShape, ScoreMods, Real, TileSchedule, Tensor | None]:
    """The fields that every kernel's parameters start with."""
    rows, columns = (kernel.keys, kernel.queries) if by_keys else (kernel.queries, kernel.keys)
    mods, scale, sparse_tiles = tile_rules(program, problem, Listing(rows, columns, int(by_keys)), kernel.division)
    schedule = schedule_of(problem, program.card, rows, kernel.division, by_keys=by_keys)
    schedule = helpers.with_table(program, problem, schedule, rows, kernel.division, by_keys=by_keys)
    mods = duals.with_bias_tangent(mods, problem, bias_tangent)
    return problem_shape_of(problem, kernel.division), mods, scale, schedule, sparse_tiles
