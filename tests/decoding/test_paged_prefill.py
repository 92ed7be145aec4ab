"""Prefill through pages on `hopper`, which loads a tile of keys in boxes that each lie within one page.

A kernel is compiled for each size of box. `Step` fills unused rows and pages with NaN, and unused entries with -1.
"""

from unittest import mock

import numpy as np
import pytest

import fa_numba
from fa_numba.backends import choose
from tests.backends.test_hopper_assembly import troubles
from tests.cards import Collector
from tests.cases import assert_same_bits, cases
from tests.decoding.steps import BFLOAT, CACHES, Step, check, results

pytestmark = [pytest.mark.any_backend, pytest.mark.only_on("interpreted", "gpu")]
interpreted = pytest.mark.only_on("interpreted")
ON_HOPPER = {"backend": "hopper"}
CHUNK = Step(levels=(200, 0, 31), n_q=40, heads=2, kv_heads=1, page=16)
D128 = BFLOAT.but(levels=(300, 0), n_q=140, heads=4, page=16)


def in_slots(inputs):
    """The same call on contiguous caches."""
    table = inputs["page_table"]
    slots = {name: inputs[name][table].reshape(len(table), -1, *inputs[name].shape[2:]) for name in CACHES}
    return inputs | slots | {"page_table": None}


@pytest.fixture(autouse=True)
def needs_hopper(target):
    if getattr(target, "capability", (9, 0)) != (9, 0):
        pytest.skip("hopper needs compute capability 9.0")


@cases(
    CHUNK,
    CHUNK.but(levels=(7, 8, 9, 23, 24, 25, 88), spare=0),
    CHUNK.but(page=48, levels=(300, 55), window=(70, 0), kv_heads=2),
    CHUNK.but(page=80, levels=(1, 0), appended=0, causal=False),
    CHUNK.but(levels=(1100,), heads=1),
    wide=[
        D128,
        CHUNK.but(page=64),
        CHUNK.but(page=256, levels=(600, 216)),
        CHUNK.but(page=32, d=96),
        D128.but(page=64),
        D128.but(page=256),
        D128.but(features="softcap alibi sinks", window=(100, 0)),
    ],
    exhaustive=[D128.but(d=192, d_v=128), D128.but(d=256), D128.but(d=512), CHUNK.but(d=59)],
)
def test_pages_give_the_bits_of_a_contiguous_cache(target, case):
    inputs = case.inputs() | ON_HOPPER
    assert_same_bits(check(target, **inputs), results(target, **in_slots(inputs)), ["out", "lse"])


def test_pages_with_heads_second(target):
    check(target, **CHUNK.but(layout="bhsd", kv_heads=2, pairs=8).inputs() | ON_HOPPER)


@interpreted
def test_only_the_tokens_held_are_read(target):
    arguments = target.arguments(**CHUNK.but(heads=1, appended=0, causal=False).inputs() | ON_HOPPER)
    fa_numba.attention_with_kvcache(**arguments)
    launch, _ = target.device.launches
    assert [launch.traffic(arguments[name]).read for name in CACHES] == [sum(CHUNK.levels) * CHUNK.d * 2] * 2


@cases(
    CHUNK.but(page=1, window=(70, 0)),
    CHUNK.but(page=24, levels=(70, 9, 0, 130), n_q=(1, 0, 75, 3)),
    CHUNK.but(page=None, scales="arrays", features="slots pads", d=48, d_v=32),
    CHUNK.but(page=7, dtype="float32", levels=(70, 9, 0, 130), n_q=(1, 0, 75, 3)),
    wide=[
        D128.but(page=1),
        D128.but(scales="numbers", pairs=8),
        D128.but(scales="arrays", features="softcap alibi sinks", window=(100, 0)),
        D128.but(dtype="float32", page=None, features="slots pads"),
        CHUNK.but(levels=(2100,), heads=1, scales="arrays", d=512),
    ],
)
def test_caches_that_hopper_copies(target, case):
    check(target, **case.inputs() | ON_HOPPER)


@cases(CHUNK.but(n_q=1, page=7, dtype="float32", appended=0), wide=[CHUNK.but(page=7, scales="arrays", appended=0)])
def test_a_wrong_page_of_a_copied_cache_is_reported(target, case):
    inputs = case.inputs() | ON_HOPPER
    inputs["page_table"][0, 1] = 10**6
    out = results(target, **inputs)["out"]
    assert "page_table" in target.reported() and np.isnan(out[0]).all() and np.isfinite(out[1:]).all()


@interpreted
def test_a_mixed_batch_copies_only_its_prompts(target):
    case = CHUNK.but(page=1, levels=(70, 9, 130), n_q=(1, 75, 3), appended=0)
    arguments = target.arguments(**case.inputs())
    with mock.patch.object(choose, "_ROWS_FOR_A_COPY", 0):
        fa_numba.attention_with_kvcache(**arguments)
    copies = [launch for launch in target.device.launches if launch.name == "copy_tokens"]
    assert sum(launch.traffic(arguments["k_cache"]).read for launch in copies) == 9 * case.d * 2


def test_pool_that_only_mma_reads_in_place(target):
    """Its pages are not a whole number of tokens apart."""
    inputs = CHUNK.inputs()
    pool = inputs["v_cache"]
    inputs["v_cache"] = np.pad(pool.reshape(len(pool), -1), [(0, 0), (0, 8)])[:, :-8].reshape(pool.shape)
    check(target, **inputs | ON_HOPPER)
    check(target, **inputs)


@interpreted
@cases(
    CHUNK,
    D128,
    exhaustive=[D128.but(page=64), D128.but(page=256), *(D128.but(d=d) for d in (192, 256, 512))],
)
def test_what_ptxas_makes_of_the_kernels(target, case):
    target.device = Collector()
    fa_numba.attention_with_kvcache(**target.arguments(**case.but(appended=0).inputs() | ON_HOPPER))
    assert {binary.name for binary in target.device.binaries} == {"hopper_forward", "check_sequences"}
    assert not any(troubles(binary, 0) for binary in target.device.binaries)


@pytest.mark.parametrize(("backend", "page"), [("hopper", 16), ("hopper", 8), ("mma", 16), ("portable", 16)])
def test_pages_before_the_window_may_hold_anything(target, backend, page):
    inputs = CHUNK.but(levels=(180,), window=(10, 0), page=page).inputs() | {"backend": backend}
    stale = {name: inputs[name].copy() for name in CACHES}
    for cache in stale.values():
        cache[inputs["page_table"][0, : 160 // page]] = np.nan
    ours, right = (results(target, **each)["out"] for each in (inputs | stale, inputs))
    assert np.isfinite(right).all() and np.array_equal(ours, right)
