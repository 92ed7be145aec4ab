"""Both passes over chosen keys, on every device."""

import re

import numpy as np
import pytest

import fa_numba
from tests.accuracy import assert_accurate, by_name
from tests.cards import CARDS, Collector
from tests.cases import D128, VIEWS, Case, assert_same_bits, cases, forward_only, viewed
from tests.chosen_keys.lists import GROUPED, OPTIONS, inputs_of, inputs_of_step, on
from tests.decoding import steps
from tests.decoding.steps import Step
from tests.targets import Interpreted

pytestmark = pytest.mark.any_backend

LATENT = Case(n_q=2, n_k=90, heads=40, kv_heads=1, d=576, d_v=512, dtype="bfloat16", causal=True)


def latent_results(target, q, k, v, dout, **options):
    """`Target.results`, with v as a view of k on the device."""
    arguments = target.arguments(q=q, k=k, **options)
    arguments["v"] = target.view(arguments["k"], np.s_[..., : v.shape[-1]])
    (out, lse), pullback = fa_numba.attention_vjp(**arguments, return_lse=True)
    found = {"out": out, "lse": lse} | by_name(pullback(target.put(dout)))
    return {name: target.get(array) for name, array in found.items()}


def latent_inputs(case, entries=70):
    inputs = inputs_of(case, entries, 1)
    return inputs | {"v": inputs["k"][..., : case.d_v]}


@cases(
    GROUPED,
    GROUPED.but(n_q=9, n_k=40, causal=True, layout="bhsd"),
    GROUPED.but(window=(60, 3), align="top_left", heads=1, kv_heads=1),
    GROUPED.but(batch=3, causal=True, features=f"{OPTIONS} packed"),
    GROUPED.but(n_k=50, dtype="float64", features="softcap sinks dlse mask padded"),
    wide=(
        GROUPED.but(features=f"{OPTIONS} mask padded"),
        GROUPED.but(features="t5 documents"),
        GROUPED.but(dtype="float32", features=f"{OPTIONS} packed"),
        GROUPED.but(heads=32, **D128),
        GROUPED.but(n_q=2, heads=140, **D128),
        GROUPED.but(heads=24, d=256),
        GROUPED.but(d=96, d_v=36),
        GROUPED.but(d=192, d_v=128, heads=48, scale=-0.1),
        GROUPED.but(n_q=2, d=320, d_v=384),
        LATENT,
        LATENT.but(heads=3, dtype="float64"),
    ),
)
@pytest.mark.parametrize("entries, block", [(70, 1), (13, 7)])
def test_results(target, case, entries, block):
    target.check(**on(target, inputs_of(case, entries, block)))


@pytest.mark.wide
@pytest.mark.parametrize("features", ["", f"{OPTIONS} packed"])
def test_16_bits_without_tensor_cores(target, features):
    target.check(**on(target, inputs_of(GROUPED.but(features=features), 13, 7), "portable"))


@pytest.mark.parametrize("entries, block", [(4, 128), (1, 1000), (1, 1), (0, 4)])
def test_long_blocks_and_short_lists(target, entries, block):
    """The first two are split, since so few queries leave a GPU idle."""
    target.check(**on(target, inputs_of(GROUPED.but(n_q=2, n_k=700, batch=1), entries, block)))


@cases(
    GROUPED.but(n_q=70, n_k=300, causal=True),
    GROUPED.but(n_q=20, batch=3, window=(90, 3), features=f"{OPTIONS} packed"),
    wide=(
        GROUPED.but(n_q=40, features=f"{OPTIONS} mask padded", d=96, d_v=36),
        GROUPED.but(n_q=40, features="t5 documents"),
        GROUPED.but(n_q=300, n_k=400, batch=1, heads=32, causal=True, **D128),
    ),
)
@pytest.mark.parametrize("block", [64, 192])
def test_blocks_of_whole_tiles_are_walked_by_keys(target, case, block):
    target.check(**on(target, inputs_of(case, 3, block)))
    assert target.kind != "interpreted" or "chosen_backward_by_keys" in {each.name for each in target.device.launches}


@pytest.mark.parametrize("case", [GROUPED.but(n_q=0), GROUPED.but(n_k=0), GROUPED.but(batch=0)], ids=str)
def test_no_query_or_no_key(target, case):
    target.check(**on(target, inputs_of(case, 3, 4)))


@cases(
    LATENT,
    wide=(
        LATENT.but(heads=128),
        LATENT.but(heads=5),
        LATENT.but(d=512, features="sinks"),
        GROUPED.but(d=128, d_v=64),
    ),
)
def test_values_that_are_part_of_the_keys(target, case):
    inputs = on(target, latent_inputs(case))
    assert_accurate(latent_results(target, **inputs), **inputs)


@pytest.mark.parametrize("backend", ["mma", pytest.param("portable", marks=pytest.mark.wide)])
def test_keys_that_nobody_chose_are_not_read(target, backend):
    inputs = on(target, inputs_of(GROUPED, 6, 4), backend)
    inputs["key_indices"][inputs["key_indices"] % 2 == 0] = -1
    is_chosen, spoiled = np.arange(GROUPED.n_k)[:, None, None] // 4 % 2 == 1, {}
    for name in "kv":
        spoiled[name] = np.where(is_chosen, inputs[name], np.float16(np.nan))
    assert_accurate(target.results(**inputs | spoiled), **inputs)


