"""The JVP and the Hessian-vector product of each back end that has them, under the accuracy rule."""

import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest

import fa_numba
from tests.accuracy import assert_meet, tangent_standards
from tests.api.test_offsets import percent, shifted
from tests.cases import EXHAUSTIVE, PAIRWISE, VIEWS, Case, assert_same_bits, cases, int32, viewed
from tests.derivatives.duals import check, dual_inputs, dual_results, split
from tests.targets import HALVES, Interpreted, Target

pytestmark = [
    pytest.mark.any_backend("hopper", "mma"),
    pytest.mark.filterwarnings("ignore:this call runs without tensor cores"),
]

BASE = Case(150, 210, batch=2, heads=4, kv_heads=2, d=40, d_v=24)
EVERYTHING = "gated strided softcap alibi bias mask block_mask sinks dropout padded dlse"
# In the interpreter, each set of options costs half a minute to compile.
seldom_interpreted = pytest.mark.only_on("cpu", "gpu", *["interpreted"] * EXHAUSTIVE)


@seldom_interpreted
@cases(
    *(BASE.but(dtype=dtype, causal=True) for dtype in ("float16", "bfloat16", "float32", "float64")),
    *(BASE.but(features=features, window=(90, 30)) for features in PAIRWISE),
    BASE.but(n_q=1, n_k=300, layout="bhsd", scale=-0.3),
    BASE.but(n_q=300, n_k=3, heads=6, kv_heads=1, causal=True),
    BASE.but(n_q=40, n_k=70, d=512, d_v=300),
    *(BASE.but(features="sinks bias padded dlse", **{size: 0}) for size in ("n_q", "n_k", "batch")),
    wide=[
        BASE.but(dtype="float64", features=EVERYTHING, align="top_left"),
        *(BASE.but(d=d, d_v=d, dtype=dtype) for d, dtype in ((128, "bfloat16"), (256, "float32"), (512, "float64"))),
    ],
)
def test_tangents_are_accurate(target, case):
    needs_order = {"bias", "deterministic"} <= set(case.features.split())
    is_refused = target.backend and (case.dtype not in HALVES or case.d > 128 or needs_order)
    with pytest.raises(ValueError, match="cannot run this call") if is_refused else nullcontext():
        check(target, dual_inputs(case))


def test_large_tangents_of_the_scores_do_not_overflow_float16(target):
    """The last key's weight is 15 times the earlier ones', and its logit's tangent is 8,000."""
    if not target.backend:
        pytest.skip("only tensor cores round the tangents of the weights")
    inputs = dual_inputs(Case(20, 200, heads=1, scale=1.0))
    inputs["q"][:], inputs["k"][:] = np.eye(64)[0], 0
    inputs["k"][:, -1, :, 0], inputs["k_tangent"][:, -1, :, 0] = 2.7, 8000
    check(target, inputs | {"dout": inputs["dout"] / 16})


@cases(BASE.but(n_q=40, n_k=70, heads=2, kv_heads=1, d=20, features="gated softcap bias sinks dropout padded dlse"))
def test_most_options_and_a_wrong_length(target, case):
    inputs = dual_inputs(case, seqlens_q=int32(37, 20), seqlens_k=int32(70, 33))
    for name in ("q", "q_tangent", "dout", "k", "k_tangent", "v", "v_tangent"):
        inputs[name][1, 33:] = np.nan
    right = check(target, inputs)
    inputs["seqlens_k"] = int32(70, 71)
    if target.kind == "cpu":
        with pytest.raises(ValueError, match=r"seqlens_k\[1\] is 71"):
            dual_results(target, inputs)
        return
    primals, tangents, options = split(target.arguments(**inputs))
    for name in ("dout", "dlse", "bias_grad"):
        del options[name]
    _, found = fa_numba.attention_jvp(primals, tangents, return_lse=True, **options)
    assert "seqlens_k" in target.reported()
    for name, tangent in zip(("tout", "tlse"), map(target.get, found), strict=True):
        assert np.array_equal(tangent[0], right[name][0]) and np.isnan(tangent[1]).all()


@seldom_interpreted
@pytest.mark.parametrize("only", ["q", "k", "v", "bias", "sinks", None])
def test_a_missing_tangent_is_zero(target, only):
    inputs = dual_inputs(BASE.but(features="bias sinks"))
    check(target, inputs | {name: None for name in inputs if name.endswith("_tangent") and name != f"{only}_tangent"})


