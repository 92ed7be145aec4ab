"""Tile configs. Each row of a table lists them from best to smallest, and a card takes the first that fits.

A warp with 32 rows reads each streamed number from shared memory half as often as two warps with 16, which is what
limits these kernels. It needs nearly all of a thread's 255 registers, so the "lean" rows, for kernels that need
registers for other things, do without. Two resident blocks hide each other's barriers.

Up to head size 128, the first config of a row that is not lean was timed on an H100 against those near it. The others,
and `BY_QUERIES` but for pairs, were chosen for their registers and shared memory alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

from fa_numba.backends.mma.params import BackwardConfig, ForwardConfig
from fa_numba.backends.planning import mma_traits
from fa_numba.backends.planning.head_dims import head_dims_of
from fa_numba.backends.planning.kernel_params import can_stage_bias, needs_score_pipeline
from fa_numba.backends.planning.mma_traits import Traits, fits
from fa_numba.hardware.constants import AMPERE
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card

_MOST_SUM_BYTES = 1024  # of gradients that a warp can keep for each of its 16 rows
_TINY_SEQUENCE, _FEW_TOKENS = 16, 4096


Config = TypeVar("Config")
_F = ForwardConfig
_SMALL_FORWARD = (_F(64, 32, 4, 1), _F(64, 16, 4, 1), _F(32, 16, 2, 1))
_SLICED_FORWARD = (_F(128, 32, 8, 1), _F(128, 16, 8, 1))
FORWARD = {  # by kind of kernel, and by the widest head that the row serves
    ("plain", 64): (_F(128, 64, 4, 2, holds_q=True),),
    ("plain", 128): (_F(128, 64, 4, 2), _F(128, 32, 4, 2)),
    ("plain", 256): (_F(64, 64, 4, 2), _F(128, 64, 8, 1), _F(64, 64, 4, 1)),
    ("plain", 576): _SLICED_FORWARD,
    ("lean", 128): (_F(64, 64, 4, 2), _F(64, 32, 4, 2)),
    ("lean", 256): (_F(64, 32, 4, 2),),
    ("lean", 576): _SLICED_FORWARD,
    ("float32", 64): (_F(64, 64, 4, 2),),
    ("float32", 128): (_F(64, 64, 4, 2), _F(64, 32, 4, 2), _F(128, 32, 8, 1)),
    ("float32", 576): (),
    ("float64", 64): (_F(64, 32, 4, 3), _F(64, 32, 4, 2)),
    ("float64", 128): (_F(128, 32, 8, 1),),
}

_B = BackwardConfig
_SMALL_BACKWARD = (_B(64, 32, 4, 1, 2), _B(64, 32, 4, 1, 1), _B(64, 16, 4, 1, 1), _B(32, 16, 2, 1, 1))
_SLICED_BACKWARD = (_B(64, 32, 8, 1, 2), _B(64, 32, 8, 1, 1), _B(64, 16, 8, 1, 1), _B(32, 16, 4, 1, 1))
BY_KEYS = {
    ("plain", 64): (_B(128, 32, 4, 2, 2), _B(128, 64, 8, 1, 2, holds_rows=True)),
    ("plain", 128): (_B(128, 64, 8, 1, 1), _B(128, 32, 8, 1, 2), _B(128, 32, 8, 1, 1)),
    ("plain", 256): (_B(128, 32, 8, 1, 2), _B(128, 32, 8, 1, 1)),
    ("lean", 64): (_B(128, 64, 8, 1, 2), _B(128, 64, 8, 1, 1)),
    ("lean", 256): (_B(128, 32, 8, 1, 2), _B(128, 32, 8, 1, 1)),
    ("pairs", 64): (_B(128, 64, 8, 1, 2),),
    ("float32", 64): (_B(64, 32, 4, 2, 2), _B(128, 32, 8, 1, 1)),
    ("float32", 128): (_B(128, 32, 8, 1, 2),),
    ("float32", 256): (_B(64, 16, 4, 1, 2), _B(64, 16, 4, 1, 1)),  # 32 columns spill
    ("float64", 64): (_B(128, 32, 8, 1, 1),),
    ("float64", 128): (_B(128, 16, 8, 1, 2),),
}
BY_QUERIES = {
    ("plain", 64): (_B(128, 64, 4, 2, 2), _B(128, 32, 4, 2, 2)),
    ("plain", 128): (_B(128, 64, 8, 1, 2), _B(128, 32, 8, 1, 2)),
    ("plain", 256): (_B(128, 32, 8, 1, 2), _B(128, 32, 8, 1, 1)),
    ("lean", 256): (_B(128, 32, 8, 1, 2), _B(128, 32, 8, 1, 1)),
    ("pairs", 128): (_B(128, 64, 8, 1, 2), _B(128, 64, 8, 1, 1)),
    ("float32", 128): (_B(128, 32, 8, 1, 2),),
    ("float32", 256): (),
    ("float64", 128): (_B(128, 32, 8, 1, 2),),
}


def traits_of(problem: Problem, card: Card, has_pairs: bool = False) -> Traits:
    """Wider heads and numbers, and Turing, leave no room to stage a bias."""
    traits = mma_traits.traits_of(problem, card)._replace(has_pairs=has_pairs)
    has_room = max(traits.head_dims) <= 128 and traits.element_bytes <= 4 and card.capability >= AMPERE
    return (
        traits._replace(staged_bias=problem.bias.dtype.name)
        if problem.bias and has_room and can_stage_bias(problem)
        else traits
    )


def forward_config(problem: Problem, card: Card, has_pairs: bool = False) -> ForwardConfig:
    traits = traits_of(problem, card, has_pairs)
    return next(config for config in (*_row(FORWARD, problem, traits), *_SMALL_FORWARD) if fits(config, traits, card))


def backward_configs(
    problem: Problem, card: Card, *, deterministic: bool, has_pairs: bool = False
) -> tuple[BackwardConfig, ...]:
    """One for each kernel. dK and dV share a kernel if both fit the registers, and dQ joins dK if atomics will do."""
    traits = traits_of(problem, card, has_pairs)
    if head_dims_of(problem).needs_slices:  # no registers are left for a share of dQ
        return tuple(_sliced(traits, card, gradient) for gradient in "kvq")
    kernels = ["kv"] if sum(head_dims_of(problem)) * problem.sum_dtype.itemsize <= _MOST_SUM_BYTES else ["k", "v"]
    fitting = partial(_fitting, problem, traits, card)
    # Pairs of dS would need scales by keys for dK, and by queries for dQ.
    is_apart = deterministic or _has_tiny_sequences(problem) or has_pairs
    if not is_apart and (with_dq := next(fitting("q" + kernels[0]), None)):
        return with_dq, *(next(fitting(gradients)) for gradients in kernels[1:])
    return tuple(next(fitting(gradients)) for gradients in (*kernels, "q"))


def dual_configs(problem: Problem, card: Card, *, backward: bool) -> tuple[Any, ...]:
    """One for each kernel. Tangents double a step's registers, so the steps are short. None of these was timed."""
    traits = traits_of(problem, card).on_duals()
    kernels: Any = [(_F(64, 32, 4, 2), _F(128, 32, 8, 1), *_SMALL_FORWARD)]
    if backward:
        columns = 32 if max(traits.head_dims) == 64 and not needs_score_pipeline(problem) else 16
        candidates = _B(128, columns, 8, 1, 2), _B(64, columns, 4, 1, 2), *_SMALL_BACKWARD[2:]
        kernels = [[config._replace(gradients=gradients) for config in candidates] for gradients in ("kv", "q")]
    return tuple(next(config for config in each if fits(config, traits, card)) for each in kernels)


