"""`replace_sdpa` on code that knows nothing of us: its results, and that our kernels ran."""

import copy
import importlib.util
import threading
import warnings

import pytest

from tests.examples import examples
from tests.integrations.places import assert_close, compiled, everywhere, randn, torch, with_gradients

# isort: split
from torch import nn
from torch.nn.attention import SDPBackend, current_flash_attention_impl, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as imported_earlier

from fa_numba.frontend import plans
from fa_numba.integrations.torch import replace_sdpa
from tests.integrations.programs import run_program

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|torch.jit).*")


@pytest.fixture
def runs(monkeypatch):
    """The name of each pass that runs our kernels."""
    names, plan_for = [], plans.plan_for
    monkeypatch.setattr(
        plans, "plan_for", lambda planner, call: names.append(planner.__name__) or plan_for(planner, call)
    )
    return names


def check(model, call, place, runs, layers, train=True):
    """Ours in the place's usual dtype must be about as close to float64 as PyTorch's own attention is."""

    def results(model):
        dtype = next(model.parameters()).dtype
        with torch.set_grad_enabled(train):
            out = call(model, lambda *shape: randn("cpu", shape)[0].half().to(place, dtype))
        if not train:
            return [out]
        dout = randn("cpu", out.shape)[0].half().to(out)
        gradients = torch.autograd.grad(out, [*model.parameters()], dout, materialize_grads=True)
        return [out.detach(), torch.cat([each.flatten() for each in gradients])]

    model = model.to(place, torch.float32 if place == "cpu" else torch.float16).train(train)
    exact, theirs = results(copy.deepcopy(model).double()), results(model)
    assert not runs
    with replace_sdpa():
        ours = results(model)
    assert runs == ["forward"] * layers + ["backward"] * layers * train
    for own, baseline, expected in zip(ours, theirs, exact, strict=True):
        assert (own - expected).norm() <= 3 * (baseline - expected).norm()


@everywhere
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("name", ["attention", "encoder", "transformer"])
def test_pytorchs_modules(name, train, place, runs):
    torch.manual_seed(0)
    padding = torch.arange(20, device=place) >= torch.tensor([[20], [13]], device=place)

    def call(model, new):
        x = new(2, 20, 128)
        if name == "attention":
            return model(x, x, x, need_weights=False)[0]
        if name == "encoder":
            return model(x, src_key_padding_mask=padding)[~padding]
        return model(x, x[:, :9], tgt_mask=torch.ones(9, 9, device=place).triu(1).bool(), tgt_is_causal=True)

    model = nn.Transformer(128, 2, 2, 1, 32, dropout=0, batch_first=True)
    model = {"attention": model.encoder.layers[0].self_attn, "encoder": model.encoder, "transformer": model}[name]
    check(model, call, place, runs, {"attention": 1, "encoder": 2, "transformer": 4}[name], train)


@everywhere
def test_a_timm_vit(place, runs):
    if importlib.util.find_spec("timm") is None:
        pytest.skip("timm is not installed")
    try:
        import torchvision  # noqa: F401
    except RuntimeError:  # PyPI's build finds no operators beside PyTorch's CPU build. A ViT uses none of them
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    import timm

    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2, num_classes=10)
    check(model, lambda model, new: model(new(2, 3, 64, 64)), place, runs, layers=2)


@everywhere
def test_a_diffusers_unet(place, runs):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    sizes = {"block_out_channels": [64], "layers_per_block": 1, "cross_attention_dim": 16, "attention_head_dim": 1}
    model = diffusers.UNet2DConditionModel(**blocks, **sizes)
    check(model, lambda model, new: model(new(2, 4, 8, 8), 3, new(2, 7, 16)).sample, place, runs, layers=2)


@everywhere
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_follows_the_replacement(place, mode, runs):
    layer, (x,) = nn.TransformerEncoderLayer(128, 2, 32, 0, batch_first=True), randn(place, (2, 20, 128))
    run = compiled(layer.to(x).eval())
    with mode():
        expected = run(x)
        with replace_sdpa():
            assert_close([run(x).detach()], [expected.detach()])
        assert runs == ["forward"]
        assert torch.equal(run(x), expected) and runs == ["forward"]


