"""Every option of `attention_with_kvcache`, against the reference.

A kernel is compiled for each dtype, head size, tile of rows and set of score options, and for pages and for packing.
Lengths, slots, padding, windows, rotary embedding and splits cost nothing, so the cases vary those freely.
"""

import pytest

from tests.cases import cases
from tests.decoding.steps import BFLOAT, PACKED, UNEVEN, Step, check

pytestmark = pytest.mark.any_backend
PIECES = Step(n_q=3, features="slots pads softcap alibi sinks", window=(40, 0))


@cases(
    Step(),
    Step(appended=0, causal=False),
    Step(n_q=5, appended=2, causal=False, layout="bhsd"),
    Step(n_q=2, appended=7, pairs=32),
    Step(levels=(63, 64, 65, 127), features="slots pads", pairs=12, interleaved=False, n_q=4),
    Step(levels=(300, 0, 129), num_splits=3, n_q=8),
    Step(levels=(500, 40), window=(150, 1), causal=False, n_q=3, heads=3, kv_heads=1),
    Step(d=40, d_v=24, num_splits=2),
    Step(page=16, n_q=2, levels=(200, 0, 31), pairs=8),
    Step(page=1, layout="bhsd", num_splits=2),
    Step(page=100, levels=(99, 199, 100), n_q=2),
    PIECES,
    PIECES.but(num_splits=2),
    Step(levels=(2200,), heads=1, kv_heads=1, num_splits=35),
    Step(levels=(150, 3), n_q=7, heads=10, kv_heads=1, num_splits=2),
    UNEVEN,
    UNEVEN.but(page=16, n_q=3),
    UNEVEN.but(features="slots pads", window=(9000, 0)),
    UNEVEN.but(levels=(*range(0, 80, 2), 1500), spare=3000),
    wide=[
        Step(d=59, pairs=8),
        BFLOAT,
        BFLOAT.but(page=16, n_q=4, pairs=64),
        BFLOAT.but(n_q=20, pairs=32),
        BFLOAT.but(d=256, n_q=6),
        BFLOAT.but(d=512, page=16, pairs=64, num_splits=2),
        BFLOAT.but(d=128, dtype="float32"),
    ],
    exhaustive=[
        BFLOAT.but(d=d, d_v=d_v, n_q=n_q, dtype=dtype)
        for d, d_v in ((96, 96), (192, 128), (256, 256))
        for n_q in (1, 8, 32)
        for dtype in ("float16", "float32")
    ],
)
def test_few_queries(target, case):
    check(target, **case.inputs())


@cases(
    PACKED,
    PACKED.but(appended=0, features="slots pads"),
    PACKED.but(pairs=8, layout="bhsd", num_splits=2, n_q=(16, 17, 0, 1)),
    PACKED.but(n_q=(1, 2, 0, 1), causal=False),
    UNEVEN.but(n_q=(1, 9, 0, 70, 1)),
    PACKED.but(page=7, pairs=8),
    wide=[
        Step(n_q=150, features="slots pads", pairs=16),
        Step(n_q=150, page=16),
        PACKED.but(levels=(3000, 2500, 0, 130), n_q=(1, 2100, 0, 3), page=16),
        PACKED.but(features="softcap alibi sinks", window=(50, 0)),
    ],
    exhaustive=[PACKED.but(d=59), Step(n_q=70, dtype="float32", features="pads")],
)
def test_chunked_prefill_and_mixed_batches(target, case):
    check(target, **case.inputs())


@cases(
    Step(dtype="float64", levels=(70, 3), heads=2, kv_heads=1, d=11, d_v=7, page=5, pairs=5),
    wide=[PIECES.but(dtype="float64", pairs=16)],
)
def test_float64(target, case):
    check(target, **case.inputs())
