"""flash-attn's functions on NumPy's and CuPy's arrays and on PyTorch's tensors."""

import inspect
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import fa_numba
from fa_numba.integrations import flash_attn
from tests.accuracy import assert_accurate
from tests.cases import int32, normal
from tests.examples import examples

COMMON = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {  # of flash-attn 2.8
    "flash_attn_func": f"q, k, v, {COMMON}",
    "flash_attn_kvpacked_func": f"q, kv, {COMMON}",
    "flash_attn_qkvpacked_func": f"qkv, {COMMON}",
    "flash_attn_varlen_func": f"q, k, v, {LENGTHS}, {COMMON}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {LENGTHS}, {COMMON}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {COMMON}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, "
    "causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
}
PREFILL = list(SIGNATURES)[:6]
SLOPES = np.array([0.25, 0.03], np.float32)
OFFSETS_Q, OFFSETS_K = int32(0, 20, 20, 90), int32(0, 45, 50, 90)


@pytest.fixture(params=["numpy", "cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "cuda"))])
def library(request):
    """Moves NumPy arrays to a library and back. "cpu" and "cuda" are PyTorch's."""
    if request.param == "numpy":
        return SimpleNamespace(put=np.copy, get=np.asarray, has_autograd=False)
    if request.param == "cupy":
        import cupy

        return SimpleNamespace(put=cupy.asarray, get=cupy.asnumpy, has_autograd=False)
    from tests.integrations import places

    if request.param == "cuda" and not places.torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    return SimpleNamespace(put=lambda array: places.put(array, request.param), get=places.get, has_autograd=True)


def halves(*shapes):
    rng = np.random.default_rng(0)
    return [normal(rng, shape, "float16") for shape in shapes]


@pytest.mark.quick
def test_signatures_are_flash_attns():
    assert flash_attn.__all__ == [*SIGNATURES, "install"]
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
        assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == expected


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ((0.0, None, False, (-1, -1), 0.0, None), {}),
        ((0.0, 0.2, True, (9, 5), 0.0, None), {"scale": 0.2, "window": (9, 0)}),
        ((0.0, None, False, (-2, 3), 5.0, SLOPES), {"window": (None, 3), "softcap": 5.0, "alibi_slopes": SLOPES}),
    ],
    ids=["plain", "causal window", "softcap alibi"],
)
@pytest.mark.parametrize("name", PREFILL)
def test_each_function_with_positional_arguments(library, name, theirs, ours):
    tokens = (90,) if "varlen" in name else (2, 45)
    q, k, v, dout = halves(*[(*tokens, 2, 64)] * 4)
    groups = {"qkvpacked": [[q, k, v]], "kvpacked": [[q], [k, v]]}.get(name.split("_")[-2], [[q], [k], [v]])
    inputs = [library.put(np.stack(group, -3) if len(group) > 1 else group[0]) for group in groups]
    lengths = []
    if "varlen" in name:
        offsets = [OFFSETS_Q] if len(groups) == 1 else [OFFSETS_Q, OFFSETS_K]
        lengths = [*map(library.put, offsets), *[70] * len(offsets)]
        ours = ours | {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[-1]}
    if library.has_autograd:
        inputs = [tensor.requires_grad_() for tensor in inputs]
    options = [library.put(value) if isinstance(value, np.ndarray) else value for value in theirs]
    out, lse, probabilities = getattr(flash_attn, name)(*inputs, *lengths, *options, False, True)
    assert type(out) is type(inputs[0]) and probabilities.shape == (0,)
    results = {"out": library.get(out), "lse": library.get(lse)}
    np.testing.assert_array_equal(library.get(getattr(flash_attn, name)(*inputs, *lengths, *options)), results["out"])
    if library.has_autograd:
        out.backward(library.put(dout))
        stacked = np.concatenate([library.get(tensor.grad).reshape(*tokens, -1, 2, 64) for tensor in inputs], -3)
        results |= dict(zip(("dq", "dk", "dv"), np.moveaxis(stacked, -3, 0), strict=True))
    assert_accurate(results, q, k, v, dout if library.has_autograd else None, **ours)


def test_dropout_needs_no_seed(library):
    q, k = map(library.put, halves(*[(2, 90, 2, 64)] * 2))
    ones = library.put(np.ones((2, 90, 2, 64), np.float16))
    first, second = (library.get(flash_attn.flash_attn_func(q, k, ones, 0.25)).astype(float) for _ in range(2))
    assert abs(first.mean() - 1) < 0.03 < first.std() and (first != second).any()


