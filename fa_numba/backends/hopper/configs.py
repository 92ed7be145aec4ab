"""Each kernel's tiles and splits, with their reasons. Few tiles depend on a size, so a new length rarely compiles."""

from __future__ import annotations

import math
from dataclasses import replace

from fa_numba.algorithm.params import TileSchedule
from fa_numba.backends.hopper.params import FUSED_KEYS, ForwardConfig, FusedConfig, SlicedConfig, Traits, TwoPassConfig
from fa_numba.backends.hopper.tensor_maps import can_describe
from fa_numba.backends.planning.head_dims import MAX_ACCUMULATOR_COLUMNS, HeadDims, head_dims_of, value_slices
from fa_numba.backends.planning.kernel_params import (
    can_stage_bias,
    ceil_div,
    has_bias_vector,
    has_many_heads,
    has_uneven_work,
    in_l2_groups,
    lists_differ,
    mean_lengths,
    needs_score_pipeline,
    table_sides,
)
from fa_numba.backends.planning.main_kernel import Division, Kernels, MainKernel, Request
from fa_numba.backends.planning.splits import with_splits
from fa_numba.hardware.constants import ATOM_COLUMNS, WARPGROUP_ROWS, in_atoms
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

LEAST_BOX_ROWS = 16  # of a page, in one TMA copy. One thread looks up all the boxes of a tile, and starts their copies
_KEYS_FOR_SMALL_TILES = 512, 6144  # with fewer they gain little, and with more, splits fill the card
_FEW_QUERIES, _FEW_KEYS, _MANY_HEADS = 32, 256, 32
_LEAST_SPLIT = 512  # queries
_LEAST_BLOCK = 32  # smaller ones leave few tiles empty
# For adding to dQ in turn. With fewer queries, the producer would take the next work tile while the store warp still
# waits for a turn, and blocks that follow that work tile would wait too.
_LEAST_QUERIES = 1024
_LEAST_WAVES = 4  # the first wave's work tiles start together, and each must fall behind the one before
_WAVES, _UNEVEN_WAVES = 3, 12  # work tiles that a multiprocessor needs, so that all end at about the same time
# Costs are in queries of a mainloop. 32 queries take about 1 µs on Hopper, at a head size of 128.
_WORK_TILE_COST = 96  # of loading K and V, and storing their gradients
_PARTIAL_COST = 256  # of storing a work tile's float32 parts instead, and reading them back
_SUM_COST = 256  # of starting the kernels that add the parts


def has_pairs(problem: Problem) -> bool:
    """Whether the kernels read copies of the arrays, as `hardware.pairs`."""
    return problem.dtype.itemsize == 4


def reads_copies(problem: Problem) -> bool:
    """Whether the kernels read k and v from `copy_tokens`, since TMA or wgmma cannot take them as they are."""
    if has_pairs(problem) or problem.is_float8:
        return True
    if problem.page_table is None:
        return False
    pools = [pool for pool in (problem.k, problem.v) if pool.has_aligned_rows]
    return problem.k.shape[2] % LEAST_BOX_ROWS != 0 or not all(can_describe(pool, ragged=True) for pool in pools)


def compiled_dims(problem: Problem) -> HeadDims:
    """Pairs have slices from half the usual width on, and each must be whole swizzle atoms."""
    d, d_v = head_dims_of(problem)
    return HeadDims(d, MAX_ACCUMULATOR_COLUMNS if has_pairs(problem) and d_v == 192 else d_v)


def _dims_in_16_bits(problem: Problem) -> HeadDims:
    """A head of pairs takes the shared memory of one twice as wide, and with a step's own sums, its registers too."""
    head_dims = compiled_dims(problem)
    return HeadDims(*(2 * in_atoms(size) for size in head_dims)) if has_pairs(problem) else head_dims


def traits_of(problem: Problem, is_dual: bool = False) -> Traits:
    # The widest tiles take eight TMA loads, whose coordinates need registers. So do scales and tangents.
    needs_more = _looks_up_tiles(problem) or head_dims_of(problem).needs_slices or has_pairs(problem) or is_dual
    staged_bias = problem.bias.dtype.name if problem.bias and can_stage_bias(problem) else None
    element, reads_pages = "dual " * is_dual + problem.dtype.name, problem.page_table is not None
    return Traits(element, compiled_dims(problem), staged_bias, 40 if needs_more else 24, reads_pages)


