"""FP8 caches: results against the values that they hold, and every number on its way in and out."""

import numpy as np
import pytest

import fa_numba
from tests.cards import CARDS
from tests.cases import assert_same_bits, cases, int32, normal
from tests.decoding.steps import BFLOAT, CACHES, FLOAT8, PACKED, UNEVEN, Step, check, results
from tests.targets import Gpu, Interpreted

pytestmark = pytest.mark.any_backend
PLAIN = Step(scales="arrays")
EVERY_CODE = np.arange(256, dtype=np.uint8).view(FLOAT8)


@cases(
    PLAIN,
    PLAIN.but(levels=(300, 0, 129), n_q=4, num_splits=2, pairs=12, features="slots pads", layout="bhsd"),
    UNEVEN.but(scales="arrays", d=48, d_v=32),
    PACKED.but(scales="numbers", page=7, pairs=8, dtype="bfloat16"),
    wide=[
        Step(scales="default"),
        BFLOAT.but(scales="arrays"),
        BFLOAT.but(scales="numbers", page=16, n_q=4, pairs=64),
        BFLOAT.but(scales="arrays", n_q=20, features="softcap alibi sinks", window=(90, 0)),
        BFLOAT.but(scales="arrays", n_q=150, d=96),
        BFLOAT.but(scales="arrays", d=256, n_q=6),
        BFLOAT.but(scales="arrays", d=512, n_q=70, levels=(2100,), heads=2),
    ],
)
def test_results(target, case):
    check(target, **case.inputs())


@pytest.mark.filterwarnings("ignore:this call runs without tensor cores")
@cases(PLAIN.but(dtype="float32", d=11, d_v=7, levels=(70, 3), pairs=5, page=5), wide=[PLAIN.but(d=40)])
def test_what_tensor_cores_cannot_take(target, case):
    check(target, **case.inputs())


def every_code_is_read_exactly(target, dtype):
    """With one key, the output is its value. With a query of one feature, the LSE is that feature of the key."""
    codes = EVERY_CODE.reshape(4, 1, 1, 64)
    ones = {"k_scale": np.ones(1, np.float32), "v_scale": np.ones(1, np.float32), "cache_seqlens": int32(1, 1, 1, 1)}
    q = np.zeros((4, 1, 1, 64), dtype)
    found = results(target, q=q, k_cache=np.zeros_like(codes), v_cache=codes, **ones)
    np.testing.assert_array_equal(found["out"].astype(np.float32), codes.astype(np.float32))
    finite = np.where(np.isnan(codes), 0, codes.astype(np.float32)).astype(FLOAT8)
    for features in np.eye(64).reshape(4, 16, 64):
        q = np.broadcast_to(features, (4, 1, 16, 64)).astype(dtype)
        lse = results(target, q=q, k_cache=finite, v_cache=finite.copy(), scale=1.0, **ones)["lse"]
        np.testing.assert_array_equal(lse[..., 0], finite.astype(np.float32).reshape(4, 64) @ features.T)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.wide)])
def test_every_code_is_read_exactly(target, dtype):
    every_code_is_read_exactly(target, dtype)


@pytest.mark.parametrize(
    ("kind", "card", "dtype"),
    [
        pytest.param(Interpreted, "sm_80", "bfloat16", marks=pytest.mark.interpreted),
        pytest.param(Gpu, "sm_80", "bfloat16", marks=pytest.mark.gpu),
        pytest.param(Gpu, "sm_75", "float16", marks=pytest.mark.gpu),
    ],
)
def test_cards_without_fp8_instructions(kind, card, dtype):
    with kind(None, CARDS[card]).opened() as target:
        every_code_is_read_exactly(target, dtype)


def test_every_float16_is_appended_to_the_nearest_even_and_saturates(target):
    new = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, 512, 2, 64)
    scales = np.array([1, 0.3], np.float32)
    caches = dict(zip(("k_cache", "v_cache"), np.zeros((2, 1, 512, 2, 64), FLOAT8), strict=True))
    q = normal(np.random.default_rng(0), (1, 1, 4, 64), np.float16)
    found = results(target, q=q, **caches, k=new, v=new, cache_seqlens=int32(0), k_scale=scales, v_scale=scales[::-1])
    for name, by in (("k_cache", scales), ("v_cache", scales[::-1])):
        with np.errstate(invalid="ignore"):
            expected = (new.astype(np.float32) / by[:, None]).clip(-448, 448).astype(FLOAT8)
        expected[np.isinf(new)] = np.nan
        np.testing.assert_array_equal(found[name].astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("value", [777, -449, np.inf])
@pytest.mark.parametrize("name", "kv")
def test_without_a_scale_a_number_out_of_range_is_a_mistake(target, name, value):
    inputs = Step(scales="default").inputs()
    inputs[name][2, 0, 1, 5] = 448
    good = check(target, **inputs)
    inputs[name][2, 0, 1, 5] = value
    if target.kind == "cpu":
        before = {name: inputs[name].copy() for name in CACHES}
        with pytest.raises(ValueError, match=f"{name} holds .* nothing was written; pass {name}_scale"):
            fa_numba.attention_with_kvcache(**inputs)
        return assert_same_bits(before, inputs)
    found = results(target, **inputs)
    assert f"wrong {name} for sequence 2," in target.reported()
    assert np.isnan(found[f"{name}_cache"][2, 33, 1, 5]) and np.isnan(found["out"][2, 0, 2:, 5]).all()
    np.testing.assert_array_equal(found["out"][:2], good["out"][:2])


@pytest.mark.only_on("interpreted", "gpu")
@pytest.mark.parametrize("scale", [0, -1, np.inf, np.nan])
def test_an_append_reports_a_wrong_scale_on_the_device(target, scale):
    found = results(target, **PLAIN.inputs() | {"v_scale": np.float32([1, scale])})
    assert "wrong v_scale" in target.reported() and np.isnan(found["out"][:, :, 2:]).all()


@pytest.mark.only_on("interpreted")
def test_the_cache_is_read_once_and_never_copied(target):
    inputs = PLAIN.but(levels=(640,), appended=0, spare=0, n_q=1, num_splits=1).inputs()
    arguments = target.arguments(**inputs)
    fa_numba.attention_with_kvcache(**arguments)
    (launch,) = target.device.launches
    assert launch.by_buffer[arguments["k_cache"].buffer.address].read == 640 * 2 * 64
