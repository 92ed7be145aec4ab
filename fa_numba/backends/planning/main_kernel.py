"""What the chooser asks a family of kernels for, and what the family answers."""

from __future__ import annotations

from typing import Any, NamedTuple

from fa_numba.problem import Problem
from fa_numba.runtime.program import KernelSpec


class Request(NamedTuple):
    """One pass over a problem."""

    backward: bool = False
    deterministic: bool = False
    decoded_up_to: int = 0  # see `Division`
    short_up_to: int = 0
    has_tangents: bool = False  # the pass on dual numbers: a `Jvp`, or with `backward` an `Hvp`
    avoids_pairs: bool = False  # whether float32 must keep its whole range within each token

    @property
    def division(self) -> Division:
        """The sequences that are left to the kernel, undivided."""
        return Division(decoded_up_to=self.decoded_up_to, short_up_to=self.short_up_to)


class Division(NamedTuple):
    """How a kernel divides a problem into work tiles, besides by tiles of rows."""

    splits: int = 1  # the work tiles that share each mainloop (split-KV)
    head_splits: int = 1  # the work tiles of keys that share a group's query heads
    heads_per_tile: int = 1  # the query heads that share a work tile (pack-GQA)
    slices: int = 1  # of V's features, each with work tiles of its own
    decoded_up_to: int = 0  # sequences with up to this many queries are the decoding kernel's
    short_up_to: int = 0  # packed sequences with up to this many keys are the short kernels'
    waits_for_turns: bool = False  # whether work tiles of packed sequences wait for each other

    @property
    def has_table(self) -> bool:
        """Whether the work tiles must be listed: most would be empty, or wrong offsets could make one wait for ever."""
        return bool(self.decoded_up_to or self.short_up_to or self.waits_for_turns)

    def heads_of(self, problem: Problem) -> tuple[int, int]:
        """How many work tiles cover the same queries, and the same keys, in one split."""
        return problem.heads // self.heads_per_tile * self.slices, problem.kv_heads * self.head_splits


WHOLE = Division()


class MainKernel(NamedTuple):
    """A kernel that multiplies matrices. Of a backward pass's main kernels, the first makes dV or dK."""

    name: str  # of its builder: see `kernel_spec`
    config: Any
    queries: int  # in a tile of scores
    keys: int
    division: Division = WHOLE
    has_pairs: bool = False  # whether it multiplies float32 as `hardware.pairs`

    @property
    def lists(self) -> int:
        """Of tiles, for each work tile."""
        return getattr(self.config, "lists", 1)

    @property
    def listed_tile(self) -> tuple[int, int]:
        """The queries and the keys that are skipped together."""
        return (self.queries, self.keys) if self.lists == 1 else (min(self.queries, self.keys),) * 2


Kernels = tuple[MainKernel, ...]


def kernel_spec(builder: str, *settings: object) -> KernelSpec:
    """The kernel that `builder(*settings)` returns. A builder is named within `backends`: "hopper.forward:build"."""
    return KernelSpec(f"fa_numba.backends.{builder}", settings)
