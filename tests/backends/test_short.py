"""The kernels for many short sequences. Most tests lower the threshold, so that a few sequences take them."""

import re

import ml_dtypes
import numpy as np
import pytest

import fa_numba
from fa_numba.backends import choose
from fa_numba.backends.short import plan as family
from fa_numba.frontend import plans
from tests.accuracy import standards
from tests.backends.test_wrong_indices import both_passes
from tests.cards import CARDS
from tests.cases import PAIRWISE, Case, assert_same_bits, cases, forward_only, int32, normal, viewed
from tests.targets import Gpu, Interpreted

pytestmark = [pytest.mark.any_backend, pytest.mark.only_on("interpreted", "gpu")]

# Each of these is two kernels to compile.
PLAIN = Case(16, 16, batch=3, d=16, dtype="bfloat16")
SWIN = Case(49, 49, batch=3, d=32, features="bias")
EVERYTHING = Case(30, 25, batch=3, d=64, features=f"softcap {PAIRWISE[2]}")


@pytest.fixture
def few_suffice(monkeypatch):
    """Any call that fits takes the short kernels, and a block takes two."""
    monkeypatch.setattr(choose, "RULES", (choose.Rule("any", "mma", family, holds=lambda *_: True), *choose.RULES))
    monkeypatch.setattr(family, "sequences_per_block", lambda *_: 2)
    plans._paths_of.cache_clear()
    yield
    plans._paths_of.cache_clear()


@pytest.fixture
def short(target, few_suffice):
    yield target
    if target.kind == "interpreted":
        main = {launch.name for launch in target.device.launches if re.match("hopper|mma|short", launch.name)}
        assert main and main <= {"short_forward", "short_backward"}


def is_short(one):
    return one.kernel == "short"


def explained(target, case, **options):
    return fa_numba.explain(**target.arguments(**forward_only(case.inputs()) | options))