def forward_config(problem: Problem, card: Card, is_dual: bool = False) -> ForwardConfig:
    if is_dual:  # the most keys that the registers hold
        is_narrow = max(head_dims_of(problem)) == 64 and not (problem.bias or problem.score_mod)
        keys = (32 if needs_score_pipeline(problem) else 48) + 32 * is_narrow
        config = ForwardConfig(consumers=2, keys=keys, stages=2 if can_stage_bias(problem) else 3)
    elif has_pairs(problem):
        d, d_v = _dims_in_16_bits(problem)
        has_room = max(d, d_v) <= (128 if can_stage_bias(problem) else 256)  # a tile of the bias takes registers
        keys = 128 if max(d, d_v) == 128 and not needs_score_pipeline(problem) else 64 if has_room else 32
        config = ForwardConfig(2, keys, stages=2, slices=ceil_div(d_v, MAX_ACCUMULATOR_COLUMNS))
    else:
        sliced = value_slices(problem)
        config = _config_for_one_head(sliced[0], card)._replace(slices=len(sliced))
    return config._replace(heads=_heads_in_tile(problem, config))


def forward_kernel(problem: Problem, card: Card, request: Request) -> MainKernel:
    config = forward_config(problem, card, request.has_tangents)
    tiled = request.division._replace(heads_per_tile=config.heads, slices=config.slices)
    can_split = config.lists == 1 and not request.has_tangents
    division = with_splits(tiled, problem, card, config.queries) if can_split else tiled
    return MainKernel("hopper.forward:build", config, config.queries, config.keys, division)


def _heads_in_tile(problem: Problem, config: ForwardConfig) -> int:
    """As many as divide the group. The tile then has fewer queries, so less of it is padding or outside a window."""
    if config.lists > 1 or can_stage_bias(problem) or lists_differ(problem)[1]:  # the producer reads these for one head
        return 1
    group = problem.group
    return next(heads for heads in range(config.consumers, 0, -1) if config.consumers % heads == group % heads == 0)


def _config_for_one_head(problem: Problem, card: Card) -> ForwardConfig:
    widest = max(head_dims_of(problem))
    if head_dims_of(problem).needs_slices:
        # Q takes over half of shared memory. One stage of 64 keys is 10% slower, and holding none of Q is 6% slower.
        return ForwardConfig(consumers=2, keys=32, stages=2, held=0 if needs_score_pipeline(problem) else 192)
    if widest <= 128 and _has_small_blocks(problem) and problem.page_table is None:
        return ForwardConfig(consumers=2, keys=64, stages=3, lists=2)
    if needs_score_pipeline(problem) and not (widest == 64 and _has_light_options(problem)):
        # The options take registers, and two consumers have the most. A float32 bias takes shared memory too.
        has_wide_bias = problem.bias and problem.bias.dtype.itemsize > 2 and can_stage_bias(problem)
        if has_wide_bias and widest <= 128 and not needs_score_pipeline(replace(problem, bias=None)):
            return ForwardConfig(consumers=3, keys=64, stages=2)  # the L2 cache limits it, and these read K and V less
        return ForwardConfig(consumers=2, keys=128 if widest <= 128 and not has_wide_bias else 64, stages=2)
    if widest <= 96 and _is_one_wave_of_small_tiles(problem, card):
        return ForwardConfig(consumers=2, keys=128, stages=2)
    if widest == 64:  # the exponentials take as long as the matmuls; four consumers keep both units busy
        return ForwardConfig(consumers=4, keys=64, stages=4)
    if widest == 96 and problem.cache is None and mean_lengths(problem)[1] <= _FEW_KEYS and _repays_a_compile(problem):
        return ForwardConfig(consumers=4, keys=32, stages=4)  # less of this tile is padding
    if widest == 96:  # the most keys that three consumers have registers for; two consumers are a tenth slower
        return ForwardConfig(consumers=3, keys=96, stages=2)
    if widest == 128:  # three consumers of 80 keys gain 3% on long sequences, and lose 6% on short ones
        return ForwardConfig(consumers=2, keys=128, stages=2)
    # 96 keys leave room for a second Q. At 256, 80 keys would fit, but divide few lengths and are no faster.
    return ForwardConfig(consumers=2, keys=96 if widest == 192 else 64, stages=2)


def _repays_a_compile(problem: Problem) -> bool:
    return has_many_heads(problem, _MANY_HEADS)


def _has_small_blocks(problem: Problem) -> bool:
    """Whether a mask has blocks that tiles of 64 x 64 follow better than larger ones."""
    sides = [*table_sides(problem), *(problem.block_size if problem.block_mask else ())]
    if problem.cu_seqlens_q or can_stage_bias(problem) or not sides:
        return False
    return max(sides) >= _LEAST_BLOCK and any(side % FUSED_KEYS for side in sides)


