"""How the backward pass of a few queries splits its keys, and its launches."""

from __future__ import annotations

import numpy as np

from fa_numba.backends.decode import configs
from fa_numba.backends.decode.params import BackwardConfig, BackwardParams
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.mma.plan import aligned_copies
from fa_numba.backends.planning.kernel_params import ceil_div, divisor_of, problem_shape_of, tile_score_mods_of
from fa_numba.backends.planning.kernel_specs import kernel_spec
from fa_numba.problem import MAX_SPLITS, Backward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program
from fa_numba.runtime.symbolic import cast


def plan_backward(program: Program, problem: Problem, backward: Backward) -> None:
    aligned, config = aligned_copies(program, problem), configs.backward_config(problem, program.card)
    assert config is not None  # see `plan.suits`
    arrays, splits = aligned.of_backward(backward), _splits(problem, program.card, config)
    statistics, _ = helpers.row_statistics(program, problem, backward, arrays, configs.STATISTICS_BLOCK, None)
    partials = helpers.gradient_parts(program, "dq", arrays["dq"], splits)
    scores = *tile_score_mods_of(problem), cast(np.float32, problem.scale)
    grid = divisor_of(problem.kv_heads), divisor_of(problem.heads // problem.kv_heads), divisor_of(splits)
    operands = (arrays[name] for name in ("q", "k", "v", "dout", "dq", "dk", "dv"))
    params = BackwardParams(problem_shape_of(problem), *scores, *grid, statistics, partials, *operands)
    program.launch(kernel_spec("decode.backward:build", config), problem.sequences * splits * problem.kv_heads, params)
    with program.only_if(splits > 1):
        helpers.add_heads(program, partials, arrays["dq"])
    helpers.sink_gradients(program, problem, backward)
    aligned.finish()
    helpers.subtract_key_mean(program, problem, backward, statistics.offsets, statistics.query_block)


def _splits(problem: Problem, card: Card, config: BackwardConfig) -> int:
    """The number that should end soonest, of those that just fill a few waves. Costs are in tiles of keys."""
    pairs, tiles = problem.sequences * problem.kv_heads, ceil_div(problem.n_k, config.keys)
    wave = card.multiprocessors * config.resident_blocks

    def cost(splits: int) -> int:
        steps = ceil_div(pairs * splits, wave) * (ceil_div(tiles, splits) + configs.START_COST)
        return steps + configs.SUM_COST * (splits > 1)

    return min((1, *(max(1, min(waves * wave // pairs, tiles, MAX_SPLITS)) for waves in configs.WAVES)), key=cost)
