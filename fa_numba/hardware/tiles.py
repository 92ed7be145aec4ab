"""Register tiles: a warp's rows of a matrix, spread over its lanes as tensor cores leave them.

Lane l holds the rows `l // 4 + 8 * r` and, in each, the columns `8 * (c // 2) + 2 * (l % 4) + c % 2`. Arithmetic
broadcasts as in NumPy, so a tile with one value a row is a column vector.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import chain
from typing import Any

from fa_numba.dsl.structs import Fields, Struct, intrinsic, scalar
from fa_numba.dsl.values import F32, F64, I32, I64, Value, cast, i32, precision_of, ptx, reinterpret, select
from fa_numba.hardware.warps import from_partner, lane

PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
_CHAINS = 4  # a reduction runs this many independent chains, so that it does not wait on each result
_ROUNDER = 1.5 * 2**52  # adding it to a float64 leaves the nearest integer in the low bits
_EXP2_TERMS = [math.log(2) ** power / math.factorial(power) for power in range(13)]  # Taylor's; enough up to 1/2


def _lifted(function: Callable[[Any, Any], Any], *, swap: bool = False) -> Callable[[Tile, Any], Tile]:
    def method(self: Tile, other: Any) -> Tile:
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
        """That of the numbers which meet this tile."""
        return F64 if self.is_float64 else F32

    def accumulators(self, band: int = 0) -> list[Value]:
        """A band of 16 rows in the order of a matmul's result registers."""
        upper, lower = self.values[2 * band : 2 * band + 2]
        return [value for c in range(0, len(upper), 2) for value in (*upper[c : c + 2], *lower[c : c + 2])]

    @staticmethod
    def from_accumulators(*bands: Sequence[Value]) -> Tile:
        rows = ([value for i, value in enumerate(band) if i // 2 % 2 == half] for band in bands for half in range(2))
        return Tile(tuple(map(tuple, rows)))

    @staticmethod
    def row_numbers(first: Any, rows: int) -> Tile:
        """`first` is a multiple of 16, and saying so lets the compiler share work between neighbours."""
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

    def without_eights(self) -> Tile:
        """In each 16 x 16 block, the upper left quarter in place of the other three."""
        return Tile(
            tuple(tuple(self.values[r & ~1][c & ~2] for c in range(len(row))) for r, row in enumerate(self.values))
        )

    def per_row(self, number: Any) -> Tile:
        """A column vector of one number."""
        return Tile(((cast(number, self.precision),),) * len(self.values))

    def _fold(self, function: Callable[[Value, Value], Value]) -> Tile:
        def fold(row: Sequence[Value]) -> Value:
            return reduce(function, [reduce(function, row[first::_CHAINS]) for first in range(min(_CHAINS, len(row)))])

        return Tile(tuple((fold(row),) for row in self.values))

    def lane_max(self) -> Tile:
        """Of the columns that this lane holds. NaN is passed over."""
        return self._fold(_maximum)

    def lane_sum(self) -> Tile:
        return self._fold(operator.add)

    def row_max(self) -> Tile:
        return broadcast(lambda value: _across_row(_maximum, value), self.lane_max())

    def row_sum(self) -> Tile:
        return broadcast(lambda value: _across_row(operator.add, value), self.lane_sum())

    def any(self) -> Any:
        """Whether a tile of conditions holds anywhere in the warp."""
        own = i32(reduce(operator.or_, chain(*self.values)))
        vote = "{ .reg .pred p; setp.ne.s32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.s32 $0, 1, 0, p; }"
        return ptx(vote, own, outputs=[I32])[0] > 0

    def as_predicates(self) -> PredicateMask:
        """Pack a tile of conditions into bits, here and now: the compiler would put that off until they are used."""
        bits = [select(value, i32(1 << index % 16), 0) for index, value in enumerate(chain(*self.values))]
        words = [reduce(operator.or_, bits[start : start + 16]) for start in range(0, len(bits), 16)]
        return PredicateMask(tuple(ptx("", updated=words)))

    def rounded(self, element: str) -> Fragment:
        convert = f"cvt.rn.{PTX_TYPES[element]}x2.f32 $0, $2, $1;"
        pairs = (zip(row[::2], row[1::2], strict=True) for row in self.values)
        words = (tuple(ptx(convert, *pair, outputs=[I32], pure=True)[0] for pair in row) for row in pairs)
        return Fragment(element, tuple(words))

    def fill_outside(self, start: Tile, stop: Tile, first_column: Any, fill: Any) -> Tile:
        """`fill` in each row's columns before `start` and from `stop` on, counting from `first_column`."""
        origin = i32(first_column) + lane() % 4 * 2

        def masked(row: tuple[Value, ...], begin: Value, end: Value) -> tuple[Value, ...]:
            spans = [origin + column for column in range(0, self.columns, 64)]
            words = (_bits_before(end - span) & (_bits_before(begin - span) ^ -1) for span in spans)
            return PredicateMask(tuple(words)).keep(Tile((row,)), fill).values[0]

        limits = zip(self.values, start.values, stop.values, strict=True)
        return Tile(tuple(masked(row, i32(begin), i32(end)) for row, (begin,), (end,) in limits))


@dataclass(frozen=True)
class Fragment(Struct):
    """A tile of 16-bit numbers, two columns to a register: the form in which a matmul takes its left operand."""

    element: str
    words: tuple[tuple[Value, ...], ...]

    @property
    def columns(self) -> int:
        return 8 * len(self.words[0])

    def square(self, column: int, band: int = 0) -> list[Value]:
        """The four registers of the 16 x 16 block that starts at `column`."""
        return [self.words[2 * band + half][column // 8 + side] for side in range(2) for half in range(2)]

    def widened(self) -> Tile:
        return Tile(tuple(tuple(value for word in row for value in unpacked(word, self.element)) for row in self.words))


@dataclass(frozen=True)
class PredicateMask(Struct):
    """A condition for each element of a tile."""

    words: tuple[Value, ...]

    def keep(self, tile: Tile, fill: Any = 0.0) -> Tile:
        """`fill` where the condition fails. ptxas turns a word into predicates eight at a time."""
        values, kept = [*chain(*tile.values)], []
        test = "and.b32 bit, ${0}, {1}; setp.eq.s32 fails, bit, 0; selp.f{4} ${2}, ${3}, ${2}, fails;"
        fill, bits = cast(fill, tile.precision), tile.precision.bitwidth
        for word, start in zip(self.words, range(0, len(values), 16), strict=True):
            own = values[start : start + 16]
            tests = "\n".join(test.format(len(own), 1 << n, n, len(own) + 1, bits) for n in range(len(own)))
            kept += ptx(f"{{ .reg .b32 bit; .reg .pred fails; {tests} }}", word, fill, updated=own, pure=True)
        width = len(tile.values[0])
        return Tile(tuple(tuple(kept[start : start + width]) for start in range(0, len(kept), width)))


def unpacked(word: Value, element: str) -> list[Value]:
    """The two 16-bit numbers of a register, as float32."""
    if element == "bfloat16":
        return [reinterpret(word << 16, F32), reinterpret(word & -(1 << 16), F32)]
    convert = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return ptx(convert, word, outputs=[F32, F32], pure=True)


def _bits_before(limit: Value) -> Value:
    """Of a lane's 16 columns in a span of 64, a bit for each that is under `limit` past its first."""
    limit = select(limit < 0, 0, select(limit > 64, 64, limit))
    return (i32(1) << limit // 8 * 2 + select(limit % 8 > 2, 2, limit % 8)) - 1


def _across_row(function: Callable[[Value, Value], Value], value: Value) -> Value:
    for distance in (1, 2):
        value = function(value, from_partner(value, distance))
    return value


def _instruction(text: str) -> Callable[..., Value]:
    return lambda first, *others: ptx(text % first.type.bitwidth, first, *others, outputs=[first.type], pure=True)[0]


_maximum = _instruction("max.f%d $0, $1, $2;")


def _exp2(x: Value) -> Value:
    """For x under 1024. Subnormal results are zero. The library's float64 routine branches, which stalls matmuls."""
    if x.type == F32:
        return _instruction("ex2.approx.ftz.f%d $0, $1;")(x)
    rounded = x + _ROUNDER
    fraction, power = x - (rounded - _ROUNDER), reinterpret(reinterpret(rounded, I64) + 1023 << 52, F64)
    series = reduce(lambda total, term: total * fraction + term, _EXP2_TERMS[-2::-1], cast(_EXP2_TERMS[-1], F64))
    return select(x < -1022, 0, series * power)


def broadcast(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a function of values to tiles and to anything else, which all elements share.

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
exp2 = _elementwise(_exp2)
where = _elementwise(select)


@intrinsic
def apply(function: Any, *operands: Any) -> Any:
    """Call a scalar function, which Numba compiles, on each element. Repeated arguments share one call."""
    return broadcast(cache(partial(scalar, function)), *operands)


@intrinsic
def zeros(rows: int, columns: int, element: str = "float32") -> Tile:
    """To hold sums of such elements."""
    return Tile(((cast(0, precision_of(element)),) * (columns // 4),) * (rows // 8))
