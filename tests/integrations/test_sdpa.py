"""`scaled_dot_product_attention` against PyTorch's own, in float64."""

import numpy as np
import pytest

from tests.integrations.places import assert_close, everywhere, randn, torch, with_gradients

# isort: split
from torch.nn.attention import SDPBackend, sdpa_kernel

from fa_numba.integrations.torch import scaled_dot_product_attention

SHAPES = [(2, 4, 70, 64), (2, 4, 90, 64), (2, 4, 90, 64)]


@sdpa_kernel(SDPBackend.MATH)
def theirs(*arguments, **options):
    return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)


def check(inputs, ours=scaled_dot_product_attention, **options):
    results = with_gradients(lambda *given: ours(*given, **options), *inputs)
    assert_close(results, with_gradients(lambda *given: theirs(*given, **options), *(x.double() for x in inputs)))


@pytest.mark.parametrize("scale", [np.float64(0.05), torch.tensor(0.05)], ids=["NumPy", "tensor"])
def test_scale_that_is_no_python_number(scale):
    compiled = torch.compile(scaled_dot_product_attention, backend="aot_eager")
    check(randn("cpu", *SHAPES), compiled, scale=scale)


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
    with pytest.raises(ValueError, match="at least"):
        scaled_dot_product_attention(q[0, 0, 0], k, v)
    with pytest.raises(TypeError, match="key is a nested tensor"):
        scaled_dot_product_attention(q, torch.nested.as_nested_tensor(k, layout=torch.jagged), v)
    with pytest.raises(TypeError, match="bias has dtype int64"):
        scaled_dot_product_attention(q, k, v, torch.ones(70, 90, dtype=torch.int64))
