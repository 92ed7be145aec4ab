"""Each form of operand that Hopper's matmul takes. Every size but 64 reaches into a second swizzle atom."""

import numpy as np
import pytest
from numba import cuda

from fa_numba.hardware.elements import Element
from fa_numba.hardware.pipeline import PipelineLayout, SharedStorage
from fa_numba.hardware.wgmma import matmul
from fa_numba.runtime.program import Kernel
from fa_numba.runtime.tensor import TensorMap
from tests.hardware.scaffold import launch, put, read_columns, small_integers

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
    memory = PipelineLayout(Element(element))
    storage = SharedStorage(tuple(memory.pipeline(*shape, 1, 1) for shape in SHAPES))

    @cuda.jit
    def products(maps, results):
        smem_a, smem_b, smem_c, smem_d, smem_e = storage.open()
        if cuda.threadIdx.x == 128:
            smem_a.producer_acquire().load(maps[0], (0, 0))
            smem_b.producer_acquire().load(maps[1], (0, 0))
            smem_c.producer_acquire().load(maps[2], (0, 0))
            smem_d.producer_acquire().load(maps[3], (0, 0))
            smem_e.producer_acquire().load(maps[4], (0, 0))
        elif cuda.threadIdx.x < 128:
            a, b, c = smem_a.consumer_wait().tile, smem_b.consumer_wait().tile, smem_c.consumer_wait().tile
            d, e = smem_d.consumer_wait().tile, smem_e.consumer_wait().tile
            first, second = matmul(a, e.T), matmul(b.T, e.T)
            put(results, 0, first.wait(newer=1))
            put(results, 1, second.wait())
            put(results, 2, matmul(read_columns(a, 96), e.T).wait())
            put(results, 3, matmul(c, e).wait())
            total = matmul(d.T, e).wait()
            put(results, 4, total)
            put(results, 5, matmul(read_columns(c, 80), e, plus=total).wait())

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
