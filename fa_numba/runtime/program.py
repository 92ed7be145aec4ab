"""The workspace and the launches of one call, as a planner lists them. Making a program compiles and runs nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fa_numba.runtime.device import Card
from fa_numba.runtime.tensor import Tensor

WORKSPACE = "workspace"
_SCRATCH_ALIGNMENT = 256
_NOWHERE = np.uint64(0)


class Kernel(NamedTuple):
    """What a kernel's builder returns."""

    function: Callable[..., None]  # decorated with `cuda.jit`
    threads: int
    shared_bytes: int = 0  # dynamic shared memory
    resident_blocks: int = 1  # registers are capped so that this many blocks fit one multiprocessor
    uses_pdl: bool = False  # see `Binary`


class KernelSpec(NamedTuple):
    """A kernel by name, so that Numba is imported only when the cache lacks it."""

    builder: str  # "package.module:function", which takes `settings` and returns a Kernel
    settings: tuple[Any, ...] = ()  # hashable, with a repr that tells any two apart


class Launch(NamedTuple):
    spec: KernelSpec
    blocks: int
    arguments: tuple[Any, ...]
    one_block_per_sm: bool = False  # whether each block must have a multiprocessor to itself


class Conditional(NamedTuple):
    """As a launch's one argument, this makes its kernel do nothing unless an earlier one has set the flag."""

    flag: Tensor  # (1,)
    arguments: tuple[Any, ...]


@dataclass
class Program:
    card: Card
    mistakes: np.uint64 = _NOWHERE  # where kernels report wrong indices: see `runtime.mistakes`
    launches: list[Launch] = field(default_factory=list)
    precompiled: list[Launch] = field(default_factory=list)  # see `only_if`
    workspace_bytes: int = 0
    copies: list[str] = field(default_factory=list)  # each array that is copied, and why
    tables: dict[Any, Tensor] = field(default_factory=dict)  # that one launch has made, and several may read

    def scratch(self, shape: Sequence[int], dtype: Any) -> Tensor:
        """Reserves an uninitialised part of the workspace, which lasts for the call."""
        tensor = replace(Tensor.compact(WORKSPACE, np.dtype(dtype), shape), offset=self.workspace_bytes)
        self.workspace_bytes += -(-tensor.nbytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return tensor

    def launch(self, spec: KernelSpec, blocks: int, *arguments: Any, one_block_per_sm: bool = False) -> None:
        if blocks:
            self.launches.append(Launch(spec, blocks, arguments, one_block_per_sm))

    @contextmanager
    def only_if(self, needed: bool) -> Iterator[None]:
        """Drops the launches in the block unless `needed`. They still compile, so that a new size never has to."""
        first = len(self.launches)
        yield
        if not needed:
            self.precompiled += self.launches[first:]
            del self.launches[first:]

    @contextmanager
    def only_if_set(self, flag: Tensor) -> Iterator[None]:
        """Makes the launches in the block `Conditional`. They reuse the workspace after the flag, for tables too."""
        firsts, copies, nbytes = (len(self.launches), len(self.precompiled)), len(self.copies), self.workspace_bytes
        self.tables, self.workspace_bytes = {}, flag.offset + _SCRATCH_ALIGNMENT
        yield
        self.tables, self.copies, self.workspace_bytes = {}, self.copies[:copies], max(nbytes, self.workspace_bytes)
        for launches, first in zip((self.launches, self.precompiled), firsts, strict=True):
            launches[first:] = (own._replace(arguments=(Conditional(flag, own.arguments),)) for own in launches[first:])
