"""Many steps in a row, and what a server relies on: graphs, no waiting, and results that the batch cannot change."""

import threading

import numpy as np
import pytest

import fa_numba
from tests.accuracy import assert_accurate
from tests.cases import Case, assert_same_bits, cases, forward_only, int32, normal
from tests.decoding.steps import BFLOAT, CACHES, PACKED, UNEVEN, Step, check, judged, results

pytestmark = pytest.mark.any_backend
on_gpu = pytest.mark.only_on("gpu")


def _rotated(tokens, angles):
    turned = tokens.astype(np.float64).view(np.complex128) * np.exp(1j * angles)[:, None]
    return turned.view(np.float64).astype(tokens.dtype)


@pytest.mark.parametrize("cache", ["contiguous", "paged", "integer length"])
def test_token_by_token_equals_one_causal_call(target, cache):
    """After a prompt, in steps of one token and of a few, across the edges of tiles and pages."""
    steps, rng = [8] * 7 + [1] * 12 + [3, 1, 5, 1, 1, 1], np.random.default_rng(0)
    whole = forward_only(Case(80, 80, batch=2, heads=4, kv_heads=2, causal=True).inputs())
    angles = rng.uniform(0, 2 * np.pi, (80, 32))
    kept = {name: np.full((10, 16, 2, 64) if cache == "paged" else (2, 80, 2, 64), np.nan, "f2") for name in CACHES}
    kept |= {"rotary_cos": np.cos(angles).astype(np.float32), "rotary_sin": np.sin(angles).astype(np.float32)}
    if cache == "paged":
        kept["page_table"] = int32(*rng.permutation(10)).reshape(2, 5)
    kept, parts = target.arguments(**kept), []
    for count, stop in zip(steps, np.cumsum(steps), strict=True):
        new = {name: target.put(whole[name][:, stop - count : stop].copy()) for name in "qkv"}
        level = stop - count if cache == "integer length" else target.put(int32(stop - count, stop - count))
        parts.append(fa_numba.attention_with_kvcache(**kept, **new, cache_seqlens=level, causal=True, return_lse=True))
    outs, lses = ([*map(target.get, arrays)] for arrays in zip(*parts, strict=True))
    whole |= {name: _rotated(whole[name], angles) for name in "qk"}
    assert_accurate({"out": np.concatenate(outs, 1), "lse": np.concatenate(lses, 2)}, **whole)


@pytest.mark.only_on("interpreted", "gpu")
@cases(
    Step(levels=(40, 450, 0, 700), num_splits=3),
    Step(levels=(40, 450, 0, 700), num_splits=1, page=16, n_q=2),
    Step(levels=(40, 450, 130, 9), num_splits=2, n_q=(70, 2, 20, 1)),
    wide=[BFLOAT.but(levels=tuple(range(50, 2000, 200)), num_splits=5)],
)
def test_with_fixed_splits_the_batch_changes_no_bit(target, case):
    inputs, is_packed = case.inputs(), isinstance(case.n_q, tuple)
    together = check(target, **inputs)
    for b in range(1, 4):
        own = slice(b, b + 1)
        tokens = slice(*inputs["cu_seqlens_q"][b : b + 2]) if is_packed else own
        alone = (
            inputs | {name: inputs[name][tokens] for name in "qkv"} | {"cache_seqlens": inputs["cache_seqlens"][own]}
        )
        if is_packed:
            alone["cu_seqlens_q"] = int32(0, case.n_q[b])
        if case.page:
            alone["page_table"] = inputs["page_table"][own]
        else:  # with less room, too
            alone |= {name: inputs[name][own, : case.levels[b] + 30] for name in CACHES}
        lse = together["lse"][:, tokens] if is_packed else together["lse"][own]
        assert_same_bits({"out": together["out"][tokens], "lse": lse}, results(target, **alone))


@on_gpu
@cases(
    Step(levels=(0,), spare=2000, pairs=32),
    UNEVEN.but(page=16, n_q=8),
    PACKED.but(spare=2000, pairs=8),
    PACKED.but(spare=2000, page=16),
)
def test_one_graph_serves_every_step(target, case):
    """Lengths grow by leaps, so that the keys are shared out differently each time."""
    rng, cupy, inputs = np.random.default_rng(0), target.cupy, case.inputs()
    inputs |= {name: normal(rng, inputs[name].shape, case.dtype) for name in CACHES}
    if case.page:
        inputs["page_table"] = int32(*rng.permutation(inputs["page_table"].size)).reshape(len(case.levels), -1)
    arguments = target.arguments(**inputs, return_lse=True)
    fa_numba.attention_with_kvcache(**arguments)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            out, lse = fa_numba.attention_with_kvcache(**arguments)
        finally:
            graph = stream.end_capture()
    for growth in (1, 2, 3, 70, 600, 1200):
        inputs |= {name: arguments[name].get() for name in CACHES}
        changed = {name: normal(rng, inputs[name].shape, case.dtype) for name in "qkv"}
        changed["cache_seqlens"] = inputs["cache_seqlens"] + int32(*rng.integers(1, growth + 1, len(case.levels)))
        if "cu_seqlens_q" in inputs:
            changed["cu_seqlens_q"] = int32(0, *np.cumsum(rng.permutation(case.n_q)))
        for name, array in changed.items():
            arguments[name].set(array)
        inputs |= changed
        cupy.cuda.Device().synchronize()
        graph.launch(stream)
        stream.synchronize()
        judged({"out": out.get(), "lse": lse.get()} | {name: arguments[name].get() for name in CACHES}, **inputs)


@on_gpu
@cases(UNEVEN.but(page=16, pairs=8), PACKED)
def test_warm_step_returns_while_its_stream_is_busy(target, case):
    inputs = case.inputs()
    arguments = target.arguments(**inputs)
    out = target.on_a_busy_stream(lambda: fa_numba.attention_with_kvcache(**arguments))
    np.testing.assert_array_equal(out.get(), fa_numba.attention_with_kvcache(**target.arguments(**inputs)).get())


@on_gpu
@cases(Step(levels=(3000,), pairs=32), UNEVEN)
def test_steps_that_overlap_on_the_card_give_the_same_bits(target, case):
    """Each kernel starts before the last has ended, and each step reuses the workspace of the one before."""
    inputs = case.inputs()
    arguments, cupy = target.arguments(**inputs), target.cupy
    queries = [target.put(inputs["q"] * sign) for sign in (1, -1)]
    expected = [fa_numba.attention_with_kvcache(**arguments | {"q": q}).get() for q in queries]
    returned, pool = threading.Event(), cupy.cuda.MemoryPool()  # unlike the target's allocator, it launches nothing
    with cupy.cuda.using_allocator(pool.malloc), cupy.cuda.Stream() as stream:
        cupy.empty(2**26, np.uint8)  # stocks the pool
        stream.launch_host_func(lambda _: returned.wait(5), None)  # lets the queue fill
        outs = [fa_numba.attention_with_kvcache(**arguments | {"q": queries[turn % 2]}) for turn in range(100)]
        returned.set()
        stream.synchronize()
    for turn, out in enumerate(outs):
        np.testing.assert_array_equal(out.get(), expected[turn % 2])
