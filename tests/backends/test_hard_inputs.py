"""Inputs that have broken other attention kernels. Most such faults give finite wrong numbers."""

import ml_dtypes
import numpy as np
import pytest

import fa_numba
from tests.accuracy import assert_accurate, by_name, rounding
from tests.backends.head_splits import check_whole_and_split
from tests.cases import D128, D256, PAIRWISE, VIEWS, Case, assert_same_bits, cases, forward_only, int32, normal, viewed


@pytest.mark.parametrize("view", VIEWS)
@cases(Case(50, 70, batch=2, heads=1, features=PAIRWISE[2]), Case(25, 35, batch=2, heads=2, features=PAIRWISE[4]))
def test_views_of_every_argument_give_the_result_of_compact_copies(target, case, view):
    inputs = case.inputs()
    compact = target.results(**inputs)
    views = {name: viewed(value, view) for name, value in inputs.items()}
    results = dict(zip(("out", "lse"), target.attention(**forward_only(views)), strict=True))
    assert_same_bits(results, compact, ["out", "lse"])
    saved = {name: viewed(array, view) for name, array in results.items()}
    gradients = fa_numba.attention_backward(**target.arguments(**views, **saved))
    results |= {name: target.get(gradient) for name, gradient in by_name(gradients).items()}
    assert_accurate(results, **inputs)


@pytest.mark.parametrize("axis", range(4), ids=list("bshd"))
def test_broadcast_views(target, axis):
    inputs = Case(50, 70, batch=2).inputs()
    for names in (("q", "v"), ("k", "dout")):
        views = {name: np.broadcast_to(inputs[name].take([0], axis), inputs[name].shape) for name in names}
        target.check(**inputs | views)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_empty_sequences_in_a_pack(target, causal):
    inputs = Case(75, 163, heads=4, kv_heads=1, layout="shd", causal=causal).inputs()
    results = target.check(**inputs, cu_seqlens_q=int32(0, 0, 70, 75, 75), cu_seqlens_k=int32(0, 40, 130, 130, 163))
    assert not results["out"][70:].any() and not results["dq"][70:].any()
    for name in ("dk", "dv"):
        assert not results[name][:40].any() and not results[name][130:].any()


@pytest.mark.parametrize("features", ["", "bias sinks dlse"])
@cases(Case(5, 7, batch=0), Case(0, 7), Case(5, 0), Case(0, 0), Case(5, 7, heads=0))
def test_empty_arrays(target, case, features):
    results = target.check(**case.but(features=features).inputs())
    assert not any(results[name].any() for name in ("out", "dq", "dk", "dv"))


