"""`attention` on tensors: its gradients, and its life among PyTorch's other features."""

import numpy as np
import pytest

from tests.accuracy import assert_accurate
from tests.cases import D128, PAIRWISE, Case
from tests.examples import examples
from tests.integrations.places import (
    assert_close,
    compiled,
    everywhere,
    get,
    gpu_only,
    put,
    randn,
    torch,
    with_gradients,
)

# isort: split
from torch._dynamo.utils import counters
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fa_numba
from fa_numba.frontend import planners, plans
from fa_numba.frontend.binding import bind
from fa_numba.frontend.explanation import explanation_of
from fa_numba.integrations.torch import attention, attention_with_kvcache, merge_attention, scaled_dot_product_attention
from fa_numba.integrations.torch.exchange import describe

SHAPES = [(2, 70, 4, 64), (2, 90, 2, 64), (2, 90, 2, 64)]
BASE = Case(70, 90, batch=2, kv_heads=1, causal=True)
LEARNED = ("q", "k", "v", "bias", "sinks")


def causal(q, k, v, **options):
    return attention(q, k, v, causal=True, **options)


def check(function, case, place):
    inputs = case.inputs()
    arguments = {name: put(value, place) for name, value in inputs.items() if name != "bias_grad"}
    dout, dlse = arguments.pop("dout"), arguments.pop("dlse", None)
    leaves = {name: arguments[name].requires_grad_() for name in LEARNED if name in arguments}
    out, lse = function(**arguments, return_lse=True)
    torch.autograd.backward(*zip(*[(out, dout)] + [(lse, dlse)] * (dlse is not None), strict=True))
    results = {"out": out, "lse": lse} | {f"d{name}": leaf.grad for name, leaf in leaves.items()}
    assert_accurate({name: get(result) for name, result in results.items()}, **inputs)


@everywhere
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        BASE,
        BASE.but(**D128, layout="bhsd", window=(20, None)),
        *(BASE.but(features=PAIRWISE[n]) for n in (0, 1, 4)),
    ],
    ids=str,
)
def test_results_and_gradients_are_accurate(place, case, is_compiled):
    check(compiled(attention) if is_compiled else attention, case, place)


def refillable(name, indices):
    """Options that read an array of three integers."""
    return {
        "offsets": {"cu_seqlens_q": indices, "cu_seqlens_k": indices},
        "seed": {"dropout_p": 0.5, "seed": indices[1:2]},
        "function": {"mask_mod": lambda b, h, p, j, ends: j < ends[1], "mod_args": {"ends": indices}},
    }[name]


@everywhere
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize(
    ("name", "kind"), [("offsets", "NumPy"), ("offsets", "tensor"), ("seed", "tensor"), ("function", "tensor")]
)
def test_indices_may_be_refilled_before_the_backward_pass(place, name, kind, backend, quick_inductor):
    def run(q, k, v, indices):
        return causal(q, k, v, layout="shd", **refillable(name, indices))

    def gradients(function, refill):
        indices = np.array([0, 30, 70], np.int32)
        indices = indices if kind == "NumPy" else put(indices, place)
        out = function(*inputs, indices)
        (indices if kind == "NumPy" else indices.data)[1] = refill  # which autograd does not see
        return torch.autograd.grad(out, inputs, out)

    inputs = randn(place, *[(70, 2, 64)] * 3, grad=True)
    assert_close(gradients(compiled(run, backend) if backend else run, 55), gradients(run, 30))


@everywhere
@pytest.mark.parametrize("how", ["eager", "compiled", "vmap"])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_merging_has_the_gradients_of_attention_over_all_the_keys(place, layout, how):
    def merged(q, k, v):
        axis = layout.index("s")
        halves = zip(k.split(50, axis), v.split(50, axis), strict=True)
        parts = [attention(q, *half, layout=layout, return_lse=True) for half in halves]
        return merge_attention([part[0] for part in parts], [part[1] for part in parts], layout=layout)

    def joined(function):
        def run(*inputs):
            out, lse = function(*inputs)
            return torch.cat([out.flatten(), lse.flatten().to(out)])

        return run

    inputs = [each.transpose(1, layout.index("s")) for each in randn(place, *SHAPES)]
    whole = joined(lambda *qkv: attention(*qkv, layout=layout, return_lse=True))
    mapped = joined(lambda q, k, v: torch.vmap(merged, (0, None, None))(q[None], k, v))
    run = {"eager": joined(merged), "compiled": compiled(joined(merged)), "vmap": mapped}[how]
    assert_close(with_gradients(run, *inputs), with_gradients(whole, *inputs))
    assert_close([run(*inputs)], [whole(*inputs)])


