"""mma.sync: a warp's matmuls, on the tensor cores of every GPU since Turing."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, chain, product
from typing import Any

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import F32, F64, I32, Value, cast, i32, operand_list, ptx, reinterpret, special_register
from fa_numba.hardware.constants import AMPERE, HOPPER, WARP_ROWS
from fa_numba.hardware.elements import FLOAT32, Element
from fa_numba.hardware.float8 import in_column_order
from fa_numba.hardware.pairs import cross_terms, parts, restored, split_weights, value_and_tangent
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.tiles import Dual, Fragment, Tile, is_dual

Words = Sequence[Value]
Sums = list[list[Words]]  # four registers for each 16 rows and each 8 columns

_TF32_SPARE = 1 << 13  # tensor cores ignore a float32's bits under this
_TF32_MAX = 0x7F800000 - _TF32_SPARE
_CHAINS = 4  # run side by side, so that none waits for its own last product
_LONGEST_CHAIN = 8  # instructions that add to one sum of pairs. With 16, truncation misses the accuracy rule
_TERMS = ((1, 0), (0, 1), (0, 0))  # which parts of a and b are multiplied: 0 is the high one


@intrinsic
def matmul(a: Any, b: SharedTile, plus: Any = None, finite: bool = False) -> Any:
    """`a @ b`, or `a @ b + plus`.

    With wide numbers, the order along the depth follows from how they are read. So a transposed `b` goes with an `a`
    that is stored as it is used, or was `read`; and a plain `b` goes with one that is transposed, or was `rounded`.
    `finite` lets an infinite float32 operand give NaN, which is a tenth faster.

    `b` may be FP8. If it is transposed, `a` must be in shared memory. If not, the result needs `ordered`.
    On dual numbers, a plain `plus` gets the product's tangent, and its value is left out.
    """
    if b.scales is not None:
        return _product_of_pairs(a, b, plus)
    lefts, rights = value_and_tangent(a), value_and_tangent(b)
    if len(lefts + rights) == 2:
        return _product(a, b, plus, finite)
    to_value, tangent = plus if is_dual(plus) else (None, plus)
    for left, right in cross_terms(lefts, rights):
        tangent = _product(left, right, tangent, finite)
    return tangent if isinstance(plus, Tile) else Dual(_product(lefts[0], rights[0], to_value, finite), tangent)


def _product(a: Fragment | SharedTile, b: SharedTile, plus: Tile | None, finite: bool) -> Tile:
    depth, columns = b.shape
    m_tiles = (a.rows if isinstance(a, Fragment) else a.shape[0]) // WARP_ROWS
    given = (plus.accumulators(m_tile) if plus else [] for m_tile in range(m_tiles))
    sums: Sums = [[m_tile[first : first + 4] for first in range(0, columns // 2, 4)] for m_tile in given]
    if b.element.name == "float32":
        _add_split_products(sums, a, b, depth // b.element.depth, "" if finite else _clamp_to_tf32(b.element))
    else:
        _add_products(sums, a, b, depth // b.element.depth)
    return Tile.from_accumulators(*([value for block in m_tile for value in block] for m_tile in sums))


def _product_of_pairs(a: Fragment | SharedTile, b: SharedTile, plus: Tile | None) -> Tile:
    """For 16 rows. `a` is in shared memory if `b` is transposed, and in registers if not."""
    assert isinstance(a, SharedTile) == b.transposed
    if isinstance(a, SharedTile):
        high, low = parts(a)
        return restored(_three_products(high, low, b, range(b.rows // 8)), a.scales_as_column(), b, plus)
    high, low, scales = split_weights(a, b)
    width, results = math.gcd(b.columns, 8 * _CHAINS), list[Tile]()  # fresh sums for all of O would spill
    for index in range(b.columns // width):
        own = replace(b, address=b.address + _after(results[-2].accumulators(), 0)) if index > 1 else b
        sums = _three_products(high, low, own, range(index * width // 8, (index + 1) * width // 8))
        results.append(restored(sums, scales, None, plus and plus.column_block(index, width)))
    return Tile.from_accumulators([value for result in results for value in result.accumulators()])


def _three_products(high: Fragment | SharedTile, low: Fragment | SharedTile, b: SharedTile, blocks: range) -> Tile:
    """For some blocks of 8 columns. Tensor cores truncate their sums, so the small terms have their own."""
    small: list[Words] = [[] for _ in blocks]
    large, element, earlier = [*small], high.element, list[list[Value]]()
    for step in range(b.shape[0] // element.depth):
        if step and step % (_LONGEST_CHAIN if element.capability >= AMPERE else _LONGEST_CHAIN // 2) == 0:
            earlier, large = [_added(*earlier, [*chain(*large)])], [[] for _ in blocks]
        a0, a1 = _left(high, 0, step), _left(low, 0, step)
        b0, b1 = ([*_rights(part, blocks, step)] for part in parts(b))
        for sums, left, rights in (small, a1, b0), (large, a0, b0), (small, a0, b1):
            sums[:] = [_whole_step(element, left, right, own) for right, own in zip(rights, sums, strict=True)]
    return Tile.from_accumulators(_added([*chain(*small)], [*chain(*large)], *earlier))


def _added(*terms: list[Value]) -> list[Value]:
    return [reduce(operator.add, each) for each in zip(*terms, strict=True)]


@intrinsic
def row_sums(a: Fragment | SharedTile) -> Tile:
    """The sum of each row of a 16-bit left operand, as its product with ones."""
    (rows, columns), element = (a.rows, a.columns) if isinstance(a, Fragment) else a.shape, a.element
    ones, totals = element.rounded([cast(1, F32)] * 4), list[Value]()
    for m_tile in range(rows // WARP_ROWS):
        sums: Words = []
        for step in range(columns // element.depth):
            sums = _whole_step(element, _left(a, m_tile, step), ones, sums)
        totals += sums[::2]
    return Tile(tuple((total,) for total in totals))


@intrinsic
def ordered(product: Tile, right: Element) -> Tile:
    """A sum of products with plain right operands of this element, with its columns in their true order."""
    return in_column_order(product) if right.is_float8 else product


def _add_products(sums: Sums, a: Fragment | SharedTile, b: SharedTile, steps: int) -> None:
    in_fours = b.element.is_float8 and b.transposed
    for step in range(steps):
        lefts = [_left(a, m_tile, step, in_fours=in_fours) for m_tile in range(len(sums))]
        for n, right in enumerate(_rights(b, range(len(sums[0])), step, a.element)):
            for m_tile, left in zip(sums, lefts, strict=True):
                m_tile[n] = _whole_step(a.element, left, right, m_tile[n])


def _whole_step(element: Element, left: Words, right: Words, plus: Words) -> Words:
    """One step of depth. It takes two instructions on Turing, and four in float64 on Ampere."""
    if element.name != "float64":
        kind = element.ptx_name
        if element.capability >= AMPERE:
            return _mma(16, kind, left, right, plus)
        return _mma(8, kind, left[2:], right[1:], _mma(8, kind, left[:2], right[:1], plus))
    if element.capability >= HOPPER:
        return _mma(8, "f64", left, right, plus)
    upper, lower = plus[:2], plus[2:]
    for first, second, own in zip(left[::2], left[1::2], right, strict=True):
        upper, lower = _mma(4, "f64", [first], [own], upper, rows=8), _mma(4, "f64", [second], [own], lower, rows=8)
    return [*upper, *lower]


def _add_split_products(sums: Sums, a: Fragment | SharedTile, b: SharedTile, steps: int, clamp: str) -> None:
    """Multiplies float32 by splitting each number into two TF32 numbers. Three of the four products matter.

    Tensor cores truncate their sums, and over a long chain that bias would far exceed float32's rounding. So a chain
    is short and has its small terms first, and ordinary additions collect the chains.
    """
    blocks, width = range(len(sums[0])), _CHAINS // len(sums)
    length = 2 if b.transposed else 4  # steps in a chain; scores get the shorter, as exp magnifies their errors
    halves = [i32(_TF32_SPARE // 2)] * 2
    for first in range(0, steps, length):
        chained = range(first, min(first + length, steps))
        lefts = [[_split(_left(a, m_tile, step), halves[-2], clamp) for step in chained] for m_tile in range(len(sums))]
        for some in (blocks[start : start + width] for start in blocks[::width]):
            rights = [
                {n: _split(words, halves[-2], clamp) for n, words in zip(some, _rights(b, some, step), strict=True)}
                for step in chained
            ]
            chains: dict[tuple[int, int], Words] = {(m_tile, n): [] for m_tile in range(len(sums)) for n in some}
            for (of_a, of_b), step, (m_tile, n) in product(_TERMS, range(len(chained)), chains):
                chains[m_tile, n] = _mma(8, "tf32", lefts[m_tile][step][of_a], rights[step][n][of_b], chains[m_tile, n])
            for (m_tile, n), total in chains.items():
                sums[m_tile][n] = [*map(operator.add, sums[m_tile][n], total)] if sums[m_tile][n] else total
            halves.append(_after([value for m_tile, n in chains for value in sums[m_tile][n]], _TF32_SPARE // 2))


def _after(values: Words, number: int) -> Value:
    """`number`, which the compilers believe to depend on `values`.

    Left alone, ptxas puts the additions off, runs out of registers, and then runs the chains one at a time.
    """
    zero = special_register("ctaid.y")  # grids have one axis
    return reduce(operator.or_, (reinterpret(value, I32) for value in values)) & zero | number


def _clamp_to_tf32(element: Element) -> str:
    """PTX that makes a high part finite. With an infinity in both parts, the products would cancel to NaN."""
    if element.capability == AMPERE:
        return f"min.f32 $0, $1, 0f{_TF32_MAX:08X}; max.f32 $0, $0, 0f{_TF32_MAX | 1 << 31:08X};"
    return f"min.xorsign.abs.f32 $0, $1, 0f{_TF32_MAX:08X};"


def _split(words: Words, half: Value, clamp: str) -> tuple[Words, Words]:
    """The nearest TF32 numbers, and the rest. `half` is half of their last place."""
    highs = [word + half & -_TF32_SPARE for word in words]
    highs = [ptx(clamp, high, outputs=[I32], pure=True)[0] for high in highs] if clamp else highs
    lows = (reinterpret(word, F32) - reinterpret(high, F32) for word, high in zip(words, highs, strict=True))
    return highs, [reinterpret(low, I32) for low in lows]


def _left(a: Fragment | SharedTile, m_tile: int, step: int, *, in_fours: bool = False) -> Words:
    if isinstance(a, SharedTile):
        return a.read_step_in_fours(16 * m_tile, step) if in_fours else a.read_step(16 * m_tile, step, left=True)
    assert not in_fours
    return a.step(16 * m_tile, step)


def _rights(b: SharedTile, blocks: range, step: int, widened_to: Element = FLOAT32) -> Iterator[Words]:
    for n in blocks[::2]:
        is_float8 = b.element.is_float8
        words = b.read_float8_step(8 * n, step, widened_to) if is_float8 else b.read_step(8 * n, step, left=False)
        yield from (words[:2], words[2:])


def _mma(depth: int, kind: str, left: Words, right: Words, plus: Words, rows: int = 16) -> Words:
    """One instruction. With an empty `plus`, nothing is added."""
    real, count = F64 if kind == "f64" else F32, rows // 4
    counts = count, len(left), len(right), count
    operands = ", ".join(map(operand_list, accumulate(counts, initial=0), counts))
    opcode = f"mma.sync.aligned.m{rows}n8k{depth}.row.col.f{real.bitwidth}.{kind}.{kind}.f{real.bitwidth}"
    return ptx(f"{opcode} {operands};", *left, *right, *(plus or [cast(0, real)] * count), outputs=[real] * count)
