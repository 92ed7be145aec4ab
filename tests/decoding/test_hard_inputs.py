"""Inputs that have broken other decoding kernels."""

import numpy as np
import pytest

from tests.cases import cases, int32
from tests.decoding.steps import BFLOAT, CACHES, PACKED, UNEVEN, Step, check, results

pytestmark = pytest.mark.any_backend


@pytest.mark.parametrize("page", [None, 16])
def test_merging_empty_parts(target, page):
    inputs = Step(levels=(0, 1), appended=0, heads=2, num_splits=8, page=page).inputs()
    found = check(target, **inputs)
    assert not found["out"][0].any() and np.isneginf(found["lse"][0]).all()
    np.testing.assert_array_equal(found["out"][1, 0], inputs["v_cache"][inputs["page_table"][1, 0] if page else 1, 0])


def test_later_splits_outweigh_the_first_32(target):
    """The merge takes 32 splits at a time, and must rescale what it has when it meets a larger maximum."""
    inputs = Step(levels=(2200,), appended=0, heads=2, kv_heads=1, num_splits=35).inputs()
    inputs["k_cache"][:, 2100:2200] *= 3
    check(target, **inputs)


@cases(
    Step(levels=(2, 0), n_q=7, appended=1, num_splits=2),
    Step(levels=(0, 0), n_q=3, appended=0, features="softcap alibi sinks", num_splits=2),
    UNEVEN.but(levels=(0, 0, 0), appended=0),
    UNEVEN.but(n_q=(0, 0, 1, 0, 0)),
    Step(n_q=0, appended=2),
    Step(n_q=(0, 0, 0)),
)
def test_few_or_no_tokens(target, case):
    check(target, **case.inputs())


@pytest.mark.parametrize("page", [None, 16])
def test_cache_with_no_room(target, page):
    inputs = Step(levels=(0, 0), appended=0, page=page).inputs()
    inputs |= {name: inputs[name][:, :0] for name in (["page_table"] if page else CACHES)}
    assert not check(target, **inputs)["out"].any()


@cases(Step(levels=(62, 63, 64, 126, 127, 128, 191)), Step(levels=(15, 16, 17, 255, 256, 257), page=16, appended=0))
@pytest.mark.parametrize("splits", [1, 2, 3])
def test_lengths_around_the_edges_of_tiles_and_pages(target, case, splits):
    check(target, **case.but(num_splits=splits).inputs())


@pytest.mark.parametrize("dtype", [np.int32, pytest.param(np.int64, marks=pytest.mark.wide)])
def test_lengths_as_a_list_an_array_or_left_out(target, dtype):
    inputs = Step(levels=(69, 69), appended=0, spare=0).inputs()
    inputs |= {name: inputs[name][:2, :69] for name in CACHES}
    given = ([69, 69], np.full(2, 69, dtype), np.array(69, dtype), 69, None)
    outs = [check(target, **inputs | {"cache_seqlens": levels})["out"] for levels in given]
    assert all(np.array_equal(out, outs[0]) for out in outs)


def test_idle_sequence_may_hold_any_length_and_slot(target):
    inputs = PACKED.but(features="slots pads").inputs()
    expected = check(target, **inputs)
    for name in ("cache_seqlens", "cache_batch_idx", "cache_leftpad"):
        inputs[name] = [-5 if b == 1 else int(value) for b, value in enumerate(inputs[name])]
    inputs["cu_seqlens_q"] = inputs["cu_seqlens_q"].tolist()  # so that the host can tell which is idle
    for name, array in results(target, **inputs).items():
        np.testing.assert_array_equal(array, expected[name])


def test_sequences_share_the_pages_of_a_prefix(target):
    inputs = Step(levels=(70, 40, 33), page=16).inputs()
    inputs["page_table"][:, :2] = inputs["page_table"][0, :2]
    check(target, **inputs)


@cases(PACKED, PACKED.but(n_q=(1, 2, 0, 3)))
def test_tokens_after_the_last_offset_are_zero_and_are_not_appended(target, case):
    inputs = case.inputs()
    inputs["cu_seqlens_q"][-1] -= 2
    assert not check(target, **inputs)["out"][-2:].any()


@pytest.mark.parametrize("splits", [1, 3])
def test_huge_logits(target, splits):
    """A fused multiply-add leaves score minus maximum far from 0, in a warp, between warps and between splits."""
    inputs = BFLOAT.but(levels=(300, 69), appended=0, num_splits=splits).inputs()
    inputs |= {name: np.full_like(inputs[name], 133120) for name in ("q", *CACHES)}
    np.testing.assert_array_equal(results(target, **inputs)["out"].astype(np.float32), 133120)


@pytest.mark.parametrize("splits", [1, 3])
def test_very_negative_logits(target, splits):
    """The zeros that fill a ragged last tile, or an empty split, would outweigh every real score."""
    inputs = Step(levels=(139, 5), appended=0, num_splits=splits).inputs()
    inputs["q"][..., 0], inputs["k_cache"][..., 0] = 160, -160
    assert check(target, **inputs)["lse"].max() < -3000


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("name", ["q", *CACHES])
def test_nan_in_live_data_stays(target, name, splits):
    inputs = Step(levels=(200, 200), heads=2, num_splits=splits).inputs()
    inputs[name][0, 0, 1, 7] = np.nan
    out = results(target, **inputs)["out"]
    assert np.isnan(out[0, 0, 1, 7]) and np.isfinite(out[1]).all() and np.isfinite(out[:, :, 0]).all()


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("splits", [None, 2])
def test_more_sequences_than_a_grid_axis(target, splits):
    """Seven sequences, ten thousand times over."""
    inputs = Step(levels=tuple(range(7)), heads=1, kv_heads=1, d=16, num_splits=splits).inputs()
    few, copies = check(target, **inputs), int32(*range(7)).repeat(10000)
    many = results(target, **inputs | {name: inputs[name][copies] for name in (*"qkv", *CACHES, "cache_seqlens")})
    for name, array in many.items():
        np.testing.assert_array_equal(array, few[name][copies])


@pytest.mark.only_on("gpu")
@cases(Step(levels=(131072, 5), heads=2, kv_heads=1), Step(levels=(131072,), heads=2, kv_heads=1, page=16))
def test_long_cache(target, case):
    check(target, **case.inputs())
