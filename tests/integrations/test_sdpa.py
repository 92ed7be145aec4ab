"""`scaled_dot_product_attention` against PyTorch's own, in float64."""

import numpy as np
import pytest

from tests.integrations.places import assert_close, compiled, everywhere, randn, torch, with_gradients

# isort: split
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fa_numba.integrations.torch import scaled_dot_product_attention, sdpa

SHAPES = [(2, 4, 70, 64), (2, 4, 90, 64), (2, 4, 90, 64)]


@sdpa_kernel(SDPBackend.MATH)
def theirs(*arguments, **options):
    return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)


def check(inputs, ours=scaled_dot_product_attention, **options):
    results = with_gradients(lambda *given: ours(*given, **options), *inputs)
    assert_close(results, with_gradients(lambda *given: theirs(*given, **options), *(x.double() for x in inputs)))


@pytest.mark.parametrize("scale", [np.float64(0.05), torch.tensor(0.05)], ids=["NumPy", "tensor"])
def test_scale_that_is_no_python_number(scale):
    check(randn("cpu", *SHAPES), torch.compile(scaled_dot_product_attention, backend="aot_eager"), scale=scale)


@everywhere
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.05}], ids=str)
@pytest.mark.parametrize(("n_q", "n_k"), [(70, 90), (90, 70), (2, 90)])
def test_causal_is_top_left(place, n_q, n_k, options):
    check(randn(place, (2, 4, n_q, 64), *[(2, 2, n_k, 64)] * 2), enable_gqa=True, **options)


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "enable_gqa"),
    [
        ((), (), (), (), False),
        ((3,), (3,), (3,), (3,), False),
        ((4,), (2,), (2,), (), True),
        ((2, 3), (1, 3), (3,), (2, 1), False),
        ((2, 3), (2, 1), (2, 1), (3,), False),
        ((2, 1), (2, 3), (2, 3), (), False),
        ((2, 6), (2, 2), (2, 3), (1, 6), True),
        ((2, 3, 4), (2, 3, 2), (2, 3, 2), (3, 1), True),
        ((2, 3, 2), (3, 2), (), (2, 1, 2), False),
    ],
    ids=str,
)
def test_leading_axes_broadcast_and_a_float_mask_gets_its_gradient(q, k, v, mask, enable_gqa):
    check(randn("cpu", (*q, 5, 8), (*k, 7, 8), (*v, 7, 4), (*mask, 5, 7)), enable_gqa=enable_gqa)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("mask", [(2, 1, 2), (3, 1), (1, 1, 2)], ids=str)
@pytest.mark.parametrize("keys", [(2, 3), (2, 1)], ids=str)
def test_a_loop_over_a_leading_axis(keys, mask, is_compiled, monkeypatch):
    monkeypatch.setattr(sdpa, "is_worth_copying", lambda elements, _: elements == 0)
    ours = compiled(scaled_dot_product_attention) if is_compiled else scaled_dot_product_attention
    check(randn("cpu", (2, 3, 2, 5, 8), *[(*keys, 2, 7, 8)] * 2, (*mask, 5, 7)), ours)


class LargestTensor(TorchDispatchMode):
    """Notes the most bytes that any operator's result lies in."""

    nbytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        results = operator(*arguments, **(keywords or {}))
        self.nbytes = max(self.nbytes, *(each.untyped_storage().nbytes() for each in tree_leaves(results)))
        return results