def test_merging_leaves_out_empty_parts():
    outs, lses = randn("cpu", (2, 3, 8), (2, 3))
    lses[0, 1:] = lses[1, 2] = -torch.inf
    outs[0, 1:] = torch.nan
    with torch.no_grad():
        expected = merge_attention([*outs], [*lses])
    out, lse = merge_attention([*outs.requires_grad_()], [*lses.requires_grad_()])
    torch.testing.assert_close((out, lse), expected)
    assert torch.equal(out[1], outs[1, 1]) and not out[2].any() and lse[2] == -torch.inf
    douts, dlses = torch.autograd.grad((out, lse), (outs, lses), (torch.ones_like(out), torch.ones_like(lse)))
    assert douts[:, 1:, 0].tolist() == dlses[:, 1:].tolist() == [[0, 0], [1, 0]]


def test_merging_has_a_gradient_through_its_tangent():
    def tangents(outs, lses):
        with forward_ad.dual_level():
            parts = [[*forward_ad.make_dual(each, each.cos())] for each in (outs, lses)]
            return [forward_ad.unpack_dual(each).tangent for each in merge_attention(*parts)]

    inputs = [each.double().requires_grad_() for each in randn("cpu", (2, 3, 4), (2, 3))]
    assert torch.autograd.gradcheck(tangents, inputs)


@pytest.mark.parametrize("grad", [False, True])
def test_merging_refuses_parts_that_do_not_match(grad):
    out, lse = randn("cpu", (3, 8), (3,), grad=grad)
    with pytest.raises(ValueError, match=r"lses\[1\] has shape \(1,\)"):
        merge_attention([out, out], [lse, lse[:1]])
    with pytest.raises(TypeError, match=r"outs\[1\] has dtype"):
        merge_attention([out, out.double()], [lse, lse])
    with pytest.raises(TypeError, match=r"use the functions of fa_numba\.integrations\.torch"):
        fa_numba.merge_attention([out.requires_grad_()], [lse])


def test_gradcheck_through_the_output_and_the_lse():
    shapes = [(1, 3, 2, 4), (1, 5, 1, 4), (1, 5, 1, 3), (2, 1, 5), (2,)]
    inputs = [tensor.double().requires_grad_() for tensor in randn("cpu", *shapes)]
    options = {"causal": True, "softcap": 3.0, "dropout_p": 0.3}
    seed = torch.tensor([5])
    assert torch.autograd.gradcheck(
        lambda q, k, v, bias, sinks: attention(q, k, v, bias=bias, sinks=sinks, seed=5, return_lse=True, **options),
        inputs,
    )
    assert torch.autograd.gradcheck(lambda *given: torch.ops.fa_numba.attention(*given, seed=seed, **options), inputs)


@everywhere
@pytest.mark.parametrize("with_options", [False, True])
def test_opcheck(place, with_options):
    tensors = randn(place, *SHAPES, *[(4, 70, 90), (4,)] * with_options, grad=True)
    settings = {"causal": True, "deterministic": True}
    torch.library.opcheck(torch.ops.fa_numba.attention.default, tensors, settings)
    tensors = [tensor.detach() for tensor in tensors]
    out, lse = torch.ops.fa_numba.attention(*tensors, **settings)
    arguments = (*tensors[:3], torch.ones_like(out), out, lse, *tensors[3:])
    torch.library.opcheck(
        torch.ops.fa_numba.attention_backward.default, arguments, settings | {"bias_grad": with_options}
    )


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "bsd", "shd", "hsd", None])
def test_meta_tensors_give_the_real_shapes(layout):
    shape = [{"b": 2, "s": 5, "h": 3}[axis] for axis in (layout or "sd")[:-1]]
    tensors = randn("cpu", (*shape, 8), (*shape, 8), (*shape, 4))
    real = attention(*tensors, layout=layout, return_lse=True)
    fake = attention(*(tensor.to("meta") for tensor in tensors), layout=layout, return_lse=True)
    assert [(x.shape, x.stride(), x.dtype) for x in fake] == [(x.shape, x.stride(), x.dtype) for x in real]


@everywhere
def test_inductor_compiles_one_graph_for_all_lengths(place, quick_inductor):
    def block(q, k, v):
        return causal(attention(q, k, v)[:, 1:], k, v)

    fast = compiled(block, "inductor", dynamic=True)
    for tokens, stance in ((70, "default"), (45, "fail_on_recompile")):
        inputs = randn(place, (2, tokens, 4, 64), *SHAPES[1:])
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(fast, *inputs), with_gradients(block, *inputs))


