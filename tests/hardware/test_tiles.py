"""Register tiles. One kernel evaluates every expression in the table, and each has its own test."""

import numpy as np
import pytest
from numba import cuda

from fa_numba.dsl.numbers import inline
from fa_numba.dsl.structs import intrinsic
from fa_numba.dsl.values import f32
from fa_numba.hardware.elements import Element
from fa_numba.hardware.tiles import Tile, absolute, apply, broadcast, exp2, maximum, where, zeros
from fa_numba.runtime.program import Kernel
from tests.hardware.scaffold import ELEMENTS, get, launch, put

ROWS, COLUMNS = 32, 24  # two bands, and more flags than one word holds
ROW, COLUMN = np.indices((ROWS, COLUMNS))


@inline
def sum_and_difference(x, y):
    return x + y, x - y


def column(vector):
    return np.broadcast_to(vector[:, None], (ROWS, 8))


def by_lane(fold, x):
    """Each lane of a row has two columns in every eight."""
    return fold(x.reshape(ROWS, -1, 4, 2), axis=(1, 3)).repeat(2, axis=1)


def spread(a, value):
    return zeros(a.rows, a.columns) + value


def rounding(element):
    stored = Element(element)
    return lambda a, b: b.rounded(stored).widened(), lambda a, b: b.astype(ELEMENTS[element]).astype(np.float32)


def both(expression):
    return expression, expression


# On tiles, and in NumPy. `a` holds small integers, so that sums in any order and fused products are exact.
EXPRESSIONS = {
    "add": both(lambda a, b: a + b),
    "subtract": both(lambda a, b: a - b),
    "multiply": both(lambda a, b: a * b),
    "with numbers": both(lambda a, b: (3 - a) * 2 + 0.5 * (1 + a) - 4),
    "column vector": (lambda a, b: b - a.row_max(), lambda a, b: b - a.max(1, keepdims=True)),
    "row vector": (lambda a, b: a * Tile.column_numbers(0, COLUMNS), lambda a, b: a * COLUMN),
    "row numbers": (lambda a, b: spread(a, a.numbered_rows(48)), lambda a, b: ROW + 48),
    "column numbers": (lambda a, b: spread(a, Tile.column_numbers(80, COLUMNS)), lambda a, b: COLUMN + 80),
    "without eights": (lambda a, b: a.upper_left_quarters(), lambda a, b: a[ROW & ~8, COLUMN & ~8]),
    "per row": (lambda a, b: a.per_row(7), lambda a, b: column(np.full(ROWS, 7))),
    "maximum": (maximum, np.fmax),
    "absolute": (lambda a, b: absolute(b), lambda a, b: abs(b)),
    "exp2": (lambda a, b: exp2(a * 0.125), lambda a, b: np.exp2(a / 8.0)),
    "where less": (lambda a, b: where(a < b, a, 9), lambda a, b: np.where(a < b, a, 9)),
    "where greater": (lambda a, b: where(b > 1, -2, b), lambda a, b: np.where(b > 1, -2, b)),
    "lane max": (lambda a, b: b.lane_max(), lambda a, b: by_lane(np.nanmax, b)),
    "lane sum": (lambda a, b: a.lane_sum(), lambda a, b: by_lane(np.sum, a)),
    "row max": (lambda a, b: b.row_max(), lambda a, b: column(np.nanmax(b, 1))),
    "row sum": (lambda a, b: a.row_sum(), lambda a, b: column(a.sum(1))),
    "any, of one": (lambda a, b: spread(a, f32((a > 99).any())), lambda a, b: np.ones_like(a)),
    "any, of none": (lambda a, b: spread(a, f32((a > 100).any())), lambda a, b: np.zeros_like(a)),
    "flags": (lambda a, b: (a > 0).as_predicates().keep(b, -5), lambda a, b: np.where(a > 0, b, -5)),
    "float16": rounding("float16"),
    "bfloat16": rounding("bfloat16"),
    "accumulators": (
        lambda a, b: Tile.from_accumulators(a.accumulators(1), a.accumulators(0)),
        lambda a, b: a[ROW[:, 0] ^ 16],
    ),
    "broadcast": (lambda a, b: broadcast(lambda x, y, z: x * y + z, a, a, 2.0), lambda a, b: a * a + 2),
    "apply": (lambda a, b: apply(sum_and_difference, b, a.row_sum())[1], lambda a, b: b - a.sum(1, keepdims=True)),
}


@intrinsic
def evaluate_all(results, a, b):
    for index, (expression, _) in enumerate(EXPRESSIONS.values()):
        put(results, index, expression(a, b))


def build_expressions():
    @cuda.jit
    def expressions(operands, results):
        evaluate_all(results, get(operands, 0, ROWS, COLUMNS), get(operands, 1, ROWS, COLUMNS))

    return Kernel(expressions, 32)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expression(bench, name):
    rng = np.random.default_rng(0)
    a, b = np.float32([rng.integers(-40, 40, ROW.shape), 20 * rng.standard_normal(ROW.shape)])
    a[29, 21] = 100
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8]
    b[3, :9] = [np.nan, np.inf, -np.inf, 70000, 1e-7, *ties]
    results = bench.blank((len(EXPRESSIONS), ROWS, COLUMNS), np.float32)
    launch(bench, build_expressions, bench.put(np.stack([a, b])), results)
    with np.errstate(all="ignore"):
        expected = EXPRESSIONS[name][1](a, b)
    result = bench.run().get(results)[list(EXPRESSIONS).index(name), :, : expected.shape[1]]
    np.testing.assert_allclose(result, expected, rtol=2**-21 if name == "exp2" else 0)  # ex2.approx: two last places


def build_outside():
    @cuda.jit
    def outside(tiles, starts, stops, first_column):
        block = cuda.blockIdx.x
        start, stop = get(starts, block, 16, 4), get(stops, block, 16, 4)
        put(tiles, block, get(tiles, block, 16, 80).fill_outside(start, stop, first_column, -1.0))

    return Kernel(outside, 32)


@pytest.mark.parametrize("first_column", [0, 4000])
def test_outside(bench, first_column):
    """Each limit falls on every column, and on either side of the tile."""
    rng, limits = np.random.default_rng(0), np.r_[-(2**20), -7:87, 2**20]
    open_side = np.full(len(limits), 2**22)
    starts, stops = (
        (np.r_[side].reshape(-1, 16, 1) + first_column).repeat(8, axis=2).astype(np.float32)
        for side in ((limits, -open_side, limits), (open_side, limits, rng.permutation(limits)))
    )
    values, columns = rng.random((len(starts), 16, 80), np.float32), np.arange(80) + first_column
    tiles = bench.put(values)
    launch(bench, build_outside, tiles, bench.put(starts), bench.put(stops), first_column, blocks=len(values))
    inside = (starts[..., :1] <= columns) & (columns < stops[..., :1])
    np.testing.assert_array_equal(bench.run().get(tiles), np.where(inside, values, -1))
