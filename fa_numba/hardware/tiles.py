"""Register tiles: a warp's rows of a matrix, spread over its lanes as tensor cores leave them.

Lane l holds the rows `l // 4 + 8 * r` and, in each, the columns `8 * (c // 2) + 2 * (l % 4) + c % 2`. Arithmetic
broadcasts as in NumPy, so a tile with one value a row is a column vector.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import chain
from typing import Any

from fa_numba.dsl.structs import Fields, Struct, intrinsic, scalar
from fa_numba.dsl.values import F32, F64, I32, I64, Value, cast, i32, ptx, reinterpret, select
from fa_numba.hardware.constants import SPAN
from fa_numba.hardware.elements import FLOAT32, Element
from fa_numba.hardware.warps import from_partner, lane

_CHAINS = 4  # a reduction runs this many independent chains, so that it does not wait on each result
_ROUNDER = 1.5 * 2**52  # adding it to a float64 leaves the nearest integer in the low bits
_EXP2_TERMS = [math.log(2) ** power / math.factorial(power) for power in range(13)]  # Taylor's; enough up to 1/2


def _lifted(function: Callable[[Any, Any], Any], *, swap: bool = False) -> Callable[[Tile, Any], Tile]:
    def method(self: Tile, other: Any) -> Tile:
        if is_dual(other):
            return NotImplemented
        other = other if isinstance(other, Tile) else cast(other, self.precision)
        return broadcast(function, *((other, self) if swap else (self, other)))

    return method


@dataclass(frozen=True)
class Tile(Struct):
    values: tuple[tuple[Value, ...], ...]  # this lane's, by row and by column

    __add__ = __radd__ = _lifted(operator.add)
    __mul__ = __rmul__ = _lifted(operator.mul)
    __sub__, __rsub__ = _lifted(operator.sub), _lifted(operator.sub, swap=True)
    __lt__, __gt__ = _lifted(operator.lt), _lifted(operator.gt)

    @property
    def rows(self) -> int:
        return 8 * len(self.values)

    @property
    def columns(self) -> int:
        return 4 * len(self.values[0])

    @property
    def is_float64(self) -> bool:
        return bool(self.values[0][0].type == F64)

    @property
    def precision(self) -> Any:
        """The type that a number takes in arithmetic with this tile."""
        return F64 if self.is_float64 else F32

    def accumulators(self, m_tile: int = 0) -> list[Value]:
        """The `m_tile`th 16 rows, in the order of a matmul's result registers."""
        upper, lower = self.values[2 * m_tile : 2 * m_tile + 2]
        return [value for c in range(0, len(upper), 2) for value in (*upper[c : c + 2], *lower[c : c + 2])]

    @staticmethod
    def from_accumulators(*m_tiles: Sequence[Value]) -> Tile:
        rows = (
            [value for i, value in enumerate(m_tile) if i // 2 % 2 == half] for m_tile in m_tiles for half in range(2)
        )
        return Tile(tuple(map(tuple, rows)))

    @staticmethod
    def row_numbers(first: Any, rows: int) -> Tile:
        """A column vector that counts from `first`, a multiple of 16. Saying so lets the compiler share work."""
        own = i32(first) & -16 | lane() // 4
        return Tile(tuple((own + 16 * (r // 2) | 8 * (r % 2),) for r in range(rows // 8)))

    @staticmethod
    def column_numbers(first: Any, columns: int) -> Tile:
        own = i32(first) & -16 | lane() % 4 * 2
        return Tile((tuple(own + 16 * (c // 4) | 8 * (c // 2 % 2) + c % 2 for c in range(columns // 4)),))

    def numbered_rows(self, first: Any) -> Tile:
        return Tile.row_numbers(first, self.rows)

    def numbered_columns(self, first: Any) -> Tile:
        return Tile.column_numbers(first, self.columns)

    def upper_left_quarters(self) -> Tile:
        """Repeats the upper left quarter of each 16 x 16 block in its other three quarters."""
        return Tile(
            tuple(tuple(self.values[r & ~1][c & ~2] for c in range(len(row))) for r, row in enumerate(self.values))
        )

    def column_block(self, index: int, columns: int) -> Tile:
        return Tile(tuple(row[index * columns // 4 : (index + 1) * columns // 4] for row in self.values))

    def halves(self) -> tuple[Tile, Tile]:
        """The left and the right one."""
        return self.column_block(0, self.columns // 2), self.column_block(1, self.columns // 2)

    def per_row(self, number: Any) -> Tile:
        """A column vector of one number."""
        return Tile(((cast(number, self.precision),),) * len(self.values))

    def _fold(self, function: Callable[[Value, Value], Value]) -> Tile:
        def fold(row: Sequence[Value]) -> Value:
            return reduce(function, [reduce(function, row[first::_CHAINS]) for first in range(min(_CHAINS, len(row)))])

        return Tile(tuple((fold(row),) for row in self.values))

    def lane_max(self) -> Tile:
        """The maximum of the columns that this lane holds in each row. NaN is ignored."""
        return self._fold(_maximum)

    def lane_sum(self) -> Tile:
        return self._fold(operator.add)

    def lane_total(self) -> Value:
        """The sum of all that this lane holds."""
        return reduce(operator.add, chain(*self.lane_sum().values))

    def row_max(self) -> Tile:
        return broadcast(lambda value: _across_row(_maximum, value), self.lane_max())

    def row_sum(self) -> Tile:
        return broadcast(lambda value: _across_row(operator.add, value), self.lane_sum())

    def column_sum(self) -> Tile:
        """A row vector."""
        totals = [reduce(operator.add, column) for column in zip(*self.values, strict=True)]
        for distance in (4, 8, 16):
            totals = [total + from_partner(total, distance) for total in totals]
        return Tile((tuple(totals),))

    def any(self) -> Any:
        """Whether a tile of conditions holds anywhere in the warp."""
        own = i32(reduce(operator.or_, chain(*self.values)))
        vote = "{ .reg .pred p; setp.ne.s32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.s32 $0, 1, 0, p; }"
        return ptx(vote, own, outputs=[I32])[0] > 0

    def as_predicates(self) -> PredicateMask:
        """Packs a tile of conditions into bits at once. The compiler would put that off until they are used."""
        bits = [select(value, i32(1 << index % 16), 0) for index, value in enumerate(chain(*self.values))]
        words = [reduce(operator.or_, bits[start : start + 16]) for start in range(0, len(bits), 16)]
        return PredicateMask(tuple(ptx("", updated=words)))

    def rounded(self, element: Element) -> Fragment:
        return Fragment(element.plain, tuple(tuple(element.plain.rounded(row)) for row in self.values))

    def fill_outside(self, start: Tile, stop: Tile, first_column: Any, fill: Any) -> Tile:
        """Puts `fill` in each row's columns before `start` and from `stop` on, counting from `first_column`."""
        origin = i32(first_column) + lane() % 4 * 2

        def masked(row: tuple[Value, ...], begin: Value, end: Value) -> tuple[Value, ...]:
            spans = [origin + column for column in range(0, self.columns, SPAN)]
            words = (_bits_before(end - span) & (_bits_before(begin - span) ^ -1) for span in spans)
            return PredicateMask(tuple(words)).keep(Tile((row,)), fill).values[0]

        limits = zip(self.values, start.values, stop.values, strict=True)
        return Tile(tuple(masked(row, i32(begin), i32(end)) for row, (begin,), (end,) in limits))


@dataclass(frozen=True)
class Dual(Struct):
    """A tile of dual numbers. Its arithmetic carries the tangent along, so one kernel serves both kinds of tile."""

    value: Any  # two tiles, or once rounded, two fragments
    tangent: Any

    def __iter__(self) -> Iterator[Any]:
        return iter((self.value, self.tangent))

    def __add__(self, other: Any) -> Dual:
        tangent = self.tangent + other.tangent if is_dual(other) else self.tangent
        return Dual(self.value + value_of(other), tangent)

    def __sub__(self, other: Any) -> Dual:
        tangent = self.tangent - other.tangent if is_dual(other) else self.tangent
        return Dual(self.value - value_of(other), tangent)

    def __rsub__(self, other: Any) -> Dual:
        return Dual(other - self.value, self.tangent * -1)

    def __mul__(self, other: Any) -> Dual:
        tangent = self.tangent * value_of(other)
        return Dual(self.value * value_of(other), tangent + self.value * other.tangent if is_dual(other) else tangent)

    __radd__, __rmul__ = __add__, __mul__

    def accumulators(self) -> list[Value]:
        """As if the tangent were the right half of one tile."""
        return self.value.accumulators() + self.tangent.accumulators()

    def per_row(self, number: Any) -> Tile:
        return self.value.per_row(number)

    def numbered_rows(self, first: Any) -> Tile:
        return self.value.numbered_rows(first)

    def lane_max(self) -> Tile:
        """Of the values. A softmax does not change with the maximum that it subtracts."""
        return self.value.lane_max()

    def lane_sum(self) -> Dual:
        return Dual(*map(Tile.lane_sum, self))

    def rounded(self, element: Element) -> Dual:
        return Dual(*(part.rounded(element) for part in self))


def is_dual(number: Any) -> bool:
    return isinstance(number, Dual)


@intrinsic
def dual(value: Tile, tangent: Tile) -> Dual:
    return Dual(value, tangent)


@intrinsic
def value_of(number: Any) -> Any:
    return number.value if is_dual(number) else number


@intrinsic
def tangent_or_value(number: Any) -> Any:
    """What a backward pass sums. On dual numbers it makes only the tangents of the gradients."""
    return number.tangent if is_dual(number) else number


@dataclass(frozen=True)
class Fragment(Struct):
    """A warp's rows of a matrix in its storage type: the form in which a matmul takes its left operand."""

    element: Element
    words: tuple[tuple[Value, ...], ...]  # for each 8 rows, two registers for each step of depth

    @property
    def rows(self) -> int:
        return 8 * len(self.words)

    @property
    def columns(self) -> int:
        return len(self.words[0]) // 2 * self.element.depth

    def step(self, row: int, step: int) -> list[Value]:
        """The four registers that hold one step of depth of the 16 rows from `row` on."""
        return [self.words[row // 8 + half][2 * step + side] for side in range(2) for half in range(2)]

    def widened(self) -> Tile:
        return Tile(tuple(tuple(self.element.widened(row)) for row in self.words))


@dataclass(frozen=True)
class PredicateMask(Struct):
    """A condition for each element of a tile."""

    words: tuple[Value, ...]

    def keep(self, tile: Tile, fill: Any = 0.0) -> Tile:
        """Puts `fill` where the condition fails. ptxas turns a word into predicates eight at a time."""
        values, kept = [*chain(*tile.values)], []
        test = "and.b32 bit, ${0}, {1}; setp.eq.s32 fails, bit, 0; selp.f{4} ${2}, ${3}, ${2}, fails;"
        fill, bits = cast(fill, tile.precision), tile.precision.bitwidth
        for word, start in zip(self.words, range(0, len(values), 16), strict=True):
            own = values[start : start + 16]
            tests = "\n".join(test.format(len(own), 1 << n, n, len(own) + 1, bits) for n in range(len(own)))
            kept += ptx(f"{{ .reg .b32 bit; .reg .pred fails; {tests} }}", word, fill, updated=own, pure=True)
        width = len(tile.values[0])
        return Tile(tuple(tuple(kept[start : start + width]) for start in range(0, len(kept), width)))


def _bits_before(limit: Value) -> Value:
    """A bit for each of a lane's 16 columns in a span, set if it is less than `limit` past the lane's first."""
    limit = select(limit < 0, 0, select(limit > SPAN, SPAN, limit))
    return (i32(1) << limit // 8 * 2 + select(limit % 8 > 2, 2, limit % 8)) - 1


def _across_row(function: Callable[[Value, Value], Value], value: Value) -> Value:
    for distance in (1, 2):
        value = function(value, from_partner(value, distance))
    return value


def _instruction(text: str) -> Callable[..., Value]:
    return lambda first, *others: ptx(text % first.type.bitwidth, first, *others, outputs=[first.type], pure=True)[0]


_maximum = _instruction("max.f%d $0, $1, $2;")


def _exp2(x: Value) -> Value:
    """2**x for x under 1024, with subnormals as zero. The library's float64 routine branches, which stalls matmuls."""
    if x.type == F32:
        return _instruction("ex2.approx.ftz.f%d $0, $1;")(x)
    rounded = x + _ROUNDER
    fraction, power = x - (rounded - _ROUNDER), reinterpret(reinterpret(rounded, I64) + 1023 << 52, F64)
    series = reduce(lambda total, term: total * fraction + term, _EXP2_TERMS[-2::-1], cast(_EXP2_TERMS[-1], F64))
    return select(x < -1022, 0, series * power)


def broadcast(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies a function of values to tiles and to anything else, which all elements share.

    A function that returns a tuple gives a tuple of tiles.
    """
    tiles = [operand.values for operand in operands if isinstance(operand, Tile)]

    def pick(operand: Any, r: int, c: int) -> Any:
        if not isinstance(operand, Tile):
            return operand
        row = operand.values[r % len(operand.values)]
        return row[c % len(row)]

    rows, columns = max(map(len, tiles)), max(len(tile[0]) for tile in tiles)
    results = [[function(*(pick(each, r, c) for each in operands)) for c in range(columns)] for r in range(rows)]
    if isinstance(results[0][0], Fields):
        members = zip(*(zip(*row, strict=True) for row in results), strict=True)
        return tuple(map(Tile, members))
    return Tile(tuple(map(tuple, results)))


def _elementwise(function: Callable[..., Value]) -> Any:
    def on_tiles(*operands: Any) -> Tile:
        precision = F64 if any(isinstance(each, Tile) and each.is_float64 for each in operands) else F32
        return broadcast(function, *(each if isinstance(each, Tile) else cast(each, precision) for each in operands))

    return intrinsic(on_tiles)


maximum = _elementwise(_maximum)
absolute = _elementwise(_instruction("abs.f%d $0, $1;"))
multiply_add = _elementwise(_instruction("fma.rn.f%d $0, $1, $2, $3;"))
where = _elementwise(select)


@intrinsic
def exp2(x: Any) -> Any:
    power = broadcast(_exp2, value_of(x))
    return Dual(power, power * (x.tangent * math.log(2))) if is_dual(x) else power


@intrinsic
def apply(function: Any, *operands: Any) -> Any:
    """Calls a scalar function, which Numba compiles, on each element. Repeated arguments share one call."""
    return broadcast(cache(partial(scalar, function)), *operands)


@intrinsic
def zeros(rows: int, columns: int, element: Element = FLOAT32) -> Any:
    """A tile of zeros, in the type in which such elements are summed."""
    tile = Tile(((cast(0, element.sum_type),) * (columns // 4),) * (rows // 8))
    return Dual(tile, tile) if element.is_dual else tile


@intrinsic
def zero_sums(tile: Any) -> Any:
    """Zeros for the sums of a tile's rows."""
    return Dual(tile.per_row(0), tile.per_row(0)) if is_dual(tile) else tile.per_row(0)
