"""mma and wgmma, with fragments placed one element at a time by the formulas of the PTX manual."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from tests.interpreter.harness import launch, load_rows, registers, run, store_rows, tensor_map
from tools.ptx_interpreter import InterpretedDevice

DTYPES = {"f16": np.float16, "bf16": bfloat16, "tf32": np.float32, "f64": np.float64, "f32": np.float32}


def small_integers(seed, *shape):
    """Their products and sums are exact in every format."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(float)


def fragments(matrix, place, count, dtype, threads=32):
    """[register, thread], packed. `place(g, t, i)` is the position of element i of thread 4g + t within a warp's."""
    rows, columns = place(*np.divmod(np.arange(threads) % 32, 4), np.arange(count)[:, None])
    elements = matrix[rows + np.arange(threads) // 32 * 16, columns].astype(dtype)
    return elements.reshape(-1, 2, threads).swapaxes(1, 2).copy() if elements.itemsize == 2 else elements


def accumulator(g, t, i):
    """Also A of 16 bits."""
    return g + 8 * (i // 2 % 2), 2 * t + i % 2 + 8 * (i // 4)


@pytest.mark.parametrize(
    ("kind", "m", "k"),
    [("f16", 16, 16), ("bf16", 16, 16), ("f16", 16, 8), ("tf32", 16, 8), ("tf32", 16, 4), ("f64", 8, 4)]
    + [("f64", 16, k) for k in (4, 8, 16)],
)
def test_mma(kind, m, k):
    a, b, c = small_integers(0, m, k), small_integers(1, k, 8), small_integers(2, m, 8)
    narrow, result = "16" in kind, "f64" if kind == "f64" else "f32"
    place_a = accumulator if narrow else lambda g, t, i: (g + 8 * (i % 2), t + 4 * (i // 2))
    place_b = (lambda g, t, i: (2 * t + i % 2 + 8 * (i // 2), g)) if narrow else lambda g, t, i: (t + 4 * i, g)
    arrays = [
        fragments(a, place_a, m * k // 32, DTYPES[kind]),
        fragments(b, place_b, k // 4, DTYPES[kind]),
        fragments(c, accumulator, m // 4, DTYPES[result]),
    ]
    size, body, vectors = 8 if kind == "f64" else 4, "", []
    for index, (letter, array) in enumerate(zip("xyz", arrays, strict=True)):
        body += f".reg .b{8 * size} {letter}<8>; mad.wide.u32 d0, t, {size}, a{index};"
        body += "".join(f"ld.b{8 * size} {letter}{i}, [d0+{32 * size * i}];" for i in range(len(array)))
        vectors.append(registers(0, len(array)).replace("r", letter))
    body += f"mma.sync.aligned.m{m}n8k{k}.row.col.{result}.{kind}.{kind}.{result} {vectors[2]}, {', '.join(vectors)};"
    body += "".join(f"st.b{8 * size} [d0+{32 * size * i}], z{i};" for i in range(m // 4))
    assert_array_equal(run(body, *arrays)[2], fragments(a @ b + c, accumulator, m // 4, DTYPES[result]))


@pytest.mark.parametrize(
    ("kind", "n", "a_form", "b_transposed"),
    [
        ("bf16", 8, "rows", False),
        ("f16", 80, "columns", False),
        ("f16", 96, "registers", True),
        ("bf16", 256, "registers", False),
        ("bf16", 128, "columns", True),
    ],
)
def test_wgmma_on_tiles_that_tensor_copies_bring(kind, n, a_form, b_transposed):
    a, b, device = small_integers(0, 64, 64), small_integers(1, 64, n), InterpretedDevice()
    stored_a = device.upload((a.T if a_form == "columns" else a).astype(DTYPES[kind]))
    stored_b = device.upload((b if b_transposed else b.T).astype(DTYPES[kind]))
    panels, b_rows = (-(-n // 64), 64) if b_transposed else (1, n)
    copy = "@first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    body = f"""
        @first mbarrier.init.shared.b64 [base+65000], 1; bar.sync 0; add.u64 d2, maps, 128;
        @first mbarrier.arrive.expect_tx.shared.b64 _, [base+65000], {8192 + 128 * panels * b_rows};
        {copy} [base], [maps, {{0, 0}}], [base+65000];
        {"".join(f"{copy} [base+{8192 * (i + 1)}], [d2, {{{64 * i}, 0}}], [base+65000];" for i in range(panels))}
        mbarrier.try_wait.parity.shared.b64 p0, [base+65000], 0;
        {load_rows(0, 128, 16, 128)} cvt.u64.u32 d2, base; shr.u64 d2, d2, 4; wgmma.fence.sync.aligned;
    """
    constant = 1 << 62 | 1024 // 16 << 32 | 8192 // 16 << 16
    for step in range(4):
        left, flag = (
            (registers(128 + 4 * step, 4), "") if a_form == "registers" else ("d0", f"{a_form == 'columns':d},")
        )
        body += f"""
            add.u64 d0, d2, {constant + step * (128 if a_form == "columns" else 2)};
            add.u64 d1, d2, {constant + 512 + step * (128 if b_transposed else 2)};
            wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind}
                {registers(0, n // 2)}, {left}, d1, {step > 0:d}, 1, -1, {flag} {b_transposed:d};
        """
    body += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" + store_rows(1, 0, n // 2, 128)
    held, out = device.upload(fragments(a, accumulator, 32, DTYPES[kind], 128)), device.empty((n // 2, 128), "f4")[0]
    launch(device, body, held, out, maps=[tensor_map(stored_a, 64, 64), tensor_map(stored_b, b_rows, 64)], threads=128)
    assert_array_equal(out.host, fragments(-a @ b, accumulator, n // 2, np.float32, 128))
