"""wgmma: Hopper's asynchronous matmuls. A warpgroup starts one for 64 rows, and can work on meanwhile."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from fa_numba.dsl.structs import Struct, intrinsic
from fa_numba.dsl.values import F32, Value, operand_list, ptx
from fa_numba.hardware import mma
from fa_numba.hardware.constants import ATOM_COLUMNS, HOPPER, SWIZZLE_BYTES
from fa_numba.hardware.pairs import Parts, Split, cross_terms, parts, restored, split_weights, value_and_tangent
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tiles import Dual, Fragment, Tile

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
class PendingPairs(Struct):
    """A product of float32 `pairs`. Waiting also restores its scales, so no operand may be released before."""

    product: PendingMatmul
    row_scales: Tile
    right: SharedTile | None  # if its scales are those of the product's columns
    plus: Tile | None

    def wait(self, newer: int = 0) -> Tile:
        return restored(self.product.wait(newer), self.row_scales, self.right, self.plus)


@dataclass(frozen=True)
class PendingDual(Struct):
    """A product of dual numbers. Its value and its tangent count as one matmul."""

    value: PendingMatmul
    tangent: PendingMatmul

    def wait(self, newer: int = 0) -> Dual:
        both = PendingMatmul(self.value.registers + self.tangent.registers).wait(newer)
        return Dual(*both.halves())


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
def matmul(a: Any, b: SharedTile, plus: Any = None) -> Any:
    """Starts `a @ b`, or `a @ b + plus`. `a` is in shared memory or in registers."""
    if b.element.is_wide:
        return _float32_matmul(a, b, plus)
    lefts, rights = value_and_tangent(a), value_and_tangent(b)
    return _dual_matmul(lefts, rights, plus) if len(lefts + rights) > 2 else _start([(a, b)], plus)


@intrinsic
def warpgroup_matmul(a: Fragment | SharedTile, b: SharedTile, plus: Tile | None = None) -> Tile:
    """A finished 16-bit product of 64 rows, on any GPU."""
    if b.element.capability == HOPPER:
        return _start([(a, b)], plus).wait()
    return mma.matmul(a.warp_rows() if isinstance(a, SharedTile) else a, b, plus)


def _float32_matmul(a: Fragment | Split | SharedTile, b: SharedTile, plus: Tile | None) -> PendingPairs:
    """`a` is in shared memory if `b` is transposed, and in registers if not."""
    if isinstance(a, SharedTile):
        (high, low), scales = parts(a), a.warp_rows().scales_as_column()
    else:
        high, low, scales = a if isinstance(a, Split) else split_weights(a, b)
    assert isinstance(a, SharedTile) == b.transposed
    # Tensor cores truncate their sums, so the small terms come first.
    products = [*cross_terms((high, low), parts(b)), (high, parts(b)[0])]
    return PendingPairs(_start(products, None), scales, b if b.transposed else None, plus)


def _dual_matmul(lefts: Parts, rights: Parts, plus: Dual | Tile | None) -> PendingDual | PendingMatmul:
    """Given a plain `plus`, it adds the product's tangent to that, and leaves out its value."""
    if isinstance(plus, Tile):
        return _start(cross_terms(lefts, rights), plus)
    to_value, to_tangent = plus or (None, None)
    value = _start([(lefts[0], rights[0])], to_value, commits=False)
    return PendingDual(value, _start(cross_terms(lefts, rights), to_tangent))


def _start(products: list[tuple[Any, SharedTile]], plus: Tile | None, commits: bool = True) -> PendingMatmul:
    """Starts a sum of 16-bit products. `wait` counts it as one matmul if it `commits`, and else as part of the next."""
    columns, operands = products[0][1].shape[1], list[Value]()
    results, steps = columns // 2, ["{ .reg .b64 a, b; .reg .b32 low;", "wgmma.fence.sync.aligned;"]
    for number, (a, b) in enumerate(products):
        held, tile = _where_held(a)
        held_depth, first, kind = held.columns if held else 0, results + len(operands), b.element.ptx_name
        operands += [word for step in range(held_depth // _DEPTH) for word in held.step(0, step)] if held else []
        operands += [each.address >> 4 for each in (tile, b) if each]
        last = results + len(operands) - 1
        for k in range(0, b.shape[0], _DEPTH):
            if tile is None or k < held_depth:
                operand, a_flag = operand_list(first + k // 4, 4), ""
            else:
                steps.append(_descriptor("a", last - 1, tile, k, deep_rows=tile.transposed))
                operand, a_flag = "a", f"{tile.transposed:d}, "
            steps.append(_descriptor("b", last, b, k, deep_rows=not b.transposed))
            steps.append(
                f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {operand_list(0, results)}, "
                f"{operand}, b, {number + k > 0 or plus is not None:d}, 1, 1, {a_flag}{not b.transposed:d};"
            )
    text = "\n".join([*steps, "wgmma.commit_group.sync.aligned; " * commits + "}"])
    if plus is None:
        return PendingMatmul(tuple(ptx(text, *operands, outputs=[F32] * results)))
    return PendingMatmul(tuple(ptx(text, *operands, updated=plus.accumulators())))


def _where_held(a: Fragment | SharedTile | HeldTile) -> tuple[Fragment | None, SharedTile | None]:
    """What a left operand has in registers, and in shared memory."""
    return (a.held, a.tile) if isinstance(a, HeldTile) else (a, None) if isinstance(a, Fragment) else (None, a)


def _descriptor(name: str, operand: int, tile: SharedTile, k: int, *, deep_rows: bool) -> str:
    """PTX for a descriptor of the slice of depth that starts at `k`, which runs down the stored rows if `deep_rows`."""
    if deep_rows:
        offset, leading = k * SWIZZLE_BYTES, tile.atom_bytes
    else:
        offset, leading = k // ATOM_COLUMNS * tile.atom_bytes + k % ATOM_COLUMNS * 2, 16
    low = (offset >> 4) + (leading >> 4 << 16)
    return f"add.u32 low, ${operand}, {low}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};"
