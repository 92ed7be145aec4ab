"""Atomic additions of tiles to a matrix."""

import numpy as np
import pytest
from numba import cuda

from fa_numba.hardware.atomic_add import add_tile
from fa_numba.hardware.warps import warp_number
from fa_numba.runtime.program import Kernel
from tests.hardware.scaffold import get, launch

TILE = np.arange(32 * 16, dtype=np.float32).reshape(32, 16)


def build_additions():
    @cuda.jit
    def additions(source, sums, rows, columns):
        tile, corner = get(source, 0, 16, 16), (16 * warp_number(), 4)
        add_tile(sums, (0,), tile, corner, (rows, columns), False, False)
        add_tile(sums, (1,), tile, corner, (rows, columns), False, True)
        add_tile(sums, (2,), tile, corner, (rows, columns), True, False)
        add_tile(sums, (3,), tile, corner, (rows, columns), True, True)

    return Kernel(additions, 64)


@pytest.mark.parametrize("size", [32, 33], ids=["whole pairs", "odd rows"])
@pytest.mark.parametrize(("rows", "columns"), [(27, 17), (24, 18), (32, 32), (1, 5)])
def test_add_tile(bench, size, rows, columns):
    sums = bench.put(np.ones((4, size, size), np.float32))
    launch(bench, build_additions, bench.put(TILE[None]), sums, rows, columns)
    expected = np.ones((size, size))
    expected[:rows, 4 : min(columns, 20)] += TILE[:rows, : columns - 4]
    np.testing.assert_array_equal(bench.run().get(sums), [expected, expected, expected.T, expected.T])
