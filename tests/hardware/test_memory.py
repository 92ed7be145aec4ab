"""Wide accesses to global memory, and what a thread knows of itself."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda

from fa_numba.hardware.clock import clocks
from fa_numba.hardware.gmem import dot_of_words, load_chunk, store_column_vector, store_four_zeros
from fa_numba.hardware.warps import elected, sum_over_lanes, warp_number
from fa_numba.runtime.program import Kernel
from tests.hardware.scaffold import BFLOAT16, ELEMENTS, FLOAT16, get, launch, small_integers

THREADS = np.arange(64)
HALVES = {element: small_integers((2, 64, 8), element) for element in ELEMENTS}
VECTOR = np.arange(32, dtype=np.float32) + 0.5


def build_accesses():
    @cuda.jit
    def accesses(halves, brains, vector, words, dots, zeroed, column, numbers):
        t = cuda.threadIdx.x
        words[t, 0], words[t, 1], words[t, 2], words[t, 3] = load_chunk(halves, (0, t, 0), t % 3 > 0)
        on = t >= 0
        dots[0, t] = dot_of_words(load_chunk(halves, (0, t), on), load_chunk(halves, (1, t), on), FLOAT16)
        dots[1, t] = dot_of_words(load_chunk(brains, (0, t), on), load_chunk(brains, (1, t), on), BFLOAT16)
        dots[2, t], dots[3, t] = sum_over_lanes(dots[0, t], 8), sum_over_lanes(dots[0, t], 32)
        store_four_zeros(zeroed, (t, 4))
        store_column_vector(column, (1, 3), get(vector, 0, 16, 4), 16 * warp_number(), 27)
        numbers[0, t], numbers[1, t] = warp_number(), elected()

    return Kernel(accesses, len(THREADS))


@pytest.fixture
def after(bench):
    arrays = {
        "words": np.ones((64, 4), np.int32),
        "dots": np.zeros((4, 64), np.float32),
        "zeroed": np.ones((64, 12), np.float32),
        "column": np.zeros((2, 40), np.float32),
        "numbers": np.zeros((2, 64), np.int32),
    }
    tensors = {name: bench.put(array) for name, array in arrays.items()}
    inputs = map(bench.put, (*HALVES.values(), VECTOR[None, :, None].repeat(8, axis=2)))
    launch(bench, build_accesses, *inputs, *tensors.values())
    bench.run()
    return SimpleNamespace(**{name: bench.get(tensor) for name, tensor in tensors.items()})


def test_load_chunk(after):
    expected = np.where(THREADS[:, None] % 3, HALVES["float16"][0], 0)
    np.testing.assert_array_equal(after.words.view(np.float16), expected)


@pytest.mark.parametrize(("index", "element"), list(enumerate(ELEMENTS)))
def test_dot_of_words(after, index, element):
    np.testing.assert_array_equal(after.dots[index], HALVES[element].astype(float).prod(0).sum(1))


@pytest.mark.parametrize(("index", "lanes"), [(2, 8), (3, 32)])
def test_sum_over_lanes(after, index, lanes):
    np.testing.assert_array_equal(after.dots[index], after.dots[0].reshape(-1, lanes).sum(1).repeat(lanes))


def test_store_four_zeros(after):
    assert (after.zeroed == np.repeat([1, 0, 1], 4)).all()


def test_store_column_vector(after):
    expected = np.zeros((2, 40))
    expected[1, 3:30] = VECTOR[:27]
    np.testing.assert_array_equal(after.column, expected)


def test_warp_number(after):
    np.testing.assert_array_equal(after.numbers[0], THREADS // 32)


def test_one_lane_of_each_warp_is_elected(after):
    assert after.numbers[1].reshape(2, 32).sum(1).tolist() == [1, 1]


def build_clocks():
    @cuda.jit
    def read_clocks(readings):
        readings[0], readings[1] = clocks()

    return Kernel(read_clocks, 32)


def test_both_clocks_run(bench):
    readings = bench.blank((2,), np.int32)
    launch(bench, build_clocks, readings)
    first = bench.run().get(readings)
    time.sleep(0.01)
    assert (bench.run().get(readings) != first).all()