@pytest.mark.parametrize("kind", ["slots", "pages"])
def test_the_cache_is_appended_to_in_place(library, kind):
    q, k, v, *caches = halves((2, 3, 2, 64), *[(2, 3, 1, 64)] * 2, *[(4, 32, 1, 64)] * 2)
    angles = np.outer(np.arange(64), 0.5 ** np.arange(16))
    cos, sin = np.cos(angles).astype(np.float16), np.sin(angles).astype(np.float16)
    ours = {"k": k, "v": v, "rotary_cos": cos, "rotary_sin": sin, "cache_seqlens": int32(20, 9)}
    ours |= {"cache_batch_idx": None, "cache_leftpad": None, "page_table": None}
    ours |= (
        {"page_table": int32([3, 0], [1, 2])}
        if kind == "pages"
        else {"cache_batch_idx": int32(3, 1), "cache_leftpad": int32(2, 0)}
    )
    given = {name: None if array is None else library.put(array) for name, array in ours.items()}
    own, other = ([library.put(cache) for cache in caches] for _ in range(2))
    out, lse = flash_attn.flash_attn_with_kvcache(
        library.put(q), *own, *given.values(), 0.2, True, (15, -1), 0.0, False, None, 0, True
    )
    ours |= {"scale": 0.2, "causal": True, "window": (15, None), "rotary_interleaved": False, "return_lse": True}
    expected = fa_numba.attention_with_kvcache(q, *caches, **ours)
    for result, exact in zip((out, lse, *own), (*expected, *caches), strict=True):
        np.testing.assert_allclose(library.get(result), exact, atol=4e-3, rtol=2e-3)  # a few roundings, in both
    assert not np.array_equal(library.get(other[1]), caches[1])


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({}, int32(20, 9)),
        ({"alibi_slopes": SLOPES, "cache_leftpad": int32(2, 0)}, [30, 9]),  # the last queries would pass the tables
        ({"block_table": int32([1], [0])}, 9),
        ({"causal": True}, int32(20, 9)),
        ({"window_size": (-1, 2)}, 9),
    ],
    ids=["plain", "alibi", "pages", "causal", "window"],
)
def test_rotary_queries_have_flash_attns_positions(library, options, lengths, interleaved):
    """All the queries are at cache_seqlens, unless the call is causal or has a window."""
    q, k, v, *caches = halves((2, 5, 2, 64), *[(2, 2, 1, 64)] * 2, *[(2, 32, 1, 64)] * 2)
    turns = np.exp(1j * np.outer(np.arange(32), 0.8 ** np.arange(16)))
    cos, sin = turns.real.astype(np.float16), turns.imag.astype(np.float16)
    real, imaginary = (slice(0, 32, 2), slice(1, 32, 2)) if interleaved else (slice(16), slice(16, 32))

    def rotated(x, step):
        rows = np.reshape(lengths, (-1, 1, 1)) + step * np.arange(x.shape[1])[:, None]
        pairs, x = (x[..., real] + 1j * x[..., imaginary]) * (cos + 1j * sin)[rows], x.copy()
        x[..., real], x[..., imaginary] = pairs.real, pairs.imag
        return x

    def call(q, k, *tables):
        arguments = [*map(library.put, (q, *caches, k, v, *tables))]
        given = {"cache_seqlens": lengths, **options, "rotary_interleaved": interleaved, "return_softmax_lse": True}
        given |= {name: library.put(value) for name, value in given.items() if isinstance(value, np.ndarray)}
        results = flash_attn.flash_attn_with_kvcache(*arguments, **given)
        return map(library.get, (*results, *arguments[:3]))

    out, lse, q_after, *caches_after = call(q, k, cos, sin)
    step = int("causal" in options or "window_size" in options)
    exact_out, exact_lse, _, *exact_caches = call(rotated(q, step), rotated(k, 1))
    for result, exact in zip((out, lse, *caches_after), (exact_out, exact_lse, *exact_caches), strict=True):
        np.testing.assert_allclose(result, exact, atol=2e-3, rtol=2e-3)
    np.testing.assert_array_equal(q_after, q)


