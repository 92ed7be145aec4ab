"""float32 keeps its range and its digits in every row, though tensor cores multiply narrower parts."""

from dataclasses import replace

import numpy as np
import pytest

import fa_numba
from tests.accuracy import assert_meet, standards
from tests.cards import CARDS
from tests.cases import Case, cases, forward_only, int32
from tests.targets import Gpu, Interpreted

# Of calls this small, mma multiplies pairs only on a T4, and TF32 elsewhere.
ON_A_T4 = [kind("mma", CARDS["sm_75"], f"{kind.kind}-mma-t4") for kind in (Interpreted, Gpu)]
pytestmark = pytest.mark.also_on(*ON_A_T4)
CASE = Case(70, 90, dtype="float32")
LARGE = Case(700, 900, heads=4, dtype="float32")
each_size = cases(CASE, wide=[CASE.but(d=128), CASE.but(d=256), CASE.but(d=512)])


def has_pairs(target):
    return target.backend == "hopper" or target.card == CARDS["sm_75"]


def assert_rows_accurate(target, inputs):
    """Applies the accuracy rule with every row brought to one size, so that large rows cannot hide small ones."""
    results = target.results(**inputs)
    for name, standard in standards(**inputs).items():
        sizes = np.maximum(abs(standard.exact), standard.cancelling).max(-1, keepdims=True)
        factors = 2.0 ** -np.frexp(sizes)[1]  # powers of two, which round nothing
        scaled = {field: getattr(standard, field) * factors for field in ("exact", "baseline", "cancelling")}
        replace(standard, **scaled).check((results[name] * factors).astype(np.float32))


def times(inputs, **factors):
    return inputs | {name: (inputs[name] * factor).astype(np.float32) for name, factor in factors.items()}


@pytest.mark.any_backend
@pytest.mark.only_on("cpu")
def test_the_sums_of_the_widest_heads(target):
    assert_rows_accurate(target, times(CASE.but(d=512).inputs(), dout=1e-30))


@each_size
@pytest.mark.parametrize(
    "factors",
    [
        {"q": 1e-30, "k": 1e30},
        {"q": 1e30, "k": 1e-30},
        {"v": 1e30, "dout": 1e-30},
        {"v": 1e-30, "dout": 1e30},
        {"v": 1e30},
        {"dout": 1e-30},
    ],
    ids=str,
)
def test_tiny_and_huge_inputs(target, case, factors):
    assert_rows_accurate(target, times(case.inputs(), **factors))


def test_gradients_near_the_least_float(target):
    if target.backend == "mma" and not has_pairs(target):
        pytest.skip("TF32 has few digits for subnormal numbers")
    usual, tiny = (target.results(**times(CASE.inputs(), v=v, dout=dout))["dq"] for v, dout in ((1, 1), (1e-30, 1e-7)))
    assert np.linalg.norm(tiny * np.float64(1e37) - usual) < 0.01 * np.linalg.norm(usual)


@each_size
def test_a_huge_value_costs_the_queries_that_cannot_see_it_nothing(target, case):
    inputs = case.but(causal=True).inputs()
    inputs["v"][:, 60] *= 1e12
    assert_rows_accurate(target, inputs)


@each_size
def test_a_huge_key_that_no_query_attends_to(target, case):
    inputs = case.inputs()
    inputs["q"][..., 0] = 1 + abs(inputs["q"][..., 0])
    inputs["k"][:, 40, :, 0] = -1e12
    assert_rows_accurate(target, inputs)


@each_size
def test_rows_of_dout_that_differ_widely(target, case):
    """Under the window, each key's gradients come from rows of another size."""
    sizes = np.logspace(-12, 12, case.n_q)[:, None, None]
    assert_rows_accurate(target, times(case.but(window=(12, 12)).inputs(), dout=sizes))


@each_size
def test_tokens_of_zeros(target, case):
    inputs = case.inputs()
    for name in ("q", "k", "v", "dout"):
        inputs[name][:, 5:9] = 0
    target.check(**inputs)


@pytest.mark.parametrize(("finite", "logit"), [(np.inf, 0), (0, 0), (1, -30)])
def test_an_infinite_value_stays_infinite_whatever_its_weight(target, finite, logit):
    q, k, v = (forward_only(CASE.inputs())[name] for name in "qkv")
    q[..., 0], k[:, 40], v[:, 40] = 8, 0, finite
    k[:, 40, :, 0], v[:, 40, :, 0] = logit, np.inf
    assert (target.attention(q, k, v)[0][..., 0] == np.inf).all()


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("is_split", [True, False])
def test_a_million_keys_whose_values_have_a_mean(target, is_split):
    """Tensor cores truncate their sums, which one long chain of them would show. Packed sequences are never split."""
    if target.backend == "portable":
        pytest.skip("it keeps one running sum: see docs/accuracy.md")
    inputs = forward_only(Case(64, 2**20, heads=1, dtype="float32").inputs())
    inputs["v"] += 3
    if not is_split:
        inputs = {name: inputs[name][0] for name in "qkv"} | {
            "cu_seqlens_q": int32(0, 64),
            "cu_seqlens_k": int32(0, 2**20),
        }
    target.check(**inputs)