def _has_light_options(problem: Problem) -> bool:
    """Whether the score pipeline has only a mask or a bias that is a vector, which take a register or two."""
    matrix = None if has_bias_vector(problem) else problem.bias
    return not needs_score_pipeline(replace(problem, mask=None, bias=matrix))


def _is_one_wave_of_small_tiles(problem: Problem, card: Card) -> bool:
    """Whether larger tiles would leave multiprocessors idle, and take up to 1.4 times as long."""
    least, most = _KEYS_FOR_SMALL_TILES
    if problem.cache is not None or problem.cu_seqlens_q is not None or not least <= problem.n_k <= most:
        return False
    return bool(problem.sequences * problem.heads * ceil_div(problem.n_q, 2 * WARPGROUP_ROWS) <= card.multiprocessors)


def box_rows(problem: Problem, keys: int) -> int:
    """How many of a tile's `keys` one TMA copy brings: the most that never cross the end of a page."""
    if problem.page_table is None:
        return keys
    sizes = range(keys, 0, -LEAST_BOX_ROWS)
    return next(rows for rows in sizes if keys % rows == 0 and problem.k.shape[2] % rows == 0)


def backward_kernels(problem: Problem, card: Card, request: Request) -> Kernels:
    """The fused kernel, or those of two passes. Like the forward pass, each splits its mainloops to fill the card."""
    head_splits, splits = _group_splits(problem, card, request.deterministic)
    by_keys = request.division._replace(head_splits=head_splits, splits=splits)
    by_keys = with_splits(by_keys, problem, card, FUSED_KEYS, by_keys=True) if splits == 1 else by_keys
    if not request.has_tangents and (fused := fused_config(problem, card, by_keys, request.deterministic)):
        by_keys = by_keys._replace(waits_for_turns=fused.in_order and problem.cu_seqlens_q is not None)
        return (MainKernel("hopper.backward:build", fused, fused.queries, FUSED_KEYS, by_keys),)
    *for_keys, for_dq = _dual_configs(problem) if request.has_tangents else two_pass_configs(problem)
    by_queries = with_splits(request.division, problem, card, for_dq.rows)
    kernels = (
        MainKernel(f"hopper.{config.builder}", config, config.columns, config.rows, by_keys) for config in for_keys
    )
    return *kernels, MainKernel(f"hopper.{for_dq.builder}", for_dq, for_dq.rows, for_dq.columns, by_queries)


