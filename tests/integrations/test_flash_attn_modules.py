"""`flash_attn.install()`, and the modules that it offers besides the seven functions."""

import inspect
import sys
import types

import pytest

from tests.integrations.places import assert_close, everywhere, get, randn, torch, with_gradients

# isort: split
from fa_numba import reference
from fa_numba.integrations.flash_attn import (
    flash_attn_func,
    install,
    padding,
    passes,
    rotary_layers,
    version_3,
    version_4,
)
from fa_numba.integrations.torch import attention, attention_with_kvcache
from tests.integrations.programs import run_program

SHAPES = [(2, 20, 4, 64), (2, 30, 2, 64), (2, 30, 2, 64)]
DESCALES, SCORES = "q_descale k_descale v_descale", "window_size attention_chunk softcap"
REST = f"softmax_scale causal qv {DESCALES} {SCORES} num_splits pack_gqa deterministic sm_margin return_attn_probs"
PARAMETERS = {  # of FlashAttention-3
    "flash_attn_func": f"q k v {REST}",
    "flash_attn_varlen_func": f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k {REST}",
    "flash_attn_qkvpacked_func": f"qkv softmax_scale causal {DESCALES} {SCORES} deterministic num_heads_q sm_margin "
    "return_attn_probs",
    "flash_attn_with_kvcache": "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx "
    f"cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens {DESCALES} softmax_scale "
    f"causal {SCORES} rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse",
}
INSTALL = """
from fa_numba.integrations import flash_attn as ours
ours.install()
"""
SPY = """
import torch
from fa_numba.integrations.torch import passes
runs, forward = [], passes.forward
passes.forward = lambda *call: runs.append(call) or forward(*call)
torch.manual_seed(0)
def assert_near(result, expected):
    assert runs and (result.float() - expected.float()).norm() < 0.02 * expected.float().norm()
    runs.clear()
"""


def integers(place, *values):
    return torch.tensor(values, dtype=torch.int32, device=place)


def exact(*tensors, **options):
    return torch.from_numpy(reference.attention(*(get(each.detach()) for each in tensors), **options))


def test_install_offers_the_modules_and_their_versions():
    run_program(f"""{INSTALL}
ours.install()
import importlib.metadata, importlib.util, sys
import flash_attn
assert flash_attn.flash_attn_func is ours.flash_attn_func and "torch" not in sys.modules
assert importlib.metadata.version("flash-attn") == flash_attn.__version__ == "2.8.3"
assert importlib.metadata.packages_distributions()["flash_attn_interface"] == ["flash_attn_3"]
assert importlib.util.find_spec("flash_attn.ops") is None and not hasattr(flash_attn, "ops")
assert flash_attn.flash_attn_interface.flash_attn_func is ours.flash_attn_func
from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from flash_attn.cute import flash_attn_varlen_func
from flash_attn.flash_attn_interface import _wrapped_flash_attn_varlen_backward, flash_attn_with_kvcache
from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
from flash_attn_interface import flash_attn_func
assert flash_attn_func is ours.version_3.flash_attn_func
ours.install()
""")


