"""A warp's own matmuls, on the tensor cores of every GPU since Turing."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, product

from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import F32, F64, I32, Value, cast, i32, operand_list, ptx, reinterpret, special_register
from fa_numba.hardware.matrices import AMPERE, HOPPER, Fragments, Matrix
from fa_numba.hardware.tiles import PTX_TYPES, Tile

Words = Sequence[Value]
Sums = list[list[Words]]  # four registers for each band of 16 rows and each 8 columns

_TF32_SPARE = 1 << 13  # tensor cores ignore a float32's bits under this
_CHAINS = 4  # run side by side, so that none waits for its own last product
_TERMS = ((1, 0), (0, 1), (0, 0))  # which parts of a and b are multiplied: 0 is the high one


@intrinsic
def matmul(a: Fragments | Matrix, b: Matrix, plus: Tile | None = None) -> Tile:
    """`a @ b`, or `a @ b + plus`.

    With wide numbers, the order along the depth follows from how they are read. So a transposed `b` goes with an `a`
    that is stored as it is used, or was `read`; and a plain `b` goes with one that is transposed, or was `rounded`.
    """
    depth, columns = (b.columns, b.rows) if b.transposed else (b.rows, b.columns)
    bands = len(a.words) // 2 if isinstance(a, Fragments) else (a.columns if a.transposed else a.rows) // 16
    given = (plus.accumulators(band) if plus else [] for band in range(bands))
    sums: Sums = [[band[first : first + 4] for first in range(0, columns // 2, 4)] for band in given]
    (_add_split_products if b.element == "float32" else _add_products)(sums, a, b, depth // b.step)
    return Tile.from_accumulators(*([value for block in band for value in block] for band in sums))


def _add_products(sums: Sums, a: Fragments | Matrix, b: Matrix, steps: int) -> None:
    for step in range(steps):
        lefts = [_left(a, band, step) for band in range(len(sums))]
        for n, right in enumerate(_rights(b, range(len(sums[0])), step)):
            for band, left in zip(sums, lefts, strict=True):
                band[n] = _whole_step(b, left, right, band[n])


def _whole_step(like: Matrix, left: Words, right: Words, plus: Words) -> Words:
    """Turing has only half of the instruction for 16-bit numbers, and Ampere a quarter of the one for float64."""
    if like.element != "float64":
        kind = PTX_TYPES[like.element]
        if like.capability >= AMPERE:
            return _mma(16, kind, left, right, plus)
        return _mma(8, kind, left[2:], right[1:], _mma(8, kind, left[:2], right[:1], plus))
    if like.capability >= HOPPER:
        return _mma(8, "f64", left, right, plus)
    upper, lower = plus[:2], plus[2:]
    for first, second, own in zip(left[::2], left[1::2], right, strict=True):
        upper, lower = _mma(4, "f64", [first], [own], upper, rows=8), _mma(4, "f64", [second], [own], lower, rows=8)
    return [*upper, *lower]


def _add_split_products(sums: Sums, a: Fragments | Matrix, b: Matrix, steps: int) -> None:
    """Each float32 is the sum of two TF32 numbers, and three of the four products are large enough to matter.

    Tensor cores truncate their sums, and over a long chain that bias would far exceed float32's rounding. So a chain
    is short and has its small terms first, and ordinary additions collect the chains.
    """
    blocks, width = range(len(sums[0])), _CHAINS // len(sums)
    length = 2 if b.transposed else 4  # steps in a chain; scores get the shorter, as exp magnifies their errors
    halves = [i32(_TF32_SPARE // 2)] * 2
    for first in range(0, steps, length):
        chained = range(first, min(first + length, steps))
        lefts = [[_split(_left(a, band, step), halves[-2]) for step in chained] for band in range(len(sums))]
        for some in (blocks[start : start + width] for start in blocks[::width]):
            rights = [
                {n: _split(words, halves[-2]) for n, words in zip(some, _rights(b, some, step), strict=True)}
                for step in chained
            ]
            chains: dict[tuple[int, int], Words] = {(band, n): [] for band in range(len(sums)) for n in some}
            for (of_a, of_b), step, (band, n) in product(_TERMS, range(len(chained)), chains):
                chains[band, n] = _mma(8, "tf32", lefts[band][step][of_a], rights[step][n][of_b], chains[band, n])
            for (band, n), chain in chains.items():
                sums[band][n] = [*map(operator.add, sums[band][n], chain)] if sums[band][n] else chain
            halves.append(_after([value for band, n in chains for value in sums[band][n]], _TF32_SPARE // 2))


def _after(values: Words, number: int) -> Value:
    """`number`, which the compilers believe to depend on `values`.

    Left alone, ptxas puts the additions off, runs out of registers, and then runs the chains one at a time.
    """
    zero = special_register("ctaid.y")  # grids have one axis
    return reduce(operator.or_, (reinterpret(value, I32) for value in values)) & zero | number


def _split(words: Words, half: Value) -> tuple[Words, Words]:
    """The nearest TF32 numbers, and the rest. `half` is half of their last place."""
    highs = [word + half & -_TF32_SPARE for word in words]
    lows = (reinterpret(word, F32) - reinterpret(high, F32) for word, high in zip(words, highs, strict=True))
    return highs, [reinterpret(low, I32) for low in lows]


def _left(a: Fragments | Matrix, band: int, step: int) -> Words:
    if isinstance(a, Matrix):
        return a.block(16 * band, step, left=True)
    return [a.words[2 * band + half][2 * step + side] for side in range(2) for half in range(2)]


def _rights(b: Matrix, blocks: range, step: int) -> Iterator[Words]:
    for n in blocks[::2]:
        words = b.block(8 * n, step, left=False)
        yield from (words[:2], words[2:])


def _mma(depth: int, kind: str, left: Words, right: Words, plus: Words, rows: int = 16) -> Words:
    """With an empty `plus`, nothing is added."""
    real, count = F64 if kind == "f64" else F32, rows // 4
    counts = count, len(left), len(right), count
    operands = ", ".join(map(operand_list, accumulate(counts, initial=0), counts))
    opcode = f"mma.sync.aligned.m{rows}n8k{depth}.row.col.f{real.bitwidth}.{kind}.{kind}.f{real.bitwidth}"
    return ptx(f"{opcode} {operands};", *left, *right, *(plus or [cast(0, real)] * count), outputs=[real] * count)