@seldom_interpreted
def test_the_tangent_of_a_hiding_bias_may_be_nan_and_may_broadcast(target):
    inputs = dual_inputs(BASE, bias=np.zeros((4, 150, 210), np.float16), bias_grad=True)
    inputs["bias_tangent"] = np.linspace(-2, 2, 210, dtype=np.float16)
    inputs["bias"][..., ::3], inputs["bias_tangent"][::3] = -np.inf, np.nan
    inputs["bias"][:, 7] = -np.inf
    check(target, inputs)


@seldom_interpreted
def test_strides_change_no_bit(target):
    """The bias is not learned, since blocks add to that gradient in any order."""
    inputs = dual_inputs(BASE.but(features="bias sinks"), bias_grad=False)
    expected = dual_results(target, inputs)
    for view in VIEWS:
        assert_same_bits(dual_results(target, viewed(inputs, view)), expected)


@pytest.mark.only_on("interpreted", "gpu")
@pytest.mark.parametrize(("k", "v", "limits"), [(64, 0, (0.4, 0.6)), (8, 8, (2, 3))])
def test_tangents_ignore_an_offset_that_the_keys_share(target, k, v, limits):
    """The limits are in percent, for the output and dq. Rounding V to bfloat16 causes as much as is left."""
    inputs = shifted(dual_inputs(Case(192, 192, heads=1, dtype="bfloat16", causal=True)), k, v)
    results, (primals, tangents, options) = dual_results(target, inputs), split(inputs)
    right = tangent_standards(*primals, tangents, **options)
    assert all(
        percent(results[name], right[name].exact) < limit for name, limit in zip(("tout", "tdq"), limits, strict=True)
    )


@pytest.mark.only_on("gpu")
def test_131072_tokens(target):
    """Under a window, the last queries' results are those of a short call."""
    inputs = dual_inputs(Case(2**17, 2**17, heads=1, window=(100, 0)))
    results = dual_results(target, inputs)
    primals, tangents, options = split({name: x[:, -400:] if np.ndim(x) == 4 else x for name, x in inputs.items()})
    for name, standard in tangent_standards(*primals, tangents, **options).items():
        if name != "tlse":
            standard[:, -200:].check(results[name][:, -200:])


def test_memory_is_linear():
    inputs = dual_inputs(Case(4096, 4096, heads=1, d=8, dtype="float32", causal=True))
    dual_results(Target(), inputs)  # loads the kernels
    tracemalloc.start()
    dual_results(Target(), inputs)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4096**2 / 4


@pytest.mark.parametrize("name", ["tout", "tlse", "tdq", "tdk", "tdv", "tdbias", "tdsinks"])
def test_the_rule_sees_an_error_of_two_percent(name):
    inputs = dual_inputs(BASE.but(n_q=30, n_k=40, features="bias sinks"))
    primals, tangents, options = split(inputs)
    standard = tangent_standards(*primals, tangents, **options)[name]
    with pytest.raises(AssertionError, match="is off by"):
        assert_meet({name: (1.02 * standard.exact).astype(standard.dtype)}, {name: standard})


X = np.ones((1, 3, 2, 4), np.float32)


@pytest.mark.parametrize(
    ("primals", "tangents", "options", "message"),
    [
        (X, [X] * 3, {}, "primals must be a tuple"),
        ([X] * 3, [X] * 2, {}, "tangents has 2 entries"),
        ([X] * 3, [X, X[:, :2], X], {}, r"k_tangent has shape \(1, 2, 2, 4\)"),
        ([X] * 3, [X, X, X.astype(float)], {}, "v_tangent has dtype float64"),
        ([X] * 3, [X] * 3, {"bias_tangent": X[0, 0, 0, 0]}, "bias is None"),
        ([X] * 3, [X] * 3, {"bias": X[0, 0, 0, 0], "bias_tangent": X}, "bias_tangent has shape"),
        ([X] * 3, [X] * 3, {"sinks": [0, 0], "sinks_tangent": [1, 2, 3]}, "sinks_tangent has shape"),
        ([X] * 3, [X] * 3, {"bias_grad": True}, "belongs to the backward pass"),
        ([X] * 3, [X] * 3, {"dropout_p": 0.1}, "needs a seed"),
    ],
)
def test_bad_input_is_refused(primals, tangents, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fa_numba.attention_jvp(primals, tangents, **options)


@pytest.mark.interpreted
@pytest.mark.parametrize("backend", ["hopper", "mma"])
def test_a_back_end_that_cannot_take_them_says_why(backend):
    with Interpreted(backend).opened() as target:
        x = target.put(X)
        with pytest.raises(ValueError, match="cannot run this call: it takes tangents in 16 bits"):
            fa_numba.attention_jvp([x] * 3, [x] * 3, backend=backend)
