"""Each form of operand that Hopper's matmul takes. Every size but 64 reaches into a second panel."""

import numpy as np
import pytest
from numba import cuda

from fa_numba.hardware.pipeline import Layout, SharedMemory
from fa_numba.hardware.smem import SharedTile
from fa_numba.hardware.wgmma import matmul
from fa_numba.runtime.program import Kernel
from fa_numba.runtime.tensor import TensorMap
from tests.hardware.scaffold import launch, put, small_integers

SHAPES = ((64, 96), (96, 64), (64, 80), (80, 64), (80, 96))
PRODUCTS = {
    "shared @ transposed": lambda a, b, c, d, e: a @ e.T,
    "transposed @ transposed": lambda a, b, c, d, e: b.T @ e.T,
    "registers @ transposed": lambda a, b, c, d, e: a @ e.T,
    "shared @ shared": lambda a, b, c, d, e: c @ e,
    "transposed @ shared": lambda a, b, c, d, e: d.T @ e,
    "registers @ shared, plus": lambda a, b, c, d, e: c @ e + d.T @ e,
}


def build_products(element):
    memory = SharedMemory()
    layout = Layout(tuple(memory.ring(SharedTile.of(element, *shape), 1, 1) for shape in SHAPES))

    @cuda.jit
    def products(maps, results):
        ring_a, ring_b, ring_c, ring_d, ring_e = layout.open()
        if cuda.threadIdx.x == 128:
            ring_a.claim().load(maps[0], (0, 0))
            ring_b.claim().load(maps[1], (0, 0))
            ring_c.claim().load(maps[2], (0, 0))
            ring_d.claim().load(maps[3], (0, 0))
            ring_e.claim().load(maps[4], (0, 0))
        elif cuda.threadIdx.x < 128:
            a, b, c = ring_a.acquire().tile, ring_b.acquire().tile, ring_c.acquire().tile
            d, e = ring_d.acquire().tile, ring_e.acquire().tile
            first, second = matmul(a, e.T), matmul(b.T, e.T)
            put(results, 0, first.wait(newer=1))
            put(results, 1, second.wait())
            put(results, 2, matmul(a.read(96), e.T).wait())
            put(results, 3, matmul(c, e).wait())
            total = matmul(d.T, e).wait()
            put(results, 4, total)
            put(results, 5, matmul(c.read(80), e, plus=total).wait())

    return Kernel(products, 160, memory.nbytes)


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("element", ["bfloat16", pytest.param("float16", marks=pytest.mark.wide)])
def test_product(bench, element, name):
    operands = [small_integers(shape, element, seed) for seed, shape in enumerate(SHAPES)]
    maps = tuple(TensorMap(bench.put(x), (len(x), 64)) for x in operands)
    results = bench.blank((len(PRODUCTS), 64, 96), np.float32)
    launch(bench, build_products, maps, results, settings=(element,))
    expected = PRODUCTS[name](*(x.astype(float) for x in operands))
    result = bench.run().get(results)[list(PRODUCTS).index(name)]
    np.testing.assert_array_equal(result[:, : expected.shape[1]], expected)