@everywhere
def test_inductors_cache_tells_the_two_apart(place, runs, quick_inductor):
    q, k, v = randn(place, *[(2, 2, 20, 64)] * 3, grad=True)
    run = compiled(lambda *qkv: imported_earlier(*qkv, is_causal=True), "inductor")
    with replace_sdpa():
        ours = torch.autograd.grad(run(q, k, v), q, v)
    assert runs == ["forward", "backward"]
    assert_close(ours, torch.autograd.grad(run(q, k, v), q, v))
    assert len(runs) == 2


def test_it_reaches_every_thread_and_undoes_itself(runs):
    def state():
        functions = torch.nn.functional.multi_head_attention_forward, torch.nn.functional.scaled_dot_product_attention
        settings = torch.backends.mha.get_fastpath_enabled(), torch.compiler.config.cache_key_tag
        return functions, settings, current_flash_attention_impl()

    before, (q,) = state(), randn("cpu", (2, 5, 8))
    with pytest.raises(KeyError), replace_sdpa():
        with replace_sdpa():
            assert current_flash_attention_impl() == "fa_numba"
        thread = threading.Thread(target=imported_earlier, args=(q, q, q))
        thread.start()
        thread.join()
        torch.jit.script(nn.MultiheadAttention(8, 1))(q, q, q, need_weights=False)
        raise KeyError
    imported_earlier(q, q, q)
    assert runs == ["forward"] * 2 and state() == before


def second_derivative(q):
    with sdpa_kernel(SDPBackend.MATH):
        (dq,) = torch.autograd.grad(imported_earlier(q.requires_grad_(), q, q).square().sum(), q, create_graph=True)
    return torch.autograd.grad(dq.sum(), q)[0]


def nested(q):
    batch = torch.nested.as_nested_tensor([q[0], q[1, :, :3]])
    return imported_earlier(batch, batch, batch).unbind()[1]


def with_weights(q):
    torch.manual_seed(0)
    return nn.MultiheadAttention(8, 1)(*[q[0]] * 3)[1]


def with_weights_by_default(q):
    projections = torch.eye(8).repeat(3, 1), None, None, None, False, 0.0, torch.eye(8), None
    return nn.functional.multi_head_attention_forward(*[q[0]] * 3, 8, 1, *projections)[1]


LEFT_TO_PYTORCH = {
    "returns its weights": with_weights_by_default,
    "MATH": second_derivative,
    "nested": nested,
    "need_weights=False": with_weights,
    "head size of 0": lambda q: imported_earlier(q[..., :0], q[..., :0], q),
    "torch.func": lambda q: torch.vmap(imported_earlier)(q, q, q),
    "forward-mode": lambda q: torch.func.jvp(lambda q: imported_earlier(q, q, q), (q[0],), (q[1],))[1],
}


@pytest.mark.parametrize("reason", LEFT_TO_PYTORCH)
def test_what_we_cannot_take_goes_to_pytorch_with_one_warning(reason, runs):
    function, (q,) = LEFT_TO_PYTORCH[reason], randn("cpu", (2, 2, 5, 8))
    expected = function(q)
    with replace_sdpa(), warnings.catch_warnings(record=True, action="always") as caught:
        assert torch.equal(function(q), expected) and torch.equal(function(q), expected)
    (message,) = (str(each.message) for each in caught if "fa_numba" in str(each.message))
    assert reason in message and not runs


def test_the_guides_examples_run(pytestconfig):
    run_program(examples(pytestconfig, "switching.md"))


@everywhere
@pytest.mark.parametrize("leading", [(), (2,), (2, 1, 2)])
def test_the_output_may_be_edited_where_pytorchs_may(place, leading, runs):
    def doubled(*inputs):
        return imported_earlier(*inputs).mul_(2)

    inputs = randn(place, *[(*leading, 40, 64)] * 3)
    exact = with_gradients(doubled, *(each.double().cpu() for each in inputs))
    with replace_sdpa():
        assert_close(with_gradients(doubled, *inputs), exact)
    assert runs == ["forward", "backward"]