def test_settings_may_be_any_kind_of_number(library):
    q, k, v = map(library.put, halves(*[(2, 9, 2, 64)] * 3))

    def boxed(*values):
        return [library.put(np.array(value)) for value in values]

    rate, scale, window, cap, one = boxed(0.0, 0.25, [3, -1], 5.0, 1)
    expected = flash_attn.flash_attn_func(q, k, v, 0.0, 0.25, True, (3, -1), 5.0)
    for causal, sides in ((1, window), (one, tuple(window))):
        out, _, _ = flash_attn.flash_attn_func(q, k, v, rate, scale, causal, sides, cap, None, 0, 1)
        np.testing.assert_array_equal(library.get(out), library.get(expected))
    options = {"softmax_scale": scale, "causal": 1, "window_size": window, "softcap": cap, "rotary_interleaved": 0}
    out, _ = flash_attn.flash_attn_with_kvcache(q, k, v, num_splits=-one, return_softmax_lse=1, **options)
    np.testing.assert_allclose(library.get(out), library.get(expected), atol=2e-3)
    with pytest.raises(TypeError, match="causal must be True or False"):
        flash_attn.flash_attn_func(q, k, v, causal="no")


def test_autocast_applies_only_to_dtypes_that_flash_attn_refuses():
    from tests.integrations.places import randn, torch

    (q,) = randn("cpu", (1, 9, 2, 64))
    expected = flash_attn.flash_attn_func(*[q.half()] * 3)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(flash_attn.flash_attn_func(*[q.half()] * 3), expected, rtol=0, atol=0)
        assert flash_attn.flash_attn_func(q, q, q.bfloat16()).dtype == torch.bfloat16


def test_rotary_queries_compile_whole():
    from tests.integrations.places import assert_close, randn, torch

    def step(k_cache, v_cache):
        return flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, q, q, cos, sin, torch.tensor([4, 9]))

    q, cos, sin, caches = randn("cpu", (2, 3, 2, 64), (16, 32), (16, 32), (2, 2, 16, 2, 64))
    fast = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_close([fast(*map(torch.clone, caches))], [step(*caches)])


def test_varlen_reads_pages(library):
    q, k, v = halves((90, 2, 64), *[(9, 16, 2, 64)] * 2)
    table = np.random.default_rng(0).permutation(9).astype(np.int32).reshape(3, 3)
    arguments = [*map(library.put, (q, k, v, OFFSETS_Q, OFFSETS_K)), 70, 45]
    options = {"causal": True, "block_table": library.put(table)}
    out, lse, _ = flash_attn.flash_attn_varlen_func(*arguments, return_attn_probs=True, **options)
    in_use = np.arange(48) < np.diff(OFFSETS_K)[:, None]
    k, v = (pages[table].reshape(3, 48, 2, 64)[in_use] for pages in (k, v))
    results = {"out": library.get(out), "lse": library.get(lse)}
    assert_accurate(results, q, k, v, causal=True, cu_seqlens_q=OFFSETS_Q, cu_seqlens_k=OFFSETS_K)
    listed = (*arguments[:3], OFFSETS_Q.tolist(), OFFSETS_K.tolist(), *arguments[5:])
    np.testing.assert_array_equal(library.get(flash_attn.flash_attn_varlen_func(*listed, **options)), results["out"])
    with pytest.raises(ValueError, match="take no dropout"):
        flash_attn.flash_attn_varlen_func(*arguments, dropout_p=0.1, **options)


def test_it_compiles_whole():
    from tests.integrations.places import assert_close, randn, torch, with_gradients

    def block(qkv):
        return flash_attn.flash_attn_varlen_qkvpacked_func(qkv, offsets, 70, causal=True, window_size=(9, -1))

    offsets, (qkv,) = torch.tensor(OFFSETS_Q), randn("cpu", (90, 3, 2, 64))
    fast = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(fast, qkv), with_gradients(block, qkv))


def test_bad_input():
    (qkv,) = halves((2, 5, 3, 2, 64))
    with pytest.raises(ValueError, match=r"kv has shape \(2, 5, 3, 2, 64\); it must be \(batch, tokens, 2, heads"):
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)
    with pytest.raises(ValueError, match=r"q has shape \(5, 2, 64\); it must be \(batch, tokens, heads"):
        flash_attn.flash_attn_func(*[qkv[0, :, 0]] * 3)
    with pytest.raises(TypeError, match="window_size must be a pair"):
        flash_attn.flash_attn_qkvpacked_func(qkv, window_size=128)
    with pytest.raises(ValueError, match="softcap must be positive"):
        flash_attn.flash_attn_qkvpacked_func(qkv, softcap=-1.0)


def test_the_examples_run_and_arrays_need_no_pytorch(pytestconfig):
    code = examples(pytestconfig, "flash-attn.md") + "import sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=pytestconfig.rootpath, timeout=120)
