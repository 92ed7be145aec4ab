"""Score and mask functions on every back end, against the reference."""

import pytest

from tests.cases import Case, cases


@pytest.fixture(autouse=True)
def _only_portable(target):
    if target.backend != "portable":
        pytest.skip("this back end takes no functions")


@cases(
    Case(150, 200, batch=2, features="t5 documents"),
    Case(100, 140, heads=4, kv_heads=2, features="gated strided", causal=True, dtype="bfloat16"),
    wide=[
        Case(200, 150, batch=2, features="gated strided softcap alibi bias mask block_mask sinks dropout padded dlse"),
        Case(100, 120, batch=3, features="t5 documents packed", window=(70, 30)),
        Case(features="gated documents", dtype="float32", align="top_left"),
        Case(features="gated strided", dtype="float64"),
    ],
)
def test_functions(target, case):
    target.check(**case.inputs())