@pytest.mark.only_on("interpreted")
def test_sums_that_are_set_aside_follow_a_later_maximum(target):
    if target.backend != "hopper":
        pytest.skip("the interpreter is too slow for this many steps")
    inputs = {
        name: x[0] for name, x in Case(8, 70000, heads=1, dtype="float32").inputs().items() if name in ("q", "k", "v")
    }
    inputs["k"] *= np.linspace(0.2, 2, 70000, dtype=np.float32)[:, None, None]
    target.check(**inputs, cu_seqlens_q=int32(0, 8), cu_seqlens_k=int32(0, 70000))


@each_size
@pytest.mark.parametrize("factor", [2.0**14, 2.0**20, 2.0**60])
@pytest.mark.parametrize("names", [("q", "k"), ("k", "q"), ("v", "dout"), ("dout", "v")], ids="-".join)
def test_a_feature_that_two_factors_scale_inversely(target, case, names, factor):
    """That scales one feature of some results, and changes nothing else."""
    sizes, inputs = np.where(np.arange(case.d) == 3, factor, 1), case.inputs()
    factors = dict(zip(names, (sizes, 1 / sizes), strict=True))
    results = target.results(**times(inputs, **factors))
    undone = {
        name: factors.get(partner, 1) for name, partner in (("dq", "q"), ("dk", "k"), ("dv", "v"), ("out", "dout"))
    }
    assert_meet(times(results, **undone), standards(**inputs))


@cases(CASE, CASE.but(d=3))
def test_one_token_with_a_huge_number_and_few_others(target, case):
    inputs = case.inputs()
    inputs["q"][..., 0], inputs["k"][:, 40, :, 0], inputs["k"][:, 40, :, 3:] = 0, 1e12, 0
    target.check(**forward_only(inputs))


def test_each_feature_of_the_values_keeps_its_own_digits(target):
    inputs, sizes = forward_only(CASE.inputs()), 2.0 ** np.arange(-32, 32)
    out, _ = target.attention(**times(inputs, v=sizes))
    standards(**inputs)["out"].check((out / sizes).astype(np.float32))


@pytest.mark.only_on("interpreted")
@pytest.mark.parametrize("offset", [0, 300])
def test_ordinary_numbers_are_multiplied_once(target, offset):
    inputs = CASE.inputs()
    inputs["k"][..., 0] += offset
    target.results(**inputs)
    repeated = [launch.written for launch in target.device.launches if launch.name.endswith("_if_set")]
    assert bool(repeated) == has_pairs(target) and not any(repeated)


@cases(CASE.but(d=3), wide=[CASE.but(d=d, n_q=600, n_k=600, causal=d == 2) for d in (1, 2, 4, 7)])
def test_narrow_heads(target, case):
    target.check(**case.inputs())


SMALL_TILES = {"short": CASE.but(n_q=30, n_k=31, batch=128), "few_queries": CASE.but(n_q=16, n_k=600, batch=4)}


@pytest.mark.any_backend
@pytest.mark.only_on("gpu")
@pytest.mark.also_on()
@pytest.mark.parametrize("kernel", SMALL_TILES)
@pytest.mark.parametrize("d", [16, 64])
@pytest.mark.parametrize("factors", [{}, {"q": 1e-30, "k": 1e30}, {"v": 1e30, "dout": 1e-30}], ids=str)
def test_short_sequences_and_few_queries(target, kernel, d, factors):
    inputs = times(SMALL_TILES[kernel].but(d=d).inputs(), **factors)
    plan = fa_numba.explain(**target.arguments(**forward_only(inputs)))
    assert plan.forward.kernel == plan.backward.kernel == kernel
    assert_rows_accurate(target, inputs)


@pytest.mark.only_on("gpu")
@cases(
    LARGE.but(batch=3, features="packed dropout", causal=True, d=96),
    LARGE.but(batch=2, features="padded bias softcap", kv_heads=2, d=128),
    LARGE.but(features="mask sinks deterministic", d=256),
    LARGE.but(d=320, d_v=300),
)
def test_options_of_calls_that_are_large_enough_for_pairs(target, case):
    target.check(**case.inputs())


@pytest.mark.any_backend
@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("factor", [1, 2.0**30])
def test_a_large_call_takes_pairs_and_repeats_only_for_wide_tokens(target, factor):
    inputs, sizes = LARGE.but(causal=True).inputs(), np.r_[factor, [1] * 63]
    plan = fa_numba.explain(**target.arguments(**forward_only(inputs)))
    assert "k: it is split into pairs of float16" in plan.forward.copies
    results = target.results(**times(inputs, q=sizes, k=1 / sizes))
    assert_meet(times(results, dq=sizes, dk=1 / sizes), standards(**inputs))


@pytest.mark.any_backend
@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(("gpu", "d"), [("T4", 128), ("H100", 128), ("H100", 512)])
def test_a_decoding_step_copies_no_keys(target, gpu, d):
    q, k = (np.broadcast_to(np.float32(0), (8, n, 8, d)).copy() for n in (1, 2048))
    assert fa_numba.explain(q, k, k, gpu=gpu).forward.workspace_bytes < k.nbytes // 10
