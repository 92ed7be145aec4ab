"""Rows past a sequence's end read no list of tiles, and stay inside the arrays of statistics.

Whole calls cannot show either: the spare lists are empty, and those rows' statistics reach no result.
"""

import numpy as np
from numba import cuda

from fa_numba.algorithm.params import Statistics
from fa_numba.algorithm.sequences import head_of
from fa_numba.algorithm.statistics import statistics_of
from fa_numba.algorithm.tile_ranges import tile_range_of
from fa_numba.backends.planning.kernel_params import problem_shape_of
from fa_numba.runtime.program import Kernel
from tests.backends.test_helpers import problem_of
from tests.hardware.scaffold import launch
from tests.runtime.bench import Bench, device  # noqa: F401

TOKENS, ROWS = 16, 32


def build():
    @cuda.jit
    def read_rows(shape, sparse_tiles, statistics, found):
        head, row = head_of(shape, 0, 0), cuda.threadIdx.x
        found[0, row] = tile_range_of(sparse_tiles, head, head.queries, head.window, row, 8, 8).steps
        found[1, row], found[2, row] = statistics_of(statistics, shape, head, row)

    return Kernel(read_rows, ROWS)


def test_rows_from_the_end_on(device):  # noqa: F811
    """The arrays are views, and what follows them differs from their last entries."""
    bench, rows = Bench(device), np.arange(ROWS)
    lists = bench.put(np.ones((1, 1, ROWS // 8, 2), np.int32)).slice(2, 0, TOKENS // 8)
    lse, delta = (bench.put(np.float32([[sign * rows]])).slice(2, 0, TOKENS) for sign in (1, -1))
    found, shape = bench.blank((3, ROWS), np.float32), problem_shape_of(problem_of(1, 1, TOKENS, TOKENS))
    launch(bench, build, shape, lists, Statistics(lse, delta, 8), found)
    last = np.minimum(rows, TOKENS - 1)
    np.testing.assert_array_equal(bench.run().get(found), [rows < TOKENS, last, -last])
