"""The backward kernel for a few queries."""

import ml_dtypes
import numpy as np
import pytest

import fa_numba
from tests.accuracy import standards
from tests.cards import CARDS
from tests.cases import Case, assert_same_bits, cases, forward_only, int32, normal, viewed
from tests.kernels import compiled_kernels
from tests.targets import Gpu, Interpreted

pytestmark = [pytest.mark.any_backend, pytest.mark.only_on("interpreted", "gpu")]

SPLIT = Case(5, 530, heads=2, kv_heads=1)
WHOLE = Case(2, 70, batch=8, heads=8, kv_heads=2)
MANY = Case(64, 2048, heads=1)
PADDED = SPLIT.but(batch=4, features="sinks padded")


def takes_it(target, case):
    plan = fa_numba.explain(**target.arguments(**forward_only(case.inputs())))
    return plan.backward.kernel == "few_queries"


@pytest.mark.quick
def test_rule(target):
    assert all(takes_it(target, case) for case in (SPLIT, WHOLE, PADDED, MANY, SPLIT.but(n_q=32, d=256)))
    others = [
        SPLIT.but(n_k=255),
        MANY.but(n_k=2047),
        WHOLE.but(batch=7),
        SPLIT.but(n_q=13, heads=5),
        SPLIT.but(d_v=264),
    ]
    others += [
        SPLIT.but(dtype="float32", n_q=17),
        *(SPLIT.but(features=each) for each in ("packed", "mask", "dropout")),
    ]
    assert not any(takes_it(target, case) for case in others)


@cases(
    SPLIT,
    SPLIT.but(n_q=1, n_k=256, d=20, d_v=5, layout="bhsd"),
    SPLIT.but(n_q=8, window=(70, 1)),
    SPLIT.but(causal=True, align="top_left"),
    WHOLE,
    WHOLE.but(n_q=4, n_k=3, causal=True),
    PADDED,
    WHOLE.but(n_q=33, kv_heads=8, n_k=140, causal=True),
    SPLIT.but(dtype="float32", d=20),
    wide=[
        PADDED.but(dtype="float32", n_q=11, d=96, d_v=20),
        WHOLE.but(dtype="float32", d=256, causal=True),
        SPLIT.but(heads=3, scale=-0.3),
        SPLIT.but(n_q=27, heads=1, d=192, d_v=128, dtype="bfloat16", causal=True),
        *(
            Case(n_q, 2100, batch=3, heads=4, kv_heads=2, d=d, dtype="bfloat16", causal=d == 128)
            for n_q in (7, 16, 31)
            for d in (64, 96, 128, 192, 256)
        ),
    ],
)
def test_results(target, case):
    assert takes_it(target, case)
    target.check(**case.inputs())


def test_results_repeat(target):
    assert_same_bits(target.results(**SPLIT.inputs()), target.results(**SPLIT.inputs()))


@pytest.mark.parametrize("view", ["shifted by 1", "rows 8 wider", "outer axes reversed"])
def test_views(target, view):
    inputs = SPLIT.inputs()
    results = target.results(**{name: viewed(value, view) for name, value in inputs.items()})
    assert_same_bits(results, target.check(**inputs))


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_garbage_in_padding(target, garbage):
    inputs = PADDED.inputs() | {"seqlens_q": int32(5, 2, 0, 3), "seqlens_k": int32(9, 530, 200, 0)}
    clean = target.check(**inputs)
    for entry, (n_q, n_k) in enumerate(zip(inputs["seqlens_q"], inputs["seqlens_k"], strict=True)):
        inputs["q"][entry, n_q:] = inputs["dout"][entry, n_q:] = garbage
        inputs["k"][entry, n_k:] = inputs["v"][entry, n_k:] = garbage
    assert_same_bits(target.results(**inputs), clean)


def test_tiles_outside_the_window_are_not_read(target):
    inputs = SPLIT.but(window=(70, 0)).inputs()
    clean = target.check(**inputs)
    inputs["k"][:, :448] = inputs["v"][:, :448] = np.nan
    assert_same_bits(target.results(**inputs), clean)


def test_key_with_scores_of_minus_infinity_is_hidden(target):
    """The tile's spare rows are zeros, whose products with that key are NaN."""
    inputs = SPLIT.inputs()
    inputs["q"][..., 3] = 1 + abs(inputs["q"][..., 3])
    expected = standards(**inputs | {name: inputs[name][:, 1:] for name in "kv"})
    inputs["k"][:, 0, :, 3] = -np.inf
    results = target.results(**inputs)
    expected["dv"].check(results["dv"][:, 1:])
    assert not results["dv"][:, 0].any()


def test_huge_logits(target):
    q, k = (np.full((1, n, 1, 64), 133120, ml_dtypes.bfloat16) for n in (3, 530))
    results = target.results(q, k, k, normal(np.random.default_rng(0), q.shape, q.dtype))
    assert all(np.isfinite(array).all() for array in results.values())


def test_very_negative_logits(target):
    """The zeros that fill the last tile would outweigh every real score."""
    inputs = SPLIT.inputs()
    inputs["q"][..., 0], inputs["k"][..., 0] = 128, -192
    assert target.check(**inputs)["lse"].max() < -3000


def test_random_shapes(target):
    rng = np.random.default_rng(0)
    for seed in range(6):
        n_q, more_keys, batch, kv_heads, group, left = map(int, rng.integers(1, [6, 200, 3, 3, 4, 700]))
        case = Case(n_q, 511 + more_keys, batch=batch, heads=kv_heads * group, kv_heads=kv_heads, seed=seed)
        target.check(**case.but(window=(left, seed % 3)).inputs())


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=getattr(pytest.mark, kind.kind)) for kind in (Interpreted, Gpu)]
)
def test_a_card_without_stmatrix(kind):
    with kind("mma", CARDS["sm_86"]).opened() as target:
        assert takes_it(target, SPLIT) and not takes_it(target, SPLIT.but(d=256))
        target.check(**SPLIT.inputs())


@pytest.mark.interpreted
@pytest.mark.parametrize(("n_q", "d"), [(16, 64), (32, 64), (32, 192)])
def test_nothing_spills(n_q, d):
    (kernel,) = (k for k in compiled_kernels(None, SPLIT.but(n_q=n_q, d=d)) if k.name == "decode_backward")
    assert " 0 bytes spill stores" in kernel.log