@pytest.mark.parametrize(
    "backend, entries, block",
    [("mma", 100, 1), ("mma", 3, 64), pytest.param("portable", 100, 1, marks=pytest.mark.wide)],
)
def test_keys_and_values_with_a_large_mean(target, backend, entries, block):
    """Without the correction of `key_offsets`, the mean would multiply the error in each row's sum of dS."""
    inputs = on(target, inputs_of(GROUPED, entries, block), backend)
    inputs |= {name: inputs[name] + np.float16(30) for name in "kv"}
    dq = target.check(**inputs)["dq"]
    exact = fa_numba.reference.attention_backward(**inputs).dq
    assert np.linalg.norm(dq - exact) < 0.03 * np.linalg.norm(exact)


@pytest.mark.parametrize("index", [np.s_[0], np.s_[0, 0], np.s_[:, :1], np.s_[1, 1, 1]])
def test_lists_broadcast(target, index):
    inputs = inputs_of(GROUPED, 9, 4)
    target.check(**on(target, inputs | {"key_indices": inputs["key_indices"][index]}))


@pytest.mark.parametrize("view", [*VIEWS[5:], pytest.param("int64", marks=pytest.mark.wide), "list"])
def test_lists_in_any_form(target, view):
    inputs = on(target, forward_only(inputs_of(GROUPED, 9, 4)))
    indices = inputs["key_indices"]
    other = indices.tolist() if view == "list" else indices.astype(view) if view == "int64" else viewed(indices, view)
    assert_same_bits(target.results(**inputs | {"key_indices": other}), target.results(**inputs))


CACHE = Step(levels=(70, 0, 500), heads=6)


@pytest.mark.parametrize(
    "step",
    [
        CACHE.but(n_q=(1, 0, 6), page=16, scales="arrays", window=(400, 0)),
        *(
            pytest.param(step, marks=pytest.mark.wide)
            for step in (
                CACHE.but(n_q=3, features="slots pads softcap alibi sinks", pairs=16),
                CACHE.but(page=1, num_splits=3, appended=0, layout="bhsd"),
                CACHE.but(page=16, dtype="float64"),
                CACHE.but(page=16, dtype="float32", scales="numbers"),
                *(
                    CACHE.but(heads=heads, kv_heads=1, d=576, d_v=512, latent=True, page=64, scales=scales)
                    for heads in (16, 64)
                    for scales in (None, "numbers")
                ),
            )
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("entries, block", [(20, 1), (60, 8)])
def test_caches(target, step, entries, block):
    steps.check(target, **on(target, inputs_of_step(step, entries, block)))


@pytest.mark.only_on("cpu")
def test_the_host_is_deterministic_on_any_number_of_threads(target, monkeypatch):
    inputs = inputs_of(GROUPED.but(n_q=300, batch=1, dtype="float64", features="deterministic"), 100, 1)
    found = target.check(**inputs)
    monkeypatch.setattr(fa_numba.runtime.cpu.threads, "thread_count", lambda: 1)
    assert_same_bits(target.results(**inputs), found)


MODELS = {
    "DeepSeek V3.2": LATENT.but(heads=128),
    "DeepSeek V4": LATENT.but(heads=64, d=512, features="sinks"),
    "Qwen4": GROUPED.but(heads=24, d=256, dtype="bfloat16"),
    "MiniMax-M3": GROUPED.but(heads=64, kv_heads=4, **D128),
    "MiniMax-M3's heads, on small blocks": GROUPED.but(heads=64, kv_heads=4, **D128),
}


@pytest.mark.parametrize(
    "model, card",
    [
        pytest.param(model, card, marks=() if (model, card) == ("DeepSeek V3.2", "sm_90") else pytest.mark.exhaustive)
        for model in MODELS
        for card in ("sm_90", "sm_80", "sm_89")
    ],
)
def test_nothing_is_spilled_or_serialised(model, card):
    target, case = Interpreted("mma", CARDS[card]), MODELS[model]
    target.device = Collector(CARDS[card])
    if case.d_v:
        latent_results(target, **latent_inputs(case))
    else:
        target.results(**inputs_of(case, 9, 128 if model == "MiniMax-M3" else 4))
    logs = [binary.log for binary in target.device.binaries if binary.name.startswith("chosen")]
    assert len(logs) == 2
    has_wgmma = card == "sm_90" and (case.d_v is not None or model == "MiniMax-M3")
    assert any("wgmma" in binary.ptx for binary in target.device.binaries) == has_wgmma
    assert [log for log in logs if re.search(r"C75\d\d|\b[1-9]\d* bytes spill stores", log)] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("card", ["sm_75", "sm_80", "sm_89"])
def test_other_cards(card):
    with Interpreted("mma", CARDS[card]).opened() as target:
        target.check(**inputs_of(GROUPED.but(causal=True), 13, 7))
        target.check(**inputs_of(GROUPED.but(causal=True), 3, 64))
        if card != "sm_75":
            inputs = latent_inputs(LATENT)
            assert_accurate(latent_results(target, **inputs), **inputs)
