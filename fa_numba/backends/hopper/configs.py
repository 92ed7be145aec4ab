"""Each kernel's tile config, with its reason. Few of them depend on a size, so a new length rarely compiles."""

from __future__ import annotations

from dataclasses import replace

from fa_numba.backends.decode.configs import FEW_QUERIES
from fa_numba.backends.hopper import dq_order
from fa_numba.backends.hopper.params import ForwardConfig, FusedConfig, SlicedConfig, Traits, TwoPassConfig
from fa_numba.backends.planning.head_dims import head_dims_of, in_atoms
from fa_numba.backends.planning.kernel_params import ceil_div, has_many_heads, has_score_mods
from fa_numba.backends.planning.splits import with_splits
from fa_numba.backends.planning.value_slices import value_slices
from fa_numba.hardware.constants import ATOM_COLUMNS, WARPGROUP_ROWS
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

LEAST_BOX_ROWS = 16  # of a page, in one TMA copy. One thread looks up all the boxes of a tile, and starts their copies
_KEYS_FOR_SMALL_TILES = 512, 6144  # with fewer they gain little, and with more, splits fill the card
_KEYS_TO_SHARE = 3072  # a small call with fewer ends sooner if its heads spread over the multiprocessors


def traits_of(problem: Problem, stages_bias: bool) -> Traits:
    head_dims = head_dims_of(problem)  # the widest tiles take eight TMA loads, whose coordinates need registers
    producer_registers = 40 if _looks_up_tiles(problem) or head_dims.needs_slices else 24
    return Traits(problem.dtype.name, head_dims, stages_bias, producer_registers, problem.page_table is not None)


def forward_config(problem: Problem, card: Card) -> ForwardConfig:
    slices = value_slices(problem)
    config = _config_for_one_head(slices[0], card)
    return config._replace(heads=_heads_in_tile(problem, config), slices=len(slices))


def with_forward_tiles(problem: Problem, card: Card, config: ForwardConfig) -> Problem:
    """The problem as the forward pass divides it, with its splits.

    Its q has one head for those that share a tile, and one for each slice of V.
    """
    heads = problem.heads // config.heads * config.slices
    q = replace(problem.q, shape=(problem.q.shape[0], heads, *problem.q.shape[2:]))
    return with_splits(replace(problem, q=q), card, config.queries)


def _heads_in_tile(problem: Problem, config: ForwardConfig) -> int:
    """Several, if one head's queries would leave a consumer idle, and always on a KV cache, whose chunks vary."""
    group = problem.heads // problem.kv_heads
    by_head = (
        problem.bias,
        problem.mask,
        problem.block_mask,
        problem.mask_mod,
    )  # the producer reads these for one head
    if group == 1 or any(option is not None for option in by_head):
        return 1
    if problem.cache is None and problem.n_q > config.queries - WARPGROUP_ROWS:
        return 1
    if problem.cache is None and problem.n_k < _KEYS_TO_SHARE and not has_many_heads(problem):
        return 1
    return next(heads for heads in range(config.consumers, 0, -1) if config.consumers % heads == group % heads == 0)


def _config_for_one_head(problem: Problem, card: Card) -> ForwardConfig:
    widest = max(head_dims_of(problem))
    if head_dims_of(problem).needs_slices:
        # Q takes over half of shared memory. One stage of 64 keys is 10% slower, and holding none of Q is 6% slower.
        return ForwardConfig(consumers=2, keys=32, stages=2, held=0 if has_score_mods(problem) else 192)
    if has_score_mods(problem):  # they take registers, and two consumers have the most
        return ForwardConfig(consumers=2, keys=128 if widest <= 128 else 64, stages=2)
    if widest <= 96 and _is_one_wave_of_small_tiles(problem, card):
        return ForwardConfig(consumers=2, keys=128, stages=2)
    if widest == 64:  # the exponentials take as long as the matmuls; four consumers keep both units busy
        return ForwardConfig(consumers=4, keys=64, stages=4)
    if widest == 96:  # the most keys that three consumers have registers for; two consumers are a tenth slower
        return ForwardConfig(consumers=3, keys=96, stages=2)
    if widest == 128:  # three consumers of 80 keys gain 3% on long sequences, and lose 6% on short ones
        return ForwardConfig(consumers=2, keys=128, stages=2)
    # 96 keys leave room for a second Q. At 256, 80 keys would fit, but divide few lengths and are no faster.
    return ForwardConfig(consumers=2, keys=96 if widest == 192 else 64, stages=2)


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


def fused_config(problem: Problem, card: Card, deterministic: bool) -> FusedConfig | None:
    """None if the problem, as `with_backward_splits` divides it, takes the two-pass backward."""
    config = _unordered_config(problem)
    if config is None or not deterministic:
        return config
    if (
        _looks_up_tiles(problem) or problem.bias is not None
    ):  # a block could not tell how many turns come before its own
        return None
    if not dq_order.is_faster_than_two_passes(problem, card, config.queries):
        return None
    return config._replace(in_order=True, is_causal=problem.right is not None)


def _unordered_config(problem: Problem) -> FusedConfig | None:
    """As many queries a step as the registers hold. None where dK and dV alone would fill them."""
    widest = max(head_dims_of(problem))
    if widest > 128:
        return None
    if has_score_mods(problem) or _looks_up_tiles(problem):
        return FusedConfig(64, 2 if problem.bias is None else 1)
    if widest == 64:
        return FusedConfig(128, 2)
    # 80 gains 2% to 5%, but loses more on few queries, and on a causal diagonal, which takes it three steps for two.
    takes_80 = problem.right is None and problem.d > ATOM_COLUMNS and problem.n_q > FEW_QUERIES
    return FusedConfig(80, 1) if takes_80 else FusedConfig(64, 2)


def two_pass_configs(problem: Problem) -> tuple[TwoPassConfig | SlicedConfig, ...]:
    """The kernels for dK and dV, and last the one for dQ. Registers limit their columns."""
    head_dims = head_dims_of(problem)
    if head_dims.needs_slices:  # here shared memory does. Holding features gains 5%, and holding more gains nothing
        held = (0 if has_score_mods(problem) else 128), 192
        return tuple(SlicedConfig(gradient, 32, held) for gradient in ("dv", "dk", "dq"))
    if max(head_dims) <= 128:
        columns = 64 if has_score_mods(problem) or _looks_up_tiles(problem) else 128
        return TwoPassConfig("dkv", columns if max(head_dims) == 64 else 64), TwoPassConfig("dq", columns)
    if sum(head_dims) <= 320 and not has_score_mods(problem):  # 4% faster than the paired kernel with 64 columns
        return TwoPassConfig("dkv", 48), TwoPassConfig("dq", 64)
    # Under 64 columns, a matmul waits on shared memory. So the widest heads give up a stage of V instead, since each
    # step is done with V first.
    return TwoPassConfig("paired", 64), TwoPassConfig("dq", 64, 2 if sum(map(in_atoms, head_dims)) <= 384 else 1)


def _looks_up_tiles(problem: Problem) -> bool:
    """Whether the producer warps read lengths or lists of tiles, and so need more than the fewest registers."""
    tables = (problem.cu_seqlens_q, problem.seqlens_q, problem.seqlens_k, problem.block_mask, problem.cache)
    return any(table is not None for table in (*tables, problem.mask_mod, problem.mask))