@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_interface"])
def test_install_refuses_after_the_real_one(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    with pytest.raises(RuntimeError, match=f"{name} is already imported"):
        install()


@everywhere
def test_transformers_runs_its_flash_attention_on_ours(place):
    """Transformers asks for a GPU, which the CPU's run claims to have."""
    pytest.importorskip("transformers")
    run_program(f"""{INSTALL}{SPY}
import copy
from transformers.utils import import_utils
if "{place}" == "cpu":
    import_utils.is_torch_cuda_available, torch.cuda.get_device_capability = lambda: True, lambda *_: (9, 0)
from transformers import AutoConfig, AutoModel
sizes = dict(vocab_size=99, hidden_size=128, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
config = AutoConfig.for_model("mistral", **sizes, num_key_value_heads=1, sliding_window=8, initializer_range=0.1)
def build(name):
    torch.manual_seed(0)
    return AutoModel.from_config(copy.deepcopy(config), dtype=torch.float16, attn_implementation=name).to("{place}")
model = build("sdpa")
tokens = torch.randint(99, (2, 20), device="{place}")
real = torch.arange(20, device="{place}") >= torch.tensor([[0], [7]], device="{place}")
expected = [model(tokens)[0], model(tokens, real)[0][real]]
for name in ["flash_attention_2", "flash_attention_3"]:
    model = build(name)
    assert_near(model(tokens)[0], expected[0])
    assert_near(model(tokens, real)[0][real], expected[1])
""")


@everywhere
def test_diffusers_runs_its_flash_back_ends_on_ours(place):
    pytest.importorskip("diffusers")
    run_program(f"""{INSTALL}{SPY}
from diffusers import WanTransformer3DModel
sizes = dict(num_attention_heads=2, attention_head_dim=64, text_dim=16, freq_dim=16, ffn_dim=16, num_layers=1)
model = WanTransformer3DModel(**sizes).to("{place}", torch.float16)
video, text = (torch.randn(shape).to("{place}", torch.float16) for shape in [(2, 16, 1, 8, 8), (2, 7, 16)])
inputs = video, torch.tensor([3, 5], device="{place}"), text
expected = model(*inputs).sample
for name in ["flash", "flash_varlen", "_flash_varlen_3"]:
    model.set_attention_backend(name)
    assert_near(model(*inputs).sample, expected)
""")


@pytest.mark.parametrize("name", PARAMETERS)
def test_version_3_has_its_own_order_of_arguments(name):
    assert list(inspect.signature(getattr(version_3, name)).parameters) == PARAMETERS[name].split()


@everywhere
def test_version_3(place):
    q, k, v = randn(place, *SHAPES)
    out, lse = version_3.flash_attn_func(q, k, v, 0.3, True, pack_gqa=True, sm_margin=8, return_attn_probs=True)
    assert_close([out], [exact(q, k, v, scale=0.3, causal=True)])
    assert lse.shape == (2, 4, 20)
    out = version_3.flash_attn_qkvpacked_func(torch.cat([q, k[:, :20], v[:, :20]], 2), num_heads_q=4)
    assert_close([out], [exact(q, k[:, :20], v[:, :20])])


def test_version_3_adds_qv_and_takes_chunks():
    q, k, v, qv = randn("cpu", *SHAPES, SHAPES[0])
    scale, k, v = 128**-0.5, k.repeat_interleave(2, 2), v.repeat_interleave(2, 2)
    options = {"scale": scale, "bias": get(scale * torch.einsum("bihd,bjhd->bhij", qv, v))}
    chunks = get(torch.arange(10, 30)[:, None] // 8 == torch.arange(30) // 8)
    assert_close(
        [version_3.flash_attn_func(q, k, v, qv=qv, attention_chunk=8)], [exact(q, k, v, mask=chunks, **options)]
    )
    out = version_3.flash_attn_with_kvcache(q, k, v, attention_chunk=8, causal=True)
    assert_close([out], [exact(q, k, v, mask=chunks, causal=True)])


@everywhere
def test_tokens_that_are_not_in_use_reach_no_result(place):
    inputs, used_q, used_k = randn(place, *SHAPES), integers(place, 20, 6), integers(place, 25, 11)
    inputs[0][1, 6:] = inputs[1][0, 25:] = inputs[2][1, 11:] = torch.nan

    def packed(*qkv):
        flat, offsets = [each.flatten(0, 1) for each in qkv], (integers(place, 0, 20, 40), integers(place, 0, 30, 60))
        return version_3.flash_attn_varlen_func(*flat, *offsets, 20, 30, used_q, used_k, None, True).view(SHAPES[0])

    expected = with_gradients(lambda *qkv: attention(*qkv, causal=True, seqlens_q=used_q, seqlens_k=used_k), *inputs)
    assert_close(with_gradients(packed, *inputs), expected)
    used_k = used_k[:1]
    with pytest.raises(ValueError, match=r"seqused_k has shape \(1,\)"):
        packed(*inputs)


def test_version_3_accepts_what_only_tunes():
    inputs = randn("cpu", *SHAPES)
    tuned = version_3.flash_attn_with_kvcache(*inputs, max_seqlen_q=20, num_splits=256, pack_gqa=True, sm_margin=8)
    assert_close([tuned], [exact(*inputs)])


def test_version_3_decodes_packed_queries_from_fp8_pages():
    (q, k, v), offsets, scales = (
        randn("cpu", (5, 4, 64), *[(5, 2, 64)] * 2),
        integers("cpu", 0, 4, 5),
        torch.rand(2) + 1,
    )
    shared = {"k": k, "v": v, "cache_seqlens": integers("cpu", 3, 9), "cu_seqlens_q": offsets, "causal": True}
    shared["page_table"] = integers("cpu", [2, 0], [1, 3])
    caches = [each.to(torch.float8_e4m3fn) for each in randn("cpu", *[(4, 8, 2, 64)] * 2)]
    expected = attention_with_kvcache(q, *map(torch.clone, caches), k_scale=scales, v_scale=scales / 2, **shared)
    own = {"k_descale": scales.expand(2, 2), "v_descale": scales.repeat(2, 1) / 2, "cu_seqlens_k_new": offsets.clone()}
    own["scheduler_metadata"] = version_3.get_scheduler_metadata(2, 4, 16, 4, 2, 64, shared["cache_seqlens"])
    out, lse, *_ = version_3.flash_attn_with_kvcache(q, *caches, **shared, **own, return_softmax_lse=True)
    assert torch.equal(out, expected) and lse.shape == (4, 5)


@pytest.mark.parametrize(
    "argument",
    [
        {"qv": torch.ones(SHAPES[0])},
        {"q_descale": torch.ones(2, 2)},
        {"k_descale": torch.eye(2) + 1},
        {"rotary_seqlens": torch.tensor([1, 2])},
        {"cu_seqlens_k_new": torch.tensor([0, 1, 2])},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_version_3_refuses_what_it_cannot_honour(argument):
    (name,), inputs = argument, randn("cpu", *SHAPES)
    with pytest.raises(ValueError, match=name):
        version_3.flash_attn_with_kvcache(*inputs, cache_seqlens=torch.tensor([2, 2]), **argument)
    if name.endswith("descale"):
        with pytest.raises(ValueError, match=name):
            version_3.flash_attn_func(*inputs, **argument)


def test_combining():
    q, k, v = randn("cpu", *SHAPES)
    parts = [attention(q, *half, return_lse=True) for half in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = version_3.flash_attn_combine(outs, lses.mT, out_dtype=torch.float16)
    assert out.dtype == torch.float16
    assert_close([out, lse.mT], attention(q, k, v, return_lse=True))


def test_version_4():
    *qkv, sinks = randn("cpu", *SHAPES, (4,))
    out, lse = version_4.flash_attn_func(*qkv, window_size=(5, None), learnable_sink=sinks)
    assert_close([out], [exact(*qkv, window=(5, None), sinks=get(sinks))])
    assert lse is None and version_4.flash_attn_func(*qkv, window_size=(-1, -1), return_lse=True)[1].shape == (2, 4, 20)
    with pytest.raises(ValueError, match="for an open side, pass None"):
        version_4.flash_attn_func(*qkv, window_size=(5, -1))


@everywhere
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_single_passes_agree_with_autograd(place, is_packed):
    q, k, v = inputs = [each.flatten(0, int(is_packed)) for each in randn(place, *SHAPES, grad=True)]
    lengths = (integers(place, 0, 20, 40), integers(place, 0, 30, 60), 20, 30) if is_packed else ()
    forward = passes._flash_attn_varlen_forward if is_packed else passes._flash_attn_forward
    backward = passes._flash_attn_varlen_backward if is_packed else passes._flash_attn_backward
    options, gradients = (0.25, 0.2, True, 9, -1, 0.0, None), [*map(torch.empty_like, inputs)]
    out, lse, _, state = forward(q, k, v, *lengths, *options, False)
    backward(out, q, k, v, out, lse, *gradients, *lengths, *options, False, state)
    same = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), lengths, strict=False)) | {"dropout_p": 0.25, "seed": state[:1]}
    expected = attention(q, k, v, scale=0.2, window=(9, 0), **same)
    assert_close([out, *gradients], [expected, *torch.autograd.grad(expected, inputs, out)])
    with pytest.raises(ValueError, match="needs the forward pass's rng_state"):
        backward(out, q, k, v, out, lse, *gradients, *lengths, *options, False)


def test_the_single_pass_reads_pages():
    q, k, v = randn("cpu", (5, 4, 64), *[(2, 8, 2, 64)] * 2)
    lengths = integers("cpu", 0, 5), integers("cpu", 0, 16), 5, 16
    pages = {"block_table": integers("cpu", [1, 0]), "seqused_k": integers("cpu", 11)}
    out, *_ = passes._flash_attn_varlen_forward(q, k, v, *lengths, 0.0, None, True, **pages)
    keys = [each.flip(0).flatten(0, 1)[None, :11] for each in (k, v)]
    assert_close([out[None]], [flash_attn_func(q[None], *keys, causal=True)])


def test_padding():
    x, real = torch.arange(8.0).view(2, 4, 1).requires_grad_(), torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]])
    tokens, indices, offsets, longest, used = padding.unpad_input(x, real, torch.tensor([[0, 0, 0, 1], [0] * 4]))
    assert tokens[:, 0].tolist() == indices.tolist() == [1, 2, 3, 4]
    assert (offsets.tolist(), offsets.dtype, longest, used.tolist()) == ([0, 3, 4], torch.int32, 3, [2, 1])
    padded = padding.pad_input(*padding.unpad_input(x, real)[:2], 2, 4)
    assert torch.equal(padded, x * real[..., None]) and torch.autograd.grad(padded.sum(), x)[0][..., 0].eq(real).all()
    _, indices, offsets, longest = padding.unpad_input_for_concatenated_sequences(x, torch.tensor([[1, 2, 0, 0]] * 2))
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6], [0, 1, 3, 4, 6], 2)