def _has_tiny_sequences(problem: Problem) -> bool:
    """Whether padding each packed sequence's sums of dQ to a tile would make them many times the size of q."""
    return problem.cu_seqlens_q is not None and bool(problem.sequences * _TINY_SEQUENCE > max(problem.n_q, _FEW_TOKENS))


def _fitting(problem: Problem, traits: Traits, card: Card, gradients: str) -> Iterator[BackwardConfig]:
    for candidate in (*_row(BY_QUERIES if gradients == "q" else BY_KEYS, problem, traits), *_SMALL_BACKWARD):
        config = candidate._replace(gradients=gradients)
        if fits(config, traits, card) and (config.dq_shares(traits.head_dims.d) or not config.adds_dq):
            yield config


def _sliced(traits: Traits, card: Card, gradient: str) -> BackwardConfig:
    candidates = (config._replace(gradients=gradient, slices=2) for config in _SLICED_BACKWARD)
    return next(config for config in candidates if fits(config, traits, card))


def _row(table: dict[tuple[str, int], tuple[Config, ...]], problem: Problem, traits: Traits) -> tuple[Config, ...]:
    # Turing's copies pass through registers, and FP8 is widened there.
    lean = needs_score_pipeline(problem) or traits.capability < AMPERE or problem.is_float8
    kind = problem.dtype.name if problem.dtype.itemsize > 2 else "lean" if lean else "plain"
    rows = [(own, row) for (own, widest), row in table.items() if widest >= max(head_dims_of(problem))]
    for_pairs = next((row for own, row in rows if own == "pairs" and traits.has_pairs and not lean), ())
    return *for_pairs, *next(row for own, row in rows if own == kind)
