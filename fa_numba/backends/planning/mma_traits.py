"""What the families that use `mma.sync` are compiled for, and which calls that instruction can serve on a card."""

from __future__ import annotations

from typing import Any, NamedTuple

from fa_numba.backends.planning.head_dims import (
    MAX_ACCUMULATOR_COLUMNS,
    MAX_HEAD_DIM,
    WIDTHS,
    HeadDims,
    head_dims_of,
    why_too_wide,
)
from fa_numba.hardware.constants import AMPERE, in_atoms
from fa_numba.hardware.smem_layout import SmemLayout
from fa_numba.problem import Problem
from fa_numba.runtime.device import Card
from fa_numba.runtime.tensor import ALIGNMENT

_LEAST_CAPABILITY = {"float16": (7, 5), "bfloat16": (8, 0), "float32": (7, 5)}
_FLOAT64_CAPABILITIES = ((8, 0), (9, 0), (10, 0))  # the others have few units for float64
_WIDEST_FLOAT64 = MAX_ACCUMULATOR_COLUMNS // 2  # it is not sliced
_LEAST_TOKENS, _SPARE_BYTES = 2 * (32 + 16), 1024  # in shared memory, with the smallest backward tiles
_LEAST_FLOAT32_SIZE = 8  # see `is_narrow_float32`


class Traits(NamedTuple):
    """What every kernel is compiled for, besides its config and the options that are on."""

    element: str
    element_bytes: int
    head_dims: HeadDims
    capability: tuple[int, int]
    kv_element: str  # the same as `element`, unless k and v are FP8 caches
    kv_element_bytes: int
    staged_bias: str | None = None  # the element of a bias that passes through shared memory
    has_pairs: bool = False  # whether float32 is multiplied as `hardware.pairs`, and not as TF32

    @property
    def is_dual(self) -> bool:
        return self.element.startswith("dual ")

    def completed(self, layout: SmemLayout) -> SmemLayout:
        """The layout, with the room that pairs need."""
        return layout.with_pairs("q", "k", "v", "dout") if self.has_pairs else layout

    def on_duals(self) -> Traits:
        """Each part of a pair has whole swizzle atoms."""
        name, size, head_dims = f"dual {self.element}", 2 * self.element_bytes, HeadDims(*map(in_atoms, self.head_dims))
        return Traits(name, size, head_dims, self.capability, name, size, self.staged_bias)


def traits_of(problem: Problem, card: Card) -> Traits:
    q, k = problem.dtype, problem.k.dtype
    return Traits(q.name, q.itemsize, head_dims_of(problem), card.capability, k.name, k.itemsize)


def is_narrow_float32(problem: Problem) -> bool:
    """Whether a score is a sum of so few products that splitting them rounds more than float32 would."""
    return problem.dtype.name == "float32" and problem.d < _LEAST_FLOAT32_SIZE


def why_not_tf32(problem: Problem, card: Card) -> str | None:
    """Why a float32 call needs pairs."""
    is_wide = max(problem.d, problem.d_v) > MAX_ACCUMULATOR_COLUMNS
    if problem.dtype.name == "float32" and (card.capability < AMPERE or is_wide or is_narrow_float32(problem)):
        sizes = f"{_LEAST_FLOAT32_SIZE} to {MAX_ACCUMULATOR_COLUMNS}"
        return f"it reads float32 without a copy only from compute capability 8.0, for head sizes of {sizes}"
    return None


def fits(config: Any, traits: Traits, card: Card) -> bool:
    """Whether a multiprocessor has the shared memory for a config's resident blocks."""
    return config.resident_blocks <= card.resident_blocks(config.shared_memory(traits).nbytes)


def why_unsupported(problem: Problem, card: Card) -> str | None:
    dtype, size = problem.dtype.name, max(problem.d, problem.d_v)
    if not _takes(dtype, card):
        needed = "8.0, 9.0 or 10.0" if dtype == "float64" else "{}.{}".format(*_LEAST_CAPABILITY[dtype])
        return "{} needs compute capability {}, and the {} has {}.{}".format(dtype, needed, card.name, *card.capability)
    if dtype == "float64" and size > _WIDEST_FLOAT64:
        return f"it takes float64 head sizes up to {_WIDEST_FLOAT64}, not {size}"
    if reason := why_too_wide(problem) or why_not_float8(problem):
        return reason
    room = (card.shared_bytes - _SPARE_BYTES) // (_LEAST_TOKENS * problem.dtype.itemsize)
    if min(size, MAX_HEAD_DIM) > (widest := max((width for width in WIDTHS if width <= room), default=0)):
        return f"the {card.name} has shared memory for {dtype} head sizes up to {widest}, not {size}"
    return None


def why_not_float8(problem: Problem) -> str | None:
    """An FP8 cache is read in whole chunks, where it is."""
    if not problem.is_float8:
        return None
    if problem.dtype.itemsize != 2:
        return f"it takes FP8 caches with float16 or bfloat16 queries, not {problem.dtype.name}"
    if any(cache.shape[3] % ALIGNMENT or not cache.has_aligned_rows for cache in (problem.k, problem.v)):
        return f"it takes FP8 caches whose rows are contiguous, aligned, and a multiple of {ALIGNMENT} features long"
    return None


def expects_tensor_cores(problem: Problem, card: Card) -> bool:
    """Whether a user would expect tensor cores for a call, and so should be told if it runs without them."""
    if problem.dtype.name == "float32":
        return card.capability >= AMPERE and not is_narrow_float32(problem)
    return problem.dtype.itemsize == 2 or _takes(problem.dtype.name, card)


def _takes(dtype: str, card: Card) -> bool:
    if dtype == "float64":
        return card.capability in _FLOAT64_CAPABILITIES
    return card.capability >= _LEAST_CAPABILITY[dtype]