@pytest.mark.parametrize("rows", [64, 640])
@pytest.mark.parametrize("how", ["bias", "shared bias", "mask", "expanded", "keys", "autocast", "vmap", "vmap of rows"])
def test_what_is_broadcast_is_not_copied_out(how, rows):
    q = torch.empty(2, rows, 4, 1024, 32, device="meta", requires_grad=True)
    k, bias = q, torch.empty(2, 1, 4, 1024, 1024, device="meta", requires_grad=True)
    run = scaled_dot_product_attention
    if how == "shared bias":
        bias = bias[:1]
    elif how == "mask":
        bias = bias > 0
    elif how == "expanded":
        bias = bias.detach().expand(-1, rows, -1, -1, -1)
    elif how == "keys":
        q, k, bias = q[:, :, :, :1], torch.empty(2, 1, 4, 2**15, 32, device="meta"), None
    elif how == "autocast":
        q, k, bias = torch.ones(rows, 1, 1, 32), torch.ones(1, 1, 512, 32).expand(rows, -1, -1, -1), None
        run = torch.autocast("cpu")(run)
    elif how.startswith("vmap"):
        bias = bias.detach()
        run = torch.vmap(run) if how == "vmap" else torch.vmap(run, (1, 1, 1, None))
        bias = bias if how == "vmap" else bias[:, 0]
    with LargestTensor() as largest:
        out = run(q, k, k, bias)
        if out.requires_grad and how != "keys":
            out.backward(out)
    inputs = [each for each in (q, k, bias) if each is not None]
    assert 0 < largest.nbytes <= max(each.untyped_storage().nbytes() for each in inputs)


@everywhere
def test_a_boolean_mask_may_hide_a_whole_row(place):
    mask = randn(place, (2, 1, 70, 90))[0] > 0
    mask[:, :, 3] = False
    check(randn(place, *SHAPES), attn_mask=mask)


@pytest.mark.parametrize(("name", "diagonal"), [("causal_lower_right", 20), ("causal_upper_left", 0)])
def test_causal_bias(name, diagonal):
    from torch.nn.attention import bias

    inputs = randn("cpu", *SHAPES)
    expected = theirs(*inputs, torch.ones(70, 90, dtype=torch.bool).tril(diagonal))
    assert_close([scaled_dot_product_attention(*inputs, getattr(bias, name)(70, 90))], [expected])


@everywhere
def test_the_result_lies_in_memory_as_the_query_does(place):
    inputs = [tensor.transpose(1, 2) for tensor in randn(place, *[(2, 70, 4, 64)] * 3)]
    assert scaled_dot_product_attention(*inputs).transpose(1, 2).is_contiguous()
    assert scaled_dot_product_attention(*(tensor.contiguous() for tensor in inputs)).is_contiguous()
    check(inputs, is_causal=True)


def test_dropout_keeps_the_mean_and_may_drop_everything():
    q, k, v = randn("cpu", *SHAPES)
    out = scaled_dot_product_attention(q, k, torch.ones_like(v), None, 0.25)
    assert abs(out.mean() - 1) < 0.03 < out.std()
    assert torch.equal(scaled_dot_product_attention(q, k, v, None, 1.0), theirs(q, k, v, None, 1.0))


@pytest.mark.parametrize("shapes", [SHAPES, [(2, 3, 2, 5, 8), (3, 1, 7, 8), (3, 1, 7, 8)]], ids=str)
def test_it_compiles_whole(shapes):
    fast = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    check(randn("cpu", *shapes), fast, is_causal=True)


def test_bad_input():
    q, k, v = randn("cpu", *SHAPES)
    with pytest.raises(ValueError, match="pass enable_gqa=True"):
        scaled_dot_product_attention(q, k[:, :2], v[:, :2])
    with pytest.raises(ValueError, match=r"attn_mask has shape .* does not broadcast to \(1, 2\)"):
        scaled_dot_product_attention(q[None], k, v, torch.ones(3, 1, 70, 90))
    with pytest.raises(ValueError, match="at least"):
        scaled_dot_product_attention(q[0, 0, 0], k, v)
    with pytest.raises(TypeError, match="key is a nested tensor"):
        scaled_dot_product_attention(q, torch.nested.as_nested_tensor(k, layout=torch.jagged), v)
    with pytest.raises(TypeError, match="bias has dtype int64"):
        scaled_dot_product_attention(q, k, v, torch.ones(70, 90, dtype=torch.int64))