def turned(x, positions, interleaved=False, pairs=4, growth=1):
    """Rotary embedding as a product of complex numbers."""
    angles = positions[..., None, None] * 10000 ** (-torch.arange(pairs) / pairs)
    parts = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(-2 + interleaved)
    product = torch.complex(*parts) * (1j * angles).exp() * growth
    return torch.cat([torch.stack([product.real, product.imag], -2 + interleaved).flatten(-2), x[..., 2 * pairs :]], -1)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_functions(interleaved, inplace):
    angles, starts = torch.arange(9.0)[:, None] * 10000 ** (-torch.arange(4) / 4), torch.tensor([3, 0])
    (x,), positions = randn("cpu", (2, 5, 2, 12)), starts[:, None] + torch.arange(5)

    def rotate(x, *lengths):
        return rotary_layers.apply_rotary_emb(x, angles.cos(), angles.sin(), interleaved, inplace, starts, *lengths)

    expected = with_gradients(lambda x: turned(x, positions, interleaved), x)
    assert_close(with_gradients(rotate, own := x.clone()), expected)
    assert torch.equal(own, x) != inplace
    packed = with_gradients(lambda x: rotate(x.flatten(0, 1) * 1, torch.tensor([0, 5, 10]), 5).view(x.shape), x)
    assert_close(packed, expected)
    with pytest.raises(ValueError, match="cos has 9 positions"):
        rotary_layers.apply_rotary_emb(x, angles.cos(), angles.sin(), seqlen_offsets=5)


@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_rotary_module(scale_base):
    module, (qkv,) = rotary_layers.RotaryEmbedding(8, scale_base=scale_base).half(), randn("cpu", (2, 5, 3, 2, 12))
    positions, (q, k, v) = torch.arange(3, 8), qkv.unbind(2)
    growth = ((torch.arange(0, 8, 2) + 3.2) / 11.2) ** ((positions[:, None, None] - 4) / 16) if scale_base else 1
    expected = torch.stack([turned(q, positions, growth=growth), turned(k, positions, growth=1 / growth), v], 2)
    assert_close([module(qkv.clone(), seqlen_offset=3)], [expected])
    assert_close(
        module(q.clone(), qkv[:, :, 1:].clone(), torch.tensor([3, 3])), [expected[:, :, 0], expected[:, :, 1:]]
    )
