"""Which calls take the short kernels, and their launches."""

from __future__ import annotations

import numpy as np

from fa_numba.algorithm.params import ProblemShape, Real, ScoreMods
from fa_numba.backends.decode import plan as decode
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.mma.plan import aligned_copies
from fa_numba.backends.planning.kernel_params import (
    ceil_div,
    divisor_of,
    knows_row_sums,
    problem_shape_of,
    tile_score_mods_of,
)
from fa_numba.backends.planning.kernel_specs import kernel_spec
from fa_numba.backends.planning.report import Report
from fa_numba.backends.short import configs
from fa_numba.backends.short.params import BackwardParams, Config, ForwardParams, Schedule
from fa_numba.hardware.constants import AMPERE
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program
from fa_numba.runtime.symbolic import cast


def suits(problem: Problem, card: Card, *, backward: bool) -> bool:
    """Whether this back end should take a pass. The host does not know how long packed or cached sequences are."""
    if problem.dtype.itemsize != 2 or card.capability < AMPERE:
        return False
    if any(option is not None for option in (problem.cu_seqlens_q, problem.cache, problem.score_mod, problem.mask_mod)):
        return False
    if not configs.has_pairs_enough(problem, backward=backward):  # first, so that other calls are traced only once
        return False
    config = configs.config_for(problem, card, backward=backward)
    if config is None or not configs.is_faster(problem, config):
        return False
    return not (configs.decoding_is_faster(problem, config) and decode.suits(problem, card, backward=backward))


def describe(problem: Problem, card: Card, *, backward: bool, deterministic: bool) -> Report:
    tile = _config(problem, card, backward).tile
    return Report(tile, tile)


def plan_forward(program: Program, problem: Problem, forward: Forward) -> None:
    aligned, config = aligned_copies(program, problem), _config(problem, program.card, False)
    q, k, v = (aligned.readable(name, getattr(problem, name), keys=name != "q") for name in "qkv")
    results = aligned.writable("out", forward.out, keys=False), aligned.lse(forward)
    blocks, common = _blocks_and_common_params(problem, program.card, config)
    program.launch(kernel_spec("short.forward:build", config), blocks, ForwardParams(*common, q, k, v, *results))
    aligned.finish()


def plan_backward(program: Program, problem: Problem, backward: Backward) -> None:
    aligned, config = aligned_copies(program, problem), _config(problem, program.card, True)
    arrays, scores = aligned.of_backward(backward), (problem.sequences, problem.heads, problem.n_q, problem.n_k)
    stores_dbias = backward.dbias is not None and backward.dbias.shape == scores
    dbias = backward.dbias if stores_dbias else aligned.bias_sums(backward)
    blocks, common = _blocks_and_common_params(problem, program.card, config)
    operands = [arrays[name] for name in ("q", "k", "v", "out", "dout", "dq", "dk", "dv")]
    params = BackwardParams(*common, cast(np.float32, problem.scale), backward.lse, backward.dlse, dbias, *operands)
    spec = kernel_spec(
        "short.backward:build", config, dbias is not None and not stores_dbias, stores_dbias, knows_row_sums(problem)
    )
    program.launch(spec, blocks, params)
    helpers.sink_gradients(program, problem, backward)
    aligned.finish()


def _config(problem: Problem, card: Card, backward: bool) -> Config:
    config = configs.config_for(problem, card, backward=backward)
    assert config is not None  # see `suits`
    return config


def _blocks_and_common_params(
    problem: Problem, card: Card, config: Config
) -> tuple[int, tuple[ProblemShape, ScoreMods, Real, Schedule]]:
    """The size of the grid, and the fields that both kernels' parameters start with."""
    per_block = configs.sequences_per_block(problem, card, config)
    schedule = Schedule(divisor_of(problem.kv_heads), per_block)
    blocks = ceil_div(problem.sequences, per_block) * problem.kv_heads
    return blocks, (problem_shape_of(problem), *tile_score_mods_of(problem), schedule)
