"""The short kernels' tiles, blocks and launches."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fa_numba.algorithm.params import ProblemShape, Real, ScoreMods
from fa_numba.backends.helpers import plan as helpers
from fa_numba.backends.helpers.sparse_plan import mask_bits
from fa_numba.backends.planning.kernel_params import (
    ceil_div,
    divisor_of,
    is_language_model,
    knows_row_sums,
    lse_or_placeholder,
    mean_lengths,
    problem_shape_of,
    tile_score_mods_of,
)
from fa_numba.backends.planning.main_kernel import Division, Kernels, MainKernel, Request, kernel_spec
from fa_numba.backends.planning.mma_traits import why_not_tf32
from fa_numba.backends.short.params import SLICE, BackwardParams, Config, ForwardParams, Schedule
from fa_numba.hardware.constants import AMPERE, WARP
from fa_numba.problem import Backward, Forward, Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.program import Program
from fa_numba.runtime.symbolic import cast

TILES = (16, 32, 64, 80, 128)
WIDTHS = (16, 32, 64, 128)
FORWARD_WIDTHS = (*WIDTHS, 192, 256, 384, 512)

_LEAST_MODEL_TILE = 32
_MOST_PACKED_KEYS = 64
_SEQUENCES_TO_FIND_ONE = 16  # for a block of the kernel that takes the longer packed sequences
_SPARE_REGISTERS = 48  # for addresses and the loop
_MOST_BLOCKS = 16
_REGISTERS = 2**16  # of a multiprocessor


def unsupported_reason(problem: Problem, card: Card, request: Request) -> str | None:
    if problem.dtype == np.float64 or card.capability < AMPERE:
        return "it takes no float64, and needs compute capability 8.0"
    if problem.cache:
        return "it takes no KV cache"
    if problem.score_mod or problem.mask_mod:
        return "it takes no score_mod or mask_mod"
    return why_not_tf32(problem, card)


def configure(problem: Problem, card: Card, request: Request) -> Kernels:
    """The least tile that holds the keys. Many queries over few keys get a larger one, and so more warps.

    Packed sequences get the tile for their mean length, and then one of twice that. Longer ones are left over.
    """
    queries, keys = mean_lengths(problem)
    least = _LEAST_MODEL_TILE if is_language_model(problem) else 0
    tile = next((size for size in TILES if max(keys, min(queries, 64), least) <= size), None)
    widths = WIDTHS if request.backward else FORWARD_WIDTHS
    width = next((size for size in widths if max(problem.d, problem.d_v) <= size), None)
    if tile is None or width is None:
        return ()
    if problem.dtype == np.float32 and (tile > 64 or (request.backward and max(tile, 32) * width > 64 * 32)):
        return ()  # splitting so many numbers would spill
    tiles = [size for size in (tile, 2 * tile) if size <= _MOST_PACKED_KEYS] if problem.cu_seqlens_q else [tile]
    configs = (_config(problem, card, request.backward, size, width) for size in tiles)
    name = "short.kernels:build_backward" if request.backward else "short.kernels:build_forward"
    return tuple(
        MainKernel(
            name, config, config.tile, config.tile, Division(short_up_to=config.tile * bool(problem.cu_seqlens_q))
        )
        for config in configs
        if config.resident_blocks
    )


def _config(problem: Problem, card: Card, backward: bool, tile: int, width: int) -> Config:
    bias_element = None if problem.bias is None else problem.bias.dtype.name
    stages = 2 if backward or width < SLICE else 1  # wide heads gain more from room for other blocks
    config = Config(problem.dtype.name, bias_element, card.capability, backward, tile, width, stages)
    by_memory = card.resident_blocks(config.shared_memory().nbytes)
    by_registers = max(1, _REGISTERS // (_registers(config) * WARP * config.warps))
    return config._replace(resident_blocks=min(by_memory, by_registers, _MOST_BLOCKS))


def stores_dbias(problem: Problem) -> bool:
    """Whether each score has a bias of its own and the kernel visits every query, so that it needs no zeroed sums."""
    return problem.bias is not None and problem.bias.shape == problem.scores_shape and problem.seqlens_q is None


def plan_forward(program: Program, problem: Problem, forward: Forward, kernels: Kernels) -> None:
    for kernel, blocks, common in _launches(program, problem, kernels):
        arrays = problem.q, problem.k, problem.v, forward.out, lse_or_placeholder(problem, forward)
        program.launch(kernel_spec(kernel.name, kernel.config), blocks, ForwardParams(*common, *arrays))


def plan_backward(program: Program, problem: Problem, backward: Backward, kernels: Kernels) -> None:
    operands = problem.q, problem.k, problem.v, backward.out, backward.dout, backward.dq, backward.dk, backward.dv
    scale, has_dbias = cast(np.float32, problem.scale), backward.dbias is not None
    stores = has_dbias and stores_dbias(problem)
    for kernel, blocks, common in _launches(program, problem, kernels):
        params = BackwardParams(*common, scale, backward.lse, backward.dlse, backward.dbias, *operands)
        spec = kernel_spec(kernel.name, kernel.config, has_dbias and not stores, stores, knows_row_sums(problem))
        program.launch(spec, blocks, params)
    helpers.sink_gradients(program, problem, backward)


def _launches(
    program: Program, problem: Problem, kernels: Kernels
) -> Iterator[tuple[MainKernel, int, tuple[ProblemShape, ScoreMods, Real, Schedule]]]:
    """Each kernel, the size of its grid, and the fields that both passes' parameters start with."""
    (mods, scale), least_keys = tile_score_mods_of(problem), 0
    rules = problem_shape_of(problem), mods._replace(mask=mask_bits(program, problem)), scale
    for kernel in kernels:
        per_block = _SEQUENCES_TO_FIND_ONE if least_keys else sequences_per_block(problem, program.card, kernel.config)
        schedule = Schedule(divisor_of(problem.kv_heads), per_block, least_keys)
        yield kernel, ceil_div(problem.sequences, per_block) * problem.kv_heads, (*rules, schedule)
        least_keys = kernel.keys + 1


def sequences_per_block(problem: Problem, card: Card, config: Config) -> int:
    """Many short blocks are about 15% faster than one wave of long ones, unless a block is costly to start and end.

    It is with a bias, which a block loads and whose gradient it adds, and in the largest backward tiles.
    """
    blocks_for_a_head = max(1, card.multiprocessors * config.resident_blocks // problem.kv_heads)
    in_one_wave = ceil_div(problem.sequences, blocks_for_a_head)
    if config.bias_element or (config.backward and config.tile > 64):
        return in_one_wave
    return min(in_one_wave, 4) if config.backward or config.width <= 32 or problem.cu_seqlens_q else 1


def _registers(config: Config) -> int:
    """About how many registers a thread needs. A float32 tile of 16 rows takes one for every two columns."""
    score_tiles = (1 + bool(config.bias_element)) * (1 + config.backward)
    features = 3 * config.width if config.backward else min(config.width, SLICE)
    return _SPARE_REGISTERS * (2 if config.element == "float32" else 1) + (score_tiles * config.tile + features) // 2
