"""Barriers for some of a block's warps."""

from __future__ import annotations

from dataclasses import dataclass

from fa_numba.dsl.structs import Struct
from fa_numba.dsl.values import Value, i32, ptx
from fa_numba.hardware.constants import WARPGROUP


@dataclass(frozen=True)
class NamedBarrier(Struct):
    """A barrier for so many threads."""

    barrier: int
    threads: int

    def sync(self) -> None:
        ptx(f"bar.sync {self.barrier}, {self.threads};")


@dataclass(frozen=True)
class PingPong(Struct):
    """Ping-pong scheduling: warpgroups take turns to start their matmuls.

    One's softmax then runs beside another's matmuls. With no `groups`, nobody waits.
    """

    first_barrier: int
    groups: int

    def begin(self, group: Value | int) -> None:
        if self.groups:
            ptx(f"bar.arrive {self.first_barrier}, {2 * WARPGROUP};", when=i32(group).equals(self.groups - 1))

    def take(self, group: Value | int) -> None:
        if self.groups:
            ptx(f"bar.sync $0, {2 * WARPGROUP};", i32(group) + self.first_barrier)

    def pass_on(self, group: Value | int) -> None:
        if self.groups:
            ptx(f"bar.arrive $0, {2 * WARPGROUP};", (i32(group) + 1) % self.groups + self.first_barrier)