def test_pack_of_no_sequences(target):
    results = target.check(**Case(5, 7, layout="shd").inputs(), cu_seqlens_q=int32(0), cu_seqlens_k=int32(0))
    assert not any(results[name].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.quick
def test_causal_rows_with_no_key(target):
    results = target.check(**Case(130, 3, causal=True).inputs())
    assert not results["out"][:, :127].any() and not results["dq"][:, :127].any()
    assert np.isneginf(results["lse"][..., :127]).all()


@pytest.mark.parametrize("corner", [(0, 0), (0, -1), (-1, 0), (-1, -1)], ids=str)
def test_mask_true_only_in_one_corner(target, corner):
    mask = np.zeros((130, 140), bool)
    mask[corner] = True
    results = target.check(**Case(130, 140, heads=1).inputs(), mask=mask)
    assert np.isfinite(results["lse"]).sum() == 1
    assert not np.delete(results["out"], corner[0], 1).any()


def _with_padding(inputs, value):
    """Sets whatever lies past a sequence's length, in every argument."""
    filled = {name: array.copy() if isinstance(array, np.ndarray) else array for name, array in inputs.items()}
    for entry, (n_q, n_k) in enumerate(zip(inputs["seqlens_q"], inputs["seqlens_k"], strict=True)):
        filled["q"][entry, n_q:] = filled["dout"][entry, n_q:] = value
        filled["k"][entry, n_k:] = filled["v"][entry, n_k:] = value
        if "dlse" in filled:
            filled["dlse"][entry, :, n_q:] = filled["bias"][entry, :, n_q:] = filled["bias"][entry, ..., n_k:] = value
    return filled


def _assert_garbage_changes_nothing(clean, results, inputs, rows=slice(None), keys=slice(None)):
    """Only a deterministic backward pass fixes the order of dq's sum."""
    places = {"out": rows, "lse": (..., rows), "dk": keys, "dv": keys}
    if "deterministic" in inputs:
        places["dq"] = rows
    assert_same_bits(*({name: some[name][place] for name, place in places.items()} for some in (results, clean)))
    expected = clean["dq"][rows].astype(np.float64)
    np.testing.assert_allclose(results["dq"][rows], expected, atol=2 * rounding(abs(expected).max(), np.float16))


@pytest.mark.parametrize("features", ["padded", PAIRWISE[1], PAIRWISE[2]])
@pytest.mark.parametrize("garbage", [np.nan, pytest.param(np.inf, marks=pytest.mark.long)])
def test_garbage_in_padding(target, features, garbage):
    inputs = Case(140, 150, batch=2, heads=1, features=features).inputs()
    inputs |= {"seqlens_q": int32(133, 20), "seqlens_k": int32(37, 131)}
    if "bias" in inputs:
        inputs["bias"] = normal(np.random.default_rng(0), (2, 1, 140, 150), np.float16)
    clean, results = target.check(**_with_padding(inputs, 0)), target.results(**_with_padding(inputs, garbage))
    _assert_garbage_changes_nothing(clean, results, inputs)
    assert_same_bits(results, clean, {"out", "dbias", "dsinks"} & results.keys())


def test_bias_of_padded_queries_does_not_change_how_their_neighbours_round(target):
    inputs = Case(32, 300, heads=1, features=PAIRWISE[0]).inputs() | {"seqlens_q": int32(20), "seqlens_k": int32(300)}
    clean = target.attention(**forward_only(inputs))[0]
    inputs["bias"][..., 20:, :] = np.arange(300)
    np.testing.assert_array_equal(target.attention(**forward_only(inputs))[0], clean)


@pytest.mark.parametrize("features", ["packed", PAIRWISE[4]])
def test_garbage_in_neighbouring_packed_sequences(target, features):
    inputs = Case(70, 70, batch=3, heads=1, features=features).inputs()
    inputs |= {"cu_seqlens_q": int32(0, 21, 160, 210), "cu_seqlens_k": int32(0, 35, 170, 210)}
    clean = target.check(**inputs)
    for name, (start, stop) in {"q": (21, 160), "dout": (21, 160), "k": (35, 170), "v": (35, 170)}.items():
        inputs[name][:start] = inputs[name][stop:] = np.nan
    _assert_garbage_changes_nothing(clean, target.results(**inputs), inputs, slice(21, 160), slice(35, 170))


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_in_live_data_stays(target, name):
    inputs = Case(70, 90).inputs()
    inputs[name][0, 5, 1, 7] = np.nan
    results = target.results(**inputs)
    assert np.isnan(results["out"][0, 5, 1, 7]) and np.isnan(results["dq"][0, 5, 1, 7])
    assert name == "v" or np.isnan(results["lse"][0, 1, 5])
    assert np.isfinite(results["out"][:, :, 0]).all()


@cases(Case(70, 90, dtype="float32"), Case(70, 90))
def test_infinite_inputs_follow_floating_point_arithmetic(target, case):
    """An infinite value gives an infinite feature, and a key whose scores are -inf is hidden."""
    inputs = forward_only(case.inputs())
    inputs["q"][..., 3] = 1 + abs(inputs["q"][..., 3])
    expected = target.check(**inputs | {name: inputs[name][:, 1:] for name in "kv"})["out"]
    inputs["k"][0, 0, :, 3], inputs["v"][0, 5, 0, 7], inputs["v"][0, 6, 1, 8] = -np.inf, np.inf, -np.inf
    expected[0, :, 0, 7], expected[0, :, 1, 8] = np.inf, -np.inf
    np.testing.assert_allclose(target.results(**inputs)["out"], expected, atol=8 * np.finfo(case.dtype).eps)


def test_tokens_after_the_last_offset_are_zero(target):
    offsets = int32(0, 40, 100)
    results = target.check(**Case(128, 128, layout="shd").inputs(), cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    assert not any(results[name][100:].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.parametrize("d", [128, pytest.param(64, marks=pytest.mark.wide)])
def test_huge_logits(target, d):
    """A fused multiply-add leaves score minus maximum far from 0. The gradients need only be finite."""
    huge = np.full((1, 70, 2, d), 133120, ml_dtypes.bfloat16)
    results = target.results(huge, huge, huge, normal(np.random.default_rng(0), huge.shape, huge.dtype))
    np.testing.assert_array_equal(results["out"].astype(np.float32), 133120)
    assert all(np.isfinite(array).all() for array in results.values())


@cases(Case(70, 70, dtype="float32"), Case(70, 70, d=24, dtype="float64"))
def test_huge_logits_in_wide_dtypes(target, case):
    inputs = case.inputs()
    inputs["q"][:] = inputs["k"][:] = np.eye(case.d)[0] * 1.1 / np.finfo(case.dtype).eps  # one term, so equal scores
    results = target.results(**inputs)
    np.testing.assert_allclose(results["out"][:, 0], inputs["v"].mean(1), atol=4 * np.finfo(case.dtype).eps)
    assert all(np.isfinite(array).all() for array in results.values())


@pytest.mark.quick
def test_very_negative_logits(target):
    """The zeros that fill a ragged last tile would outweigh every real score."""
    inputs = Case(70, 139).inputs()
    inputs["q"][..., 0], inputs["k"][..., 0] = 128, -192
    assert target.check(**inputs)["lse"].max() < -3000


@pytest.mark.quick
def test_window_without_causal_is_not_lost(target):
    inputs = forward_only(Case(128, 128, window=(3, 0)).inputs())
    before = target.check(**inputs)["out"]
    inputs["v"][:, 64:] += 1
    after = target.check(**inputs)["out"]
    np.testing.assert_array_equal(after[:, :64], before[:, :64])


def test_backward_agrees_with_forward_about_causality(target):
    inputs = Case(128, 128).inputs()
    inputs["q"][:] = inputs["dout"][:] = 0
    inputs["dout"][:, 0] = 1
    np.testing.assert_array_equal(target.check(**inputs)["dv"], 1 / 128)


@pytest.mark.long
def test_float32_bias_beside_bfloat16(target):
    bias = normal(np.random.default_rng(0), (1, 4, 128, 128), np.float32)
    bias[..., 100:110] = -1e9
    dbias = target.check(**Case(128, 128, 8, 4, d=32, dtype="bfloat16").inputs(), bias=bias, bias_grad=True)["dbias"]
    assert (dbias.shape, dbias.dtype) == (bias.shape, bias.dtype)
    assert (abs(dbias.sum(3)) <= 2**-8 * abs(dbias).sum(3)).all(), "a softmax ignores a shift, so rows sum to 0"
    assert not dbias[..., 100:110].any()


@pytest.mark.long
def test_bfloat16_bias_of_minus_a_billion_masks(target):
    """It is stored as -998,244,352."""
    inputs = Case(128, 128, features="bias", **D128).inputs()
    inputs["bias"][..., 5, :] = -1e9
    results = target.check(**inputs)
    assert not results["out"][:, 5].any() and np.isneginf(results["lse"][..., 5]).all()


@cases(Case(), Case(features="deterministic"), long=[Case(causal=True, **D256)])
def test_heads_of_a_group_that_cancel(target, case):
    """Each head's share of dV is beyond float16's range, and their sum is small."""
    inputs = case.but(n_q=128, n_k=1, kv_heads=1, align="top_left").inputs()
    inputs["q"][:] = 0
    inputs["dout"][:, :, 0], inputs["dout"][:, :, 1], inputs["dout"][:, 0, 0] = 600, -600, 600.5
    for results in check_whole_and_split(target, inputs):
        np.testing.assert_array_equal(results["dv"], 0.5)
