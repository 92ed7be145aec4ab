"""Who a thread is, and how threads, warps and kernels wait for each other."""

from __future__ import annotations

from dataclasses import dataclass

from fa_numba.dsl.structs import Struct, intrinsic
from fa_numba.dsl.values import F64, I32, Value, i32, joined, ptx, special_register

WARP, WARPGROUP = 32, 128  # threads


def thread() -> Value:
    return special_register("tid.x")


def lane() -> Value:
    return thread() % WARP


def from_first_lane(value: Value) -> Value:
    """Also tells ptxas that the whole warp has this value, so that it can live in a uniform register."""
    return ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", value, outputs=[value.type])[0]


def from_partner(value: Value, distance: int) -> Value:
    """The value of the lane whose number differs by the bits of `distance`."""
    if value.type == F64:
        halves = ptx("mov.b64 {$0, $1}, $2;", value, outputs=[I32, I32], pure=True)
        return joined(*(from_partner(half, distance) for half in halves))
    return ptx(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", value, outputs=[value.type])[0]


def sync_warp() -> None:
    ptx("bar.warp.sync -1;")


@intrinsic
def warp_number() -> Value:
    return from_first_lane(thread() // WARP)


@intrinsic
def elected() -> Value:
    """True in one lane of the warp."""
    return ptx("{ .reg .pred one; elect.sync _|one, -1; selp.s32 $0, 1, 0, one; }", outputs=[I32])[0] > 0


@intrinsic
def give_up_registers(keep: int) -> None:
    ptx(f"setmaxnreg.dec.sync.aligned.u32 {keep};")


@intrinsic
def take_registers(total: int) -> None:
    ptx(f"setmaxnreg.inc.sync.aligned.u32 {total};")


@intrinsic
def grid_dependency_wait() -> None:
    """A kernel that starts early calls this before it touches global memory. The next one may then start early too."""
    ptx("griddepcontrol.wait;")
    ptx("griddepcontrol.launch_dependents;")


@dataclass(frozen=True)
class Meeting(Struct):
    """A barrier for some of a block's threads, or a row of such barriers."""

    barrier: int
    threads: int

    def attend(self, which: Value | int = 0) -> None:
        ptx(f"bar.sync $0, {self.threads};", i32(which) + self.barrier)


@dataclass(frozen=True)
class Turns(Struct):
    """Warpgroups take turns to start their matmuls, so that one's softmax runs beside another's matmuls.

    With no `groups`, nobody waits.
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
