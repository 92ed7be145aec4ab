"""float32 keeps its range and its digits in every row, though tensor cores multiply narrower parts."""

from dataclasses import replace

import numpy as np
import pytest

from tests.accuracy import standards
from tests.cards import CARDS
from tests.cases import Case, cases, forward_only
from tests.decoding.steps import Step, check
from tests.targets import Gpu, Interpreted

# On a T4, mma multiplies pairs.
ON_A_T4 = [kind("mma", CARDS["sm_75"], f"{kind.kind}-mma-t4") for kind in (Interpreted, Gpu)]
pytestmark = pytest.mark.also_on(*ON_A_T4)
CASE = Case(70, 90, dtype="float32")
each_size = cases(CASE, wide=[CASE.but(d=128), CASE.but(d=256), CASE.but(d=512)])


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
def test_a_million_keys_whose_values_have_a_mean(target):
    """Tensor cores truncate their sums, which one long chain of them would show."""
    inputs = forward_only(Case(64, 2**20, heads=1, dtype="float32").inputs())
    inputs["v"] += 3
    target.check(**inputs)


@pytest.mark.parametrize("t4", [pytest.param(each, id=each.name, marks=each.marks) for each in ON_A_T4])
def test_pairs_are_made_from_a_cache_as_it_is_read(t4):
    with t4.opened() as target:
        for queries in (1, 40):
            check(target, **Step(levels=(200, 0, 33), n_q=queries, dtype="float32", page=16).inputs())


@each_size
@pytest.mark.parametrize("factor", [1e5, 1e8, 1e20])
@pytest.mark.parametrize("names", [("q", "k"), ("k", "q"), ("v", "dout"), ("dout", "v")], ids="-".join)
def test_a_feature_that_two_factors_scale_inversely(target, case, names, factor):
    sizes = np.where(np.arange(case.d) == 3, factor, 1)
    assert_rows_accurate(target, times(case.inputs(), **dict(zip(names, (sizes, 1 / sizes), strict=True))))


def test_each_feature_of_the_values_keeps_its_own_digits(target):
    inputs, sizes = forward_only(CASE.inputs()), 2.0 ** np.arange(-32, 32)
    out, _ = target.attention(**times(inputs, v=sizes))
    standards(**inputs)["out"].check((out / sizes).astype(np.float32))


@pytest.mark.only_on("interpreted")
def test_ordinary_numbers_are_multiplied_once(target):
    target.check(**CASE.inputs())
    repeated = [launch.written for launch in target.device.launches if launch.name.endswith("_if_set")]
    assert bool(repeated) == (target.backend == "hopper" or target.card == CARDS["sm_75"])
    assert not any(repeated)