@everywhere
def test_autocast(place):
    inputs = [tensor.float() for tensor in randn(place, *[(2, 70, 2, 128)] * 3)]
    expected = with_gradients(causal, *(tensor.bfloat16() for tensor in inputs))
    for function in (causal, compiled(causal)):
        out, *gradients = with_gradients(torch.autocast(place, torch.bfloat16)(function), *inputs)
        assert out.dtype == torch.bfloat16 and torch.equal(out, expected[0])
        assert {gradient.dtype for gradient in gradients} == {torch.float32}
        assert_close([gradient.bfloat16() for gradient in gradients], expected[1:])


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu"):
        assert causal(*(tensor.double() for tensor in randn("cpu", *SHAPES))).dtype == torch.float64


@everywhere
def test_dropout_follows_manual_seed(place):
    inputs = randn(place, *SHAPES)
    for function in (causal, compiled(causal)):
        torch.manual_seed(3)
        first, second = (function(*inputs, dropout_p=0.5) for _ in range(2))
        torch.manual_seed(3)
        assert torch.equal(function(*inputs, dropout_p=0.5), first) and not torch.equal(first, second)


@pytest.mark.parametrize("seed", [0, -1, 2**63, 2**64 - 1])
def test_an_integer_seed_means_what_it_does_in_the_core(seed):
    inputs = randn("cpu", *SHAPES)
    expected = fa_numba.attention(*map(get, inputs), dropout_p=0.5, seed=seed)
    np.testing.assert_array_equal(attention(*inputs, dropout_p=0.5, seed=seed), expected)


@everywhere
@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_checkpointing_repeats_the_dropout(place, kind):
    seen = []

    def policy(context, operator, *arguments, **keywords):
        seen.append(operator)
        return CheckpointPolicy.PREFER_RECOMPUTE

    def gradients(run):
        torch.manual_seed(0)
        leaves = randn(place, *SHAPES, grad=True)
        run(lambda *inputs: causal(*inputs, dropout_p=0.5), *leaves).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    keywords = {"context_fn": lambda: create_selective_checkpoint_contexts(policy)} if kind == "selective" else {}
    recomputed = gradients(lambda *call: checkpoint(*call, use_reentrant=kind == "reentrant", **keywords))
    assert_close(recomputed, gradients(lambda function, *inputs: function(*inputs)))
    assert (torch.ops.fa_numba.attention.default in seen) == (kind == "selective")


@pytest.fixture
def deterministic_mode():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_the_backward_pass_follows_pytorchs_switch(monkeypatch, request):
    asked, plan_for = [], plans.plan_for

    def noting(planner, call):
        if planner is planners.backward:
            asked.append(("deterministic", True) in call.kind)
        return plan_for(planner, call)

    monkeypatch.setattr(plans, "plan_for", noting)
    inputs, fast = randn("cpu", *SHAPES), compiled(causal)
    with_gradients(causal, *inputs)
    with_gradients(lambda *given: causal(*given, deterministic=True), *inputs)
    request.getfixturevalue("deterministic_mode")
    with_gradients(causal, *inputs)
    with_gradients(fast, *inputs)
    assert asked == [False, True, True, True]


@gpu_only
def test_deterministic_mode_repeats_its_bits(place, deterministic_mode):
    inputs = randn(place, *[(2, 1500, 4, 64)] * 3)
    first = with_gradients(causal, *inputs)
    assert all(all(map(torch.equal, with_gradients(causal, *inputs), first)) for _ in range(5))


@everywhere
def test_lists_are_taken_and_checked(place):
    q, k, v = randn(place, *SHAPES)
    lengths = {"seqlens_q": [30, 70], "seqlens_k": [50, 90]}
    expected = causal(q, k, v, **{name: torch.tensor(own, device=place).int() for name, own in lengths.items()})
    assert torch.equal(causal(q, k, v, **lengths), expected) and not expected[0, 30:].any()
    with pytest.raises(ValueError, match=r"seqlens_k\[1\] is 91"):
        attention(q, k, v, seqlens_k=[50, 91])


@everywhere
def test_views_are_read_in_place(place):
    (qkv,) = randn(place, (2, 70, 3, 4, 64))
    call = bind(dict(zip("qkv", qkv.unbind(2), strict=True)), {}, describe)
    assert explanation_of(call).forward.copies == ()
    addresses = [value if place == "cuda" else value.ctypes.data for value in call.values]
    assert addresses == [view.data_ptr() for view in qkv.unbind(2)]
    assert torch.equal(causal(*qkv.unbind(2)), causal(*(view.contiguous() for view in qkv.unbind(2))))


CACHE_SHAPES = [(2, 1, 4, 64), *[(2, 1, 2, 64)] * 2, *SHAPES[1:]]


def decode(q, k, v, k_cache, v_cache, fill):
    return attention_with_kvcache(q, k_cache, v_cache, k=k, v=v, cache_seqlens=fill)