@pytest.mark.quick
def test_rule(target):
    many = PLAIN.but(batch=choose.LEAST_PAIRS // 2)
    plan = explained(target, many)
    assert is_short(plan.forward) and is_short(plan.backward) and (plan.backend, plan.refusals) == ("mma", ())
    assert (plan.backward.key_tile, plan.backward.workspace_bytes) == (16, 0)
    assert "backward rule: many short sequences" in str(plan)
    assert is_short(explained(target, many, backend="mma").forward)
    for case in (many.but(n_q=65), many.but(n_q=128, n_k=128, d=64), many.but(features="bias")):
        plan = explained(target, case)
        assert is_short(plan.forward) == bool(case.features) and not (
            is_short(plan.forward) and is_short(plan.backward)
        )
    assert is_short(explained(target, many.but(n_q=65)).backward)
    assert is_short(explained(target, many.but(batch=512, features="bias")).backward)
    for case in (many.but(batch=many.batch - 1), many.but(kv_heads=1), many.but(batch=24)):
        plan = explained(target, case)
        assert is_short(plan.backward) and not is_short(plan.forward)
    others = [many.but(batch=23), many.but(batch=24, n_q=1200), many.but(n_k=129), many.but(d_v=136, n_k=65)]
    others += [many.but(dtype="float64")]
    refused = [explained(target, case) for case in others]
    refused += [explained(target, many, backend="portable"), explained(target, many, mask_mod=lambda b, h, i, j: i > j)]
    assert not any(is_short(plan.forward) or is_short(plan.backward) for plan in refused)


def test_a_call_at_the_threshold_is_one_kernel_each_way(target):
    target.check(**PLAIN.but(n_q=9, n_k=9, batch=choose.LEAST_PAIRS // 4 + 1, heads=4).inputs())
    if target.kind == "interpreted":
        assert [launch.name for launch in target.device.launches] == ["short_forward", "short_backward"]


@cases(
    PLAIN,
    PLAIN.but(n_q=1, n_k=1),
    PLAIN.but(n_q=13, n_k=3, causal=True, heads=6, kv_heads=2, d=8),
    PLAIN.but(n_q=11, n_k=15, window=(2, 1), align="top_left", layout="bhsd", d=12, d_v=5),
    SWIN,
    SWIN.but(n_q=150, n_k=40, heads=4, kv_heads=2, causal=True),
    SWIN.but(n_q=3, n_k=64, d=24, d_v=16, scale=-0.3),
    *(EVERYTHING.but(heads=4, kv_heads=2, causal=bool(seed % 2), seed=seed) for seed in range(3)),
    PLAIN.but(n_k=13, d=9, dtype="float32"),
    wide=[
        Case(n, n - 3, batch=5, heads=4, kv_heads=2, d=d, dtype="bfloat16", causal=n == d)
        for n in family.TILES
        for d in family.WIDTHS
        if n * d <= 64 * 128
    ]
    + [SWIN.but(features=features) for features in PAIRWISE[:4]]
    + [SWIN.but(dtype="float32", causal=True), EVERYTHING.but(dtype="float32", kv_heads=1, d=48)],
)
def test_results(short, case):
    short.check(**case.inputs())


@cases(
    Case(13, 16, batch=3, heads=4, kv_heads=2, d=512, dtype="bfloat16", causal=True),
    Case(40, 20, batch=3, d=136, d_v=72, features=PAIRWISE[2]),
    wide=[
        Case(n, n - 3, batch=5, heads=4, kv_heads=2, d=d, causal=n == 32)
        for n in (16, 32, 64)
        for d in family.FORWARD_WIDTHS[4:]
    ],
)
def test_wide_heads_take_the_forward_kernel(short, case):
    short.check(**forward_only(case.inputs()))


@pytest.mark.parametrize("shape", [(1, 4, 0, 0), (3, 1, 0, 0), (1, 1, 0, 0), (3, 4, 0, 0), (3, 1, 1, 0), (1, 1, 0, 1)])
@pytest.mark.parametrize(("n_q", "kv_heads"), [(49, 4), (49, 2), (70, 4)])
def test_a_block_keeps_the_bias_and_its_gradient_only_while_its_steps_share_them(short, shape, n_q, kv_heads):
    inputs = SWIN.but(n_q=n_q, heads=4, kv_heads=kv_heads).inputs()
    inputs["bias"] = normal(np.random.default_rng(0), (*shape[:2], shape[2] or n_q, shape[3] or 49), np.float16)
    short.check(**inputs)


@pytest.mark.wide
@pytest.mark.parametrize("batch", [1, 3])
def test_float32_bias(short, batch):
    bias = normal(np.random.default_rng(0), (batch, 2, 49, 49), np.float32) + 100
    bias[..., 5, :] = -1e9
    assert not short.check(**SWIN.inputs() | {"bias": bias})["out"][:, 5].any()


def packed(lengths_q, lengths_k, **changes):
    inputs = PLAIN.but(n_q=sum(lengths_q), n_k=sum(lengths_k), batch=1, layout="shd", **changes).inputs()
    return inputs | {"cu_seqlens_q": int32(0, *np.cumsum(lengths_q)), "cu_seqlens_k": int32(0, *np.cumsum(lengths_k))}


LENGTHS = (3, 16, 0, 17, 1, 32, 9, 2, 5, 4, 70, 0, 8, 1, 1, 6), (5, 16, 2, 17, 0, 32, 33, 1, 7, 4, 66, 0, 8, 2, 1, 6)


@pytest.mark.parametrize(
    "changes", [{"causal": True, "heads": 4, "kv_heads": 2}, pytest.param({"d": 128}, marks=pytest.mark.wide)], ids=str
)
@pytest.mark.parametrize("sinks", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_packed_sequences_each_take_the_kernel_for_their_length(target, few_suffice, changes, sinks):
    inputs = packed(*LENGTHS, **changes)
    target.check(**inputs, sinks=np.ones(inputs["q"].shape[1], np.float32) if sinks else None)
    if target.kind == "interpreted":
        main = [launch.name for launch in target.device.launches if launch.name.endswith("ward")]
        assert main == [f"{name}_{way}" for way in ("forward", "backward") for name in ("hopper", "short", "short")]


@pytest.mark.parametrize(("index", "value", "first", "stop"), [(2, 1, 0, 3), (10, 999, 9, 16)])
def test_a_wrong_offset_among_short_sequences(target, few_suffice, index, value, first, stop):
    inputs = packed(*LENGTHS, causal=True, heads=4, kv_heads=2)
    good, wrong = target.check(**inputs), inputs["cu_seqlens_q"].copy()
    spoiled, wrong[index] = slice(wrong[first], wrong[stop]), value
    results, _ = both_passes(target, inputs, cu_seqlens_q=wrong)
    for name in ("out", "dq"):
        assert np.isnan(results[name][spoiled]).all()
        np.testing.assert_array_equal(np.delete(results[name], spoiled, 0), np.delete(good[name], spoiled, 0))


def test_backward_pass_over_a_part_of_the_keys(short):
    """As in ring attention, `out` and `lse` are those of all the keys."""
    inputs = PLAIN.inputs()
    expected, (out, lse) = standards(**inputs), short.attention(**forward_only(inputs))
    part = inputs | {name: inputs[name][:, :7] for name in "kv"}
    gradients = fa_numba.attention_backward(**short.arguments(**part, out=out, lse=lse))
    expected["dk"][:, :7].check(short.get(gradients.dk))
    expected["dv"][:, :7].check(short.get(gradients.dv))


@pytest.mark.parametrize("view", ["shifted by 1", "rows 8 wider", "outer axes reversed", "transposed"])
def test_views(short, view):
    inputs = EVERYTHING.inputs()
    results = short.results(**{name: viewed(value, view) for name, value in inputs.items()})
    assert_same_bits(results, short.check(**inputs), ["out", "lse", "dq", "dk", "dv"])


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_garbage_in_padding(short, garbage):
    inputs = EVERYTHING.but(batch=4).inputs() | {"seqlens_q": int32(30, 7, 0, 19), "seqlens_k": int32(9, 25, 4, 0)}
    inputs["bias"] = normal(np.random.default_rng(0), (4, 2, 30, 25), np.float16)
    clean = short.check(**inputs)
    for entry, (n_q, n_k) in enumerate(zip(inputs["seqlens_q"], inputs["seqlens_k"], strict=True)):
        inputs["q"][entry, n_q:] = inputs["dout"][entry, n_q:] = inputs["dlse"][entry, :, n_q:] = garbage
        inputs["k"][entry, n_k:] = inputs["v"][entry, n_k:] = garbage
        inputs["bias"][entry, :, n_q:] = inputs["bias"][entry, ..., n_k:] = garbage
    assert_same_bits(short.results(**inputs), clean)


def test_garbage_lengths_stay_in_bounds(short):
    wrong = {"seqlens_q": int32(-7, 2**31 - 1, 30), "seqlens_k": int32(90, 4000, 25)}
    results, _ = both_passes(short, EVERYTHING.inputs(), **wrong)
    assert np.isnan(results["dq"]).all((1, 2, 3)).tolist() == [True, True, False]


@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_nan_stays_in_its_head_and_its_sequence(short, name):
    inputs = PLAIN.but(n_q=13).inputs()
    clean = short.check(**inputs)
    inputs[name][0, 5, 1, 7] = np.nan
    results = short.results(**inputs)
    assert np.isnan(results["dq"][0, 5, 1, 7]) and (name == "dout" or np.isnan(results["out"][0, 5, 1, 7]))
    for result in ("out", "dq", "dk", "dv"):
        results[result][0, :, 1] = clean[result][0, :, 1]
    assert_same_bits(results, clean, ["out", "dq", "dk", "dv"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_key_with_scores_of_minus_infinity_is_hidden(short, dtype):
    """The tile's spare queries are zeros, whose products with that key are NaN."""
    inputs = PLAIN.but(n_q=13, dtype=dtype).inputs()
    inputs["q"][..., 3] = 1 + abs(inputs["q"][..., 3])
    expected = standards(**inputs | {name: inputs[name][:, 1:] for name in "kv"})
    inputs["k"][:, 0, :, 3] = -np.inf
    results = short.results(**inputs)
    expected["out"].check(results["out"])
    expected["dv"].check(results["dv"][:, 1:])
    assert not results["dv"][:, 0].any()


def test_huge_logits(short):
    huge = np.full((3, 13, 2, 16), 133120, ml_dtypes.bfloat16)
    results = short.results(huge, huge, huge, normal(np.random.default_rng(0), huge.shape, huge.dtype))
    np.testing.assert_array_equal(results["out"].astype(np.float32), 133120)
    assert all(np.isfinite(array).all() for array in results.values())


def test_very_negative_logits(short):
    """The zeros that fill the tile would outweigh every real score."""
    inputs = PLAIN.but(n_k=11).inputs()
    inputs["q"][..., 0], inputs["k"][..., 0] = 128, -192
    assert short.check(**inputs)["lse"].max() < -3000


def test_heads_of_a_group_that_cancel(short):
    """Each head's share of dV is beyond float16's range, and their sum is small."""
    inputs = SWIN.but(n_q=128, n_k=1, kv_heads=1).inputs()
    inputs["q"][:] = 0
    inputs["dout"][:, :, 0], inputs["dout"][:, :, 1], inputs["dout"][:, 0, 0] = 600, -600, 600.5
    np.testing.assert_array_equal(short.check(**inputs)["dv"], 0.5)


def test_random_shapes(short):
    rng = np.random.default_rng(0)
    for seed in range(12):
        n_q, n_k, batch, kv_heads, group, left = map(int, rng.integers(1, [17, 17, 6, 4, 4, 20]))
        case = PLAIN.but(n_q=n_q, n_k=n_k, batch=batch, heads=kv_heads * group, kv_heads=kv_heads, seed=seed)
        short.check(**case.but(window=(left, seed % 5)).inputs())


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=getattr(pytest.mark, kind.kind)) for kind in (Interpreted, Gpu)]
)
def test_a_card_without_stmatrix(kind, few_suffice):
    with kind("mma", CARDS["sm_86"]).opened() as target:
        assert is_short(explained(target, SWIN).backward)
        target.check(**SWIN.inputs())


def test_the_gradient_of_a_full_bias_is_zero_past_the_queries_length(short):
    bias = normal(np.random.default_rng(0), (3, 2, 70, 8), np.float16)
    inputs = Case(70, 8, batch=3, heads=2, d=16).inputs() | {"bias": bias, "bias_grad": True}
    assert not short.check(**inputs, seqlens_q=int32(20, 20, 20))["dbias"][:, :, 20:].any()
