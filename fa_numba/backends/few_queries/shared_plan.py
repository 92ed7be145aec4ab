"""Plans a decoding step whose sequences may share pages: see `find_stacks`."""

from __future__ import annotations

import numpy as np

from fa_numba.backends.few_queries import configs
from fa_numba.backends.few_queries import plan as few_queries
from fa_numba.backends.few_queries.params import Params, SplitSchedule, Stacks
from fa_numba.backends.helpers.configs import LEVELS, PARTIAL_SPARE, SharedKeys
from fa_numba.backends.planning.head_dims import head_dims_of
from fa_numba.backends.planning.kernel_params import (
    ceil_div,
    divisor_of,
    paged,
    placeholder,
    problem_shape_of,
    tile_score_mods_of,
)
from fa_numba.backends.planning.main_kernel import Kernels, MainKernel, Request, kernel_spec
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program


def unsupported_reason(problem: Problem, card: Card, request: Request) -> str | None:
    if not (problem.cache and problem.page_table) or problem.mask_mod:
        return "it needs a page table, and takes no mask_mod"
    if problem.cache.splits:
        return "with num_splits, a sequence's bits must not depend on its batch"
    return few_queries.unsupported_reason(problem, card, request)


def configure(problem: Problem, card: Card, request: Request) -> Kernels:
    own, stacked = few_queries.configure(problem, card, request), configs.config_for(problem, card, stacks=True)
    if not (own and stacked and few_queries.can_balance(problem, own[0].config)):
        return ()
    if max(2, own[0].division.decoded_up_to) * problem.group > stacked.rows:  # one sequence fills a tile by itself
        return ()
    if _stacked_queries(problem, own[0]) * problem.heads * problem.d_v > configs.MOST_SHARED_OUTPUT:
        return ()
    return MainKernel("few_queries.attend_stacks:build", stacked, stacked.rows, stacked.keys), *own


def _stacked_queries(problem: Problem, own: MainKernel) -> int:
    """The most that the stacks of one level can have."""
    return min(problem.sequences * own.division.decoded_up_to, problem.q.shape[0] * problem.n_q)


def plan_forward(program: Program, problem: Problem, forward: Forward, kernels: Kernels) -> None:
    (stacked, own), card, sequences = kernels, program.card, problem.sequences
    rows, most_queries = stacked.config.rows, own.division.decoded_up_to
    workers = max(1, card.multiprocessors * stacked.config.resident_blocks // problem.kv_heads)
    schedule = SplitSchedule(workers, problem.kv_heads, 1, divisor_of(problem.group), most_queries, divisor_of(1), 0, 0)

    # At each level, a stack has one split, or else no more than its share of the workers.
    queries = _stacked_queries(problem, own)
    work, partials = (
        workers + queries * problem.group // rows + sequences,
        queries + ceil_div(workers * rows, problem.group),
    )
    stacks = Stacks(*(program.scratch(shape, np.int32) for shape in ((1,), (LEVELS * work, 8), (LEVELS * queries, 4))))
    outputs = program.scratch((problem.heads, LEVELS * partials, head_dims_of(problem).d_v + PARTIAL_SPARE), np.float32)
    shared = SharedKeys(
        program.scratch((sequences,), np.int32), program.scratch((sequences, LEVELS, 2), np.int32), outputs
    )

    shape, k, v = problem_shape_of(problem), paged(problem, problem.k), paged(problem, problem.v)
    program.launch(
        kernel_spec("few_queries.find_stacks:build", rows, card.has_pdl), 1, shape, schedule, k, stacks, shared
    )
    by_query = outputs.expand_dims(1).broadcast_to((problem.heads, 2, *outputs.shape[1:]))  # that axis is ignored
    results = forward.out, placeholder(np.float32, 3), by_query, placeholder(np.int32, 2), program.mistakes
    params = Params(shape, *tile_score_mods_of(problem), schedule, None, problem.q, k, v, *results)
    spec = kernel_spec(stacked.name, configs.traits_of(problem, card), stacked.config)
    program.launch(spec, workers * problem.kv_heads, params, stacks)
    few_queries.plan_forward(program, problem, forward, (own,), shared)


def plan_backward(program: Program, problem: Problem, backward: Backward, kernels: Kernels) -> None:
    raise AssertionError("a KV cache has no backward pass")