@everywhere
@pytest.mark.parametrize("backend", [None, "inductor"])
def test_decoding_writes_to_the_callers_cache(place, backend, quick_inductor):
    q, k, v, k_cache, v_cache = randn(place, *CACHE_SHAPES)
    step = compiled(decode, backend) if backend else decode
    for fill in (40, torch.tensor([41, 41], dtype=torch.int32, device=place)):
        version, stop = k_cache._version, int(torch.as_tensor(fill).max()) + 1
        out = step(q, k, v, k_cache, v_cache, fill)
        assert torch.equal(k_cache[:, stop - 1 : stop], k) and torch.equal(v_cache[:, stop - 1 : stop], v)
        assert k_cache._version > version
        assert_close([out], [attention(*(x.double().cpu() for x in (q, k_cache[:, :stop], v_cache[:, :stop])))])
    with pytest.raises(ValueError, match="capacity"):
        step(q, k, v, k_cache, v_cache, 90)


@everywhere
@pytest.mark.parametrize("backend", [None, "inductor"])
def test_a_latent_fp8_cache(place, backend, quick_inductor):
    q, k, _, keys, _ = randn(place, *CACHE_SHAPES)
    cache, k_scale = (keys * 8).to(torch.float8_e4m3fn), 0.125 if backend else torch.full((2,), 0.125, device=place)

    def step(q, k, cache):
        return attention_with_kvcache(q, cache, cache[..., :32], k=k, cache_seqlens=40, k_scale=k_scale)

    out = (compiled(step, backend) if backend else step)(q, k, cache)
    held = cache[:, :41].cpu().double()
    assert torch.equal(held[:, 40:], (k * 8).to(cache.dtype).cpu().double())
    assert_close([out], [attention(q.cpu().double(), held / 8, held[..., :32] / 8)])


def test_a_cache_in_another_fp8_format_is_refused():
    q, _, _, keys, values = randn("cpu", *CACHE_SHAPES)
    with pytest.raises(TypeError, match=r"k_cache has dtype torch\.float8_e5m2;.* a cache may be float8_e4m3fn"):
        attention_with_kvcache(q, keys.to(torch.float8_e5m2), values.to(torch.float8_e5m2))


def test_decoding_passes_opcheck_and_has_no_gradient():
    q, k, v, *caches = randn("cpu", *CACHE_SHAPES)
    torch.library.opcheck(torch.ops.fa_numba.attention_with_kvcache.default, (q, *caches, k, v), {"fill": 5})
    out = decode(q.requires_grad_(), k, v, *caches, 5)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        out.sum().backward()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_gradient_may_wrap_its_memory(is_transposed):
    """As the result of an asynchronous collective does."""
    leaves = randn("cpu", *[SHAPES[0]] * 3, grad=True)
    out = scaled_dot_product_attention(*(x.transpose(1, 2) for x in leaves)) if is_transposed else causal(*leaves)
    dout = out.detach()
    wrapped = torch.autograd.grad(out, leaves, TwoTensor(dout, dout.clone()), retain_graph=True)
    assert all(map(torch.equal, (each.a for each in wrapped), torch.autograd.grad(out, leaves, dout)))


@gpu_only
def test_a_call_waits_for_its_stream_and_allocates_from_pytorch(place):
    q, k, v = randn(place, *SHAPES)
    expected, late = with_gradients(causal, q, k, v), torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.copy_(q)
        before = torch.cuda.memory_allocated()
        out = causal(late, k, v)
        assert torch.cuda.memory_allocated() - before == out.nbytes
        results = with_gradients(causal, late, k, v)
    torch.cuda.synchronize()
    assert torch.equal(out, expected[0])
    assert_close(results, expected)


@gpu_only
@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_a_cuda_graph_replays_both_passes(place, dropout_p):
    *inputs, dout = randn(place, *SHAPES, SHAPES[0])

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        out = causal(*leaves, dropout_p=dropout_p)
        return [out.detach(), *torch.autograd.grad(out, leaves, dout)]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    inputs[0].neg_()
    torch.manual_seed(0)
    expected = step()
    torch.manual_seed(0)
    graph.replay()
    assert_close(results, expected)
    graph.replay()
    assert torch.equal(results[0], expected[0]) == (dropout_p == 0)


@gpu_only
def test_inductors_cuda_graphs_replay_both_passes(place):
    fast, inputs = compiled(causal, "inductor", mode="reduce-overhead"), randn(place, *SHAPES)
    counters.clear()
    for _ in range(4):  # to warm up, to record, and to replay
        inputs[0] = inputs[0].roll(1, 1)
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(with_gradients(fast, *inputs), with_gradients(causal, *inputs))
    assert not counters["inductor"]["cudagraph_skips"]


def test_the_examples_run(pytestconfig):
    exec(examples(pytestconfig, "pytorch.md"), {})
