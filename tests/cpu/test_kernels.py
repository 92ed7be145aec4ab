"""What is particular to the CPU's kernels. The tests in backends/ and decoding/ run on them too."""

import ml_dtypes
import numpy as np
import pytest

import fa_numba
from fa_numba.backends.cpu import forward_plan
from tests.cases import Case, assert_same_bits, cases, forward_only, int32, viewed
from tests.targets import Target

CPU = Target("cpu")


@pytest.mark.parametrize("scale", [1e38, -1e38, 3e38, 1e20])
@cases(Case(40, 50, dtype="float32"), Case(40, 50, causal=True, features="bias alibi"), Case(1, 700, dtype="bfloat16"))
def test_huge_scale_picks_the_best_key(case, scale):
    inputs = case.but(scale=scale).inputs()
    results = CPU.results(**inputs)
    expected = fa_numba.reference.attention(**forward_only(inputs))
    assert np.isin(expected, inputs["v"].astype(np.float64)).all(), "each output is one row of v"
    np.testing.assert_array_equal(results["out"].astype(np.float64), expected)
    assert not np.isnan(results["lse"]).any()
    assert all(np.isfinite(results[name]).all() for name in ("dq", "dk", "dv"))


@pytest.mark.parametrize("size", [16, 48, 128, (32, 160)], ids=str)
def test_dead_blocks_are_never_read(size):
    """A tile that was computed and then masked would multiply these NaNs by zero."""
    inputs, (queries, keys) = Case(320, 480, dtype="float32").inputs(), np.broadcast_to(size, 2)
    blocks = np.random.default_rng(0).random((-(-320 // queries), -(-480 // keys))) < 0.6
    blocks[:, 0], blocks[:, 1] = True, False
    inputs["block_mask"] = fa_numba.BlockMask(blocks, size)
    clean = CPU.check(**inputs)
    inputs["k"][:, keys : 2 * keys] = inputs["v"][:, keys : 2 * keys] = np.nan
    assert_same_bits(CPU.results(**inputs), clean)


def test_tiles_outside_the_window_are_skipped():
    inputs = Case(600, 600, dtype="float32", causal=True, window=(100, 0)).inputs()
    clean = CPU.check(**inputs)
    inputs["v"][:, :100] = inputs["v"][:, 500:] = np.nan
    results = CPU.results(**inputs)
    for name in ("out", "dq"):
        np.testing.assert_array_equal(results[name][:, 224:480], clean[name][:, 224:480])


@pytest.mark.parametrize("n_q", range(1, 10))
@pytest.mark.parametrize("features", ["sinks", "softcap alibi bias mask dropout padded"])
def test_few_queries_over_several_splits(n_q, features):
    window = (1200, 0) if n_q % 2 else None
    case = Case(n_q, 1700, 2, 6, 2, d=40, d_v=23, causal=True, window=window, features=features)
    inputs = forward_only(case.inputs())
    inputs["k"][:, -100:] *= 3  # so that the splits' maxima differ
    CPU.check(**inputs)


def test_decoding_does_not_depend_on_the_batch():
    inputs, lengths = Case(1, 3000, batch=3, heads=4, kv_heads=2).inputs(), int32(1100, 3000, 5)
    q, k, v = (inputs[name] for name in "qkv")
    together = fa_numba.attention_with_kvcache(q, k, v, cache_seqlens=lengths)
    for n, length in enumerate(lengths):
        alone = fa_numba.attention_with_kvcache(q[n : n + 1], k[n : n + 1, :length], v[n : n + 1, :length])
        np.testing.assert_array_equal(alone[0], together[n])


def at_odd_addresses(array):
    records = np.zeros(array.shape, [("spare", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize("page_size", [None, 80])
@pytest.mark.parametrize(("dtype", "d", "d_v"), [("float32", 64, 32), ("float32", 96, 128), ("float64", 32, 48)])
def test_decoding_in_place_gives_the_bits_of_copied_tiles(monkeypatch, dtype, d, d_v, page_size):
    plans, plan = [], forward_plan._in_place
    monkeypatch.setattr(forward_plan, "_in_place", lambda *arguments: plans.append(plan(*arguments)) or plans[-1])
    inputs = Case(1, 1200, batch=3, heads=2, kv_heads=2, d=d, d_v=d_v, dtype=dtype).inputs()
    q, caches = inputs["q"], [inputs["k"], inputs["v"]]
    options = {"cache_seqlens": int32(1200, 701, 5), "window": (1000, 0)}
    for cache in caches:
        cache[1, 701:] = cache[2, 5:] = np.nan
    if page_size:
        caches = [cache.reshape(-1, page_size, *cache.shape[2:])[::-1] for cache in caches]
        options["page_table"] = np.arange(len(caches[0]), dtype=np.int32)[::-1].reshape(3, -1).copy()
    copied = fa_numba.attention_with_kvcache(q, *map(at_odd_addresses, caches), **options)
    expected = fa_numba.reference.attention_with_kvcache(q, *map(np.nan_to_num, caches), **options)
    np.testing.assert_allclose(copied, expected, rtol=0, atol=16 * np.finfo(dtype).eps)
    for view in ("shifted by 1", "rows 1 wider", "outer axes reversed"):
        placed = [viewed(cache, view) for cache in caches]
        np.testing.assert_array_equal(fa_numba.attention_with_kvcache(q, *placed, **options), copied)
    assert [each.is_present for each in plans] == [False, True, True, True]


def test_elements_at_odd_addresses():
    inputs = Case(40, 50, dtype="float32", features="bias sinks alibi padded dlse").inputs()
    shifted = {name: at_odd_addresses(value) for name, value in inputs.items() if isinstance(value, np.ndarray)}
    assert_same_bits(CPU.results(**inputs | shifted), CPU.check(**inputs))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_number_is_read_and_rounded_exactly(dtype):
    """Each output is the mean of two neighbouring numbers, which is a tie, or of one number with itself."""
    numbers = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 1, 1, 64)
    zeros = np.zeros((len(numbers), 2, 1, 64), dtype)
    for other in (numbers, np.roll(numbers, 1)):
        with np.errstate(all="ignore"):
            expected = ((numbers.astype(np.float32) + other.astype(np.float32)) / 2).astype(dtype)
        out = fa_numba.attention(zeros[:, :1], zeros, np.concatenate([numbers, other], 1))
        np.testing.assert_array_equal(out.astype(np.float32), expected.astype(np.float32))
