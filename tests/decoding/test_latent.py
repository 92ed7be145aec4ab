"""Latent attention, in which `v_cache` is a view of `k_cache`'s first features."""

from types import SimpleNamespace

import numpy as np
import pytest

import fa_numba
from fa_numba import reference
from tests.cards import CARDS
from tests.cases import cases, normal
from tests.decoding.steps import FLOAT8, Step, check
from tests.targets import Gpu

pytestmark = pytest.mark.any_backend
MLA = Step(levels=(70, 0, 33), heads=16, kv_heads=1, d=576, d_v=512, dtype="bfloat16", latent=True)


@cases(
    MLA,
    MLA.but(levels=(150,), heads=5, n_q=3, num_splits=2, window=(100, 0)),
    MLA.but(levels=(200, 0, 3), heads=24, n_q=3, page=16, num_splits=2),
    MLA.but(levels=(70,), heads=20, scales="numbers", page=16),
    wide=[
        MLA.but(levels=(900, 5, 3000), spare=20000, page=64),
        MLA.but(levels=(300, 131), heads=128, n_q=2, page=64),
        MLA.but(levels=(300, 131), heads=128, n_q=2, scales="numbers", dtype="float16"),
        MLA.but(levels=(70, 9, 0, 130), n_q=(1, 0, 75, 2), page=16),
        MLA.but(levels=(70, 9, 130), n_q=(2, 1, 3), heads=64, page=16),
        MLA.but(d=400, d_v=328, heads=40, dtype="float16", features="alibi", window=(40, 0)),
        MLA.but(d=400, d_v=336, heads=40, scales="arrays", levels=(200, 0, 65), page=7, num_splits=2),
        MLA.but(scales="numbers", page=16),
        MLA.but(d=512, heads=32, features="sinks softcap"),
        MLA.but(d=96, d_v=320, latent=False),
        MLA.but(d=128, d_v=64, kv_heads=2, layout="bhsd"),
        MLA.but(latent=False),
    ],
)
def test_results(target, case):
    check(target, **case.inputs())


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore:this call runs without tensor cores")
def test_float32(target):
    check(target, **MLA.but(dtype="float32", heads=2).inputs())


@pytest.mark.gpu
def test_a_card_with_little_shared_memory():
    with Gpu(None, CARDS["sm_86"]).opened() as target:
        check(target, **MLA.but(heads=20, levels=(300, 4)).inputs())


@pytest.mark.only_on("interpreted")
def test_each_token_is_read_once(target):
    arguments = target.arguments(**MLA.but(levels=(96,), appended=0).inputs())
    fa_numba.attention_with_kvcache(**arguments | {"v_cache": target.view(arguments["k_cache"], np.s_[..., :512])})
    (launch,) = target.device.launches
    assert launch.by_buffer[arguments["k_cache"].buffer.address].read == 96 * 576 * 2


@pytest.mark.only_on("cpu")
def test_v_may_be_given_only_as_a_view_of_k(target):
    inputs = Step(d=16, d_v=8, latent=True).inputs()
    check(target, **inputs, v=inputs["k"][..., :8])
    with pytest.raises(ValueError, match="for latent attention pass k alone"):
        fa_numba.attention_with_kvcache(**inputs, v=inputs["k"][..., :8] + 1)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("k_scale", [0.01, [0.01, 0.02]])
@pytest.mark.parametrize("attend", [fa_numba.attention_with_kvcache, reference.attention_with_kvcache])
def test_k_scale_serves_the_values_too(target, attend, k_scale):
    q, k = normal(np.random.default_rng(0), (2, 1, 5, 2, 16), np.float32)
    cache = np.zeros(k.shape, FLOAT8)
    out, exact = attend(q, cache, cache[..., :8], k=k, cache_seqlens=0, k_scale=k_scale), reference.attention(q, k, k)
    assert np.linalg.norm(out - exact[..., :8]) < 0.05 * np.linalg.norm(exact[..., :8])


@pytest.mark.only_on("cpu")
def test_what_would_give_one_number_two_meanings_is_refused(target):
    q, k = np.ones((2, 1, 5, 2, 16), np.float32)
    cache, table = np.zeros(k.shape, FLOAT8), np.ones((5, 2), np.float32)
    good = {"q": q, "k_cache": cache, "v_cache": cache[..., :8], "k": k, "cache_seqlens": 0}
    for changes, message in [
        ({"v_scale": 2.0}, "pass k_scale and no v_scale"),
        ({"rotary_cos": table, "rotary_sin": table}, "rotate the last features of q and k beforehand"),
        ({"v": k[..., ::2]}, "the new v would overwrite the new k"),
        ({"v": k[..., :8], "v_cache": cache[..., ::2]}, "the new v would overwrite the new k"),
    ]:
        with pytest.raises(ValueError, match=message):
            fa_numba.attention_with_kvcache(**good | changes)
    assert not cache.view(np.uint8).any()


@pytest.mark.only_on("cpu")
def test_the_reference_appends_to_its_copy_of_a_latent_cache_on_a_gpu(target):
    q, k = normal(np.random.default_rng(0), (2, 1, 5, 2, 16), np.float32)
    cache = np.zeros(k.shape, FLOAT8)
    on_host = cache, cache[..., :8]
    like_cupy = [SimpleNamespace(get=view.copy, data=SimpleNamespace(ptr=view.ctypes.data)) for view in on_host]
    found, expected = (
        reference.attention_with_kvcache(q, *caches, k=k, cache_seqlens=0, k_scale=0.01)
        for caches in (like_cupy, on_host)
    )
    np.testing.assert_array_equal(found, expected)