def _group_splits(problem: Problem, card: Card, deterministic: bool) -> tuple[int, int]:
    """Into how many equal parts to split a group's heads, and each head's queries, so that the pass ends soonest.

    A work tile of keys otherwise serves the whole group. Partial dK and dV pass through memory in float32.
    """
    group, is_uneven = problem.group, has_uneven_work(problem)
    tiles = problem.k.shape[0] * problem.kv_heads * ceil_div(problem.n_k, FUSED_KEYS)
    if group == 1 or tiles >= (_UNEVEN_WAVES if is_uneven else _WAVES) * card.multiprocessors:
        return 1, 1
    queries = problem.n_q
    if problem.cu_seqlens_q is not None:  # a guess at the longest sequence
        queries = min(queries, 2 * queries // problem.sequences)
    if problem.left is not None and problem.right is not None:
        queries = min(queries, problem.left + problem.right + FUSED_KEYS)

    def cost(parts: tuple[int, int]) -> int:
        splits = math.prod(parts)
        longest = ceil_div(queries, WARPGROUP_ROWS * parts[1]) * WARPGROUP_ROWS * (group // parts[0])
        each, once = (_WORK_TILE_COST + _PARTIAL_COST, _SUM_COST) if splits > 1 else (_WORK_TILE_COST, 0)
        if not is_uneven:
            return ceil_div(tiles * splits, card.multiprocessors) * (longest + each) + once
        # As under a causal mask, the mean is half the longest. A long work tile that starts late leaves a tail.
        shared_out = tiles * splits * (longest // 2 + each) // card.multiprocessors + longest // 4
        return max(shared_out, longest + each) + once

    # A prime group has few equal parts. Blocks that take turns need whole mainloops.
    by_queries = [1, *(splits for splits in (2, 4) if not deterministic and queries >= splits * _LEAST_SPLIT)]
    by_heads = [splits for splits in range(1, group + 1) if group % splits == 0]
    return min(((heads, splits) for splits in by_queries for heads in by_heads), key=cost)


def fused_config(problem: Problem, card: Card, division: Division, deterministic: bool) -> FusedConfig | None:
    """None if the problem takes the two-pass backward. A deterministic one does unless blocks would seldom wait."""
    config = _unordered_config(problem)
    if config is None or not deterministic:
        return config
    if problem.block_mask or problem.mask_mod or problem.mask or problem.bias or problem.left is not None:
        return None  # a block could not tell how many turns come before its own
    pairs = problem.k.shape[0] * problem.kv_heads * division.head_splits
    if mean_lengths(problem)[0] < _LEAST_QUERIES or pairs < _heads_at_once(problem, card, division, config.queries):
        return None
    if pairs * ceil_div(problem.n_k, FUSED_KEYS) < _LEAST_WAVES * card.multiprocessors:
        return None
    return config._replace(in_order=True, is_causal=problem.right is not None)


def ordered(schedule: TileSchedule, problem: Problem, card: Card, kernel: MainKernel) -> TileSchedule:
    """The schedule of the deterministic fused kernel, which has the last keys first.

    Tiles of keys add to a tile of dQ in turn, from the last to the first. They also start in that order, so a work tile
    waits only for one that is under way. Under a causal mask, that one begins at later queries, and so is ahead.
    """
    heads = _heads_at_once(problem, card, kernel.division, kernel.queries)
    return in_l2_groups(schedule._replace(backwards=1, batch_first=0), heads, heads)


def _heads_at_once(problem: Problem, card: Card, division: Division, queries: int) -> int:
    """How many heads' work tiles must alternate, for those of one head to start at least a step apart."""
    steps = ceil_div(mean_lengths(problem)[0], queries) * (problem.group // division.head_splits)
    return ceil_div(card.multiprocessors, steps)


def _unordered_config(problem: Problem) -> FusedConfig | None:
    """As many queries a step as the registers hold. None where dK and dV alone would fill them."""
    widest = max(head_dims_of(problem))
    if widest > 128 or has_pairs(problem):  # for dQ, dS would have to be split again, with a scale for each query
        return None
    if needs_score_pipeline(problem) or _looks_up_tiles(problem):
        return FusedConfig(64, 1 if can_stage_bias(problem) else 2, lists=2 if _has_small_blocks(problem) else 1)
    if widest == 64:
        return FusedConfig(64 if problem.n_q <= WARPGROUP_ROWS and _repays_a_compile(problem) else 128, 2)
    # 80 gains 2% to 5%, but loses more on few queries, and on a causal diagonal, which takes it three steps for two.
    takes_80 = problem.right is None and problem.d > ATOM_COLUMNS and problem.n_q > _FEW_QUERIES
    return FusedConfig(80, 1) if takes_80 else FusedConfig(64, 2)


def two_pass_configs(problem: Problem) -> tuple[TwoPassConfig | SlicedConfig, ...]:
    """The kernels for dK and dV, and last the one for dQ. Registers limit their columns."""
    head_dims = _dims_in_16_bits(problem)
    if head_dims.needs_slices:  # here shared memory does. Holding features gains 5%, and holding more gains nothing
        held = (0, 0) if has_pairs(problem) else ((0 if needs_score_pipeline(problem) else 128), 192)
        return tuple(SlicedConfig(gradient, 32, held) for gradient in ("dv", "dk", "dq"))
    if max(head_dims) <= 128:
        columns = 64 if needs_score_pipeline(problem) or _looks_up_tiles(problem) or has_pairs(problem) else 128
        return TwoPassConfig("dkv", columns if max(head_dims) == 64 else 64), TwoPassConfig("dq", columns)
    if sum(head_dims) <= 320 and not needs_score_pipeline(problem):  # 4% faster than sharing keys, with 64 columns
        return TwoPassConfig("dkv", 48), TwoPassConfig("dq", 64)
    # Under 64 columns, a matmul waits on shared memory. So the widest heads give up a stage of V instead, since each
    # step is done with V first.
    return TwoPassConfig("shared_keys", 64), TwoPassConfig("dq", 64, 2 if sum(map(in_atoms, head_dims)) <= 384 else 1)


def _dual_configs(problem: Problem) -> tuple[TwoPassConfig, ...]:
    """A step has the tangents of S and dP too, so only consumers that share their keys have room for 64 columns."""
    columns = 32 if needs_score_pipeline(problem) else 64
    return TwoPassConfig("shared_keys", columns), TwoPassConfig("dq", columns)


def _looks_up_tiles(problem: Problem) -> bool:
    """Whether the producer warps read lengths or lists of tiles, and so need more than the fewest registers."""
    tables = (problem.cu_seqlens_q, problem.seqlens_q, problem.seqlens_k, problem.block_mask, problem.cache)
    return any(table is not None for table in (*tables, problem.mask_mod, problem.mask))
