"""wgmma: Hopper's asynchronous matmuls. A warpgroup starts one for 64 rows, and can work on meanwhile."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fa_numba.dsl.structs import Struct, intrinsic
from fa_numba.dsl.values import F32, Value, operand_list, ptx
from fa_numba.hardware.constants import ATOM_COLUMNS, SWIZZLE_BYTES
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tiles import Fragment, Tile

_DEPTH = 16  # of one instruction
_DESCRIPTOR_HIGH = 8 * SWIZZLE_BYTES >> 4 | 1 << 30  # the distance between groups of 8 rows; the 128-byte swizzle


@dataclass(frozen=True)
class PendingMatmul(Struct):
    """A product that is still being computed. It is not a `Tile`, so that it cannot be used before the wait."""

    registers: tuple[Value, ...]

    def wait(self, newer: int = 0) -> Tile:
        """Waits for the product. Matmuls end in order, and the `newer` ones, started after this, may run on."""
        return Tile.from_accumulators(ptx(f"wgmma.wait_group.sync.aligned {newer:d};", updated=self.registers))


@dataclass(frozen=True)
class HeldTile(Struct):
    """A left operand in shared memory, whose first columns are also in registers."""

    tile: SharedTile
    held: Fragment


@intrinsic
def hold(tile: SharedTile, columns: int) -> SharedTile | HeldTile:
    """Reads up to so many columns of a left operand into registers.

    A product of under 64 columns waits on shared memory, and mostly for its left operand.
    """
    if not columns:
        return tile
    return HeldTile(tile, replace(tile, columns=min(columns, tile.columns)).warp_rows().read())


@intrinsic
def matmul(a: Fragment | SharedTile | HeldTile, b: SharedTile, plus: Tile | None = None) -> PendingMatmul:
    """Starts `a @ b`, or `a @ b + plus`."""
    depth, columns = b.shape
    results = columns // 2
    held, tile = (a.held, a.tile) if isinstance(a, HeldTile) else (a, None) if isinstance(a, Fragment) else (None, a)
    held_depth = held.columns if held else 0
    left = [word for step in range(held_depth // _DEPTH) for word in held.step(0, step)] if held else []
    left += [tile.address >> 4] if tile else []
    kind = b.element.ptx_name
    steps = ["{ .reg .b64 a, b; .reg .b32 low;", "wgmma.fence.sync.aligned;"]
    for k in range(0, depth, _DEPTH):
        if tile is None or k < held_depth:
            operand, a_flag = operand_list(results + k // 4, 4), ""
        else:
            steps.append(_descriptor("a", results + len(left) - 1, tile, k, deep_rows=tile.transposed))
            operand, a_flag = "a", f"{tile.transposed:d}, "
        steps.append(_descriptor("b", results + len(left), b, k, deep_rows=not b.transposed))
        steps.append(
            f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {operand_list(0, results)}, "
            f"{operand}, b, {k > 0 or plus is not None:d}, 1, 1, {a_flag}{not b.transposed:d};"
        )
    text = "\n".join([*steps, "wgmma.commit_group.sync.aligned; }"])
    if plus is None:
        return PendingMatmul(tuple(ptx(text, *left, b.address >> 4, outputs=[F32] * results)))
    return PendingMatmul(tuple(ptx(text, *left, b.address >> 4, updated=plus.accumulators())))


def _descriptor(name: str, operand: int, tile: SharedTile, k: int, *, deep_rows: bool) -> str:
    """PTX for a descriptor of the slice of depth that starts at `k`, which runs down the stored rows if `deep_rows`."""
    if deep_rows:
        offset, leading = k * SWIZZLE_BYTES, tile.atom_bytes
    else:
        offset, leading = k // ATOM_COLUMNS * tile.atom_bytes + k % ATOM_COLUMNS * 2, 16
    low = (offset >> 4) + (leading >> 4 << 16)
    return f"add.u32 low, ${operand}, {low}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};"
