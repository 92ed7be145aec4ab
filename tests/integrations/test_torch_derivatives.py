"""Forward-mode and second derivatives in PyTorch. `test_torch_transforms.py` runs the transforms on every path."""

import pytest

import fa_numba
from tests.accuracy import assert_meet, tangent_standards
from tests.cases import Case
from tests.derivatives import duals
from tests.integrations.places import assert_close, everywhere, get, put, randn, torch

# isort: split
from torch import func
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck

from examples import gradient_penalty
from fa_numba.integrations.torch import attention, merge_attention, scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings("ignore:this call runs without tensor cores")
SHAPES = (2, 3, 2, 2), (2, 4, 1, 2), (2, 4, 1, 3)
PACKED = {"cu_seqlens_q": [0, 1, 3], "cu_seqlens_k": [0, 3, 4]}


def with_bias_and_sinks(q, k, v, bias, sinks):
    options = {"softcap": 2.0, "dropout_p": 0.3, "seed": 1, "seqlens_q": [3, 3], "seqlens_k": [4, 2], "causal": True}
    return attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (with_bias_and_sinks, (*SHAPES, (3, 4), (2,))),
        (lambda *qkv: attention(*qkv, **PACKED), [shape[1:] for shape in SHAPES]),
        (lambda *qkv: scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), enable_gqa=True), SHAPES),
    ],
    ids=["options", "packed", "sdpa"],
)
def test_gradcheck_and_gradgradcheck(function, shapes):
    inputs = [x.double().requires_grad_() for x in randn("cpu", *shapes)]
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@everywhere
def test_options_meet_the_accuracy_rule(place):
    inputs = duals.dual_inputs(Case(40, 70, 2, 2, 1, 20, 24, features="softcap bias sinks dropout padded dlse"))
    given, names = {name: put(value, place) for name, value in inputs.items()}, ("q", "k", "v", "bias", "sinks")
    primals, tangents = ([given.pop(name + suffix) for name in names] for suffix in ("", "_tangent"))
    cotangents, _ = (given.pop("dout"), given.pop("dlse")), given.pop("bias_grad")

    def both_passes(*primals):
        results, backward = func.vjp(
            lambda *x: attention(**dict(zip(names, x, strict=True)), **given, return_lse=True), *primals
        )
        return *results, *backward(cotangents)

    found = map(get, func.jvp(both_passes, tuple(primals), tuple(tangents))[1])
    primals, tangents, options = duals.split(inputs)
    expected = tangent_standards(*primals, tangents, **options)
    assert_meet(dict(zip(expected, found, strict=True)), expected)


def loss_of(function):
    return lambda *inputs: function(*inputs).sin().sum()


def tangent_of(function):
    return lambda x: func.jvp(function, (x,), (x.detach().cos(),))[1]


def through_a_dual(function, x):
    with forward_ad.dual_level():
        out, tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x.requires_grad_(), x.sin())))
    return torch.autograd.grad((out * tangent).sum(), x)[0]


def hvp_of(function, x):
    return lambda u: func.jvp(func.grad(loss_of(function)), (x,), (u,))[1]


OTHER_WAYS = {
    "linearize": lambda f, x: func.linearize(f, x)[1](x.cos()),
    "a gradient through a dual": through_a_dual,
    "jacrev of jacfwd": lambda f, x: func.jacrev(func.jacfwd(loss_of(f)))(x),
    "jacrev of jacrev": lambda f, x: func.jacrev(func.jacrev(loss_of(f)))(x),
    "functional.hvp": lambda f, x: functional.hvp(loss_of(f), x, x.cos())[1],
    "functional.jvp": lambda f, x: functional.jvp(f, x, x.cos())[1],
    "a tangent of an HVP's direction": lambda f, x: tangent_of(hvp_of(f, x))(x.sin()),
    "a tangent of a JVP's direction": lambda f, x: tangent_of(lambda u: func.jvp(f, (x,), (u,))[1])(x.sin()),
}


@pytest.mark.parametrize("transform", OTHER_WAYS.values(), ids=OTHER_WAYS)
def test_other_ways_agree_with_plain_attention(transform):
    """The bias, which every batch entry shares, comes from the input too."""

    def plain(q, k, v, bias):
        weights = (q @ k.mT / 2 + bias).exp()  # PyTorch has no gradient through the tangent of its softmax
        return weights / weights.sum(-1, keepdim=True) @ v

    def of_one_input(attend):
        return transform(lambda x: attend(x, x.flip(2), x * x, x[0, 0, :, :3]), *randn("cpu", (2, 2, 3, 4)))

    assert_close([of_one_input(scaled_dot_product_attention)], [of_one_input(plain)])


def with_gain(x, gain):
    return attention(x, x, x, score_mod=lambda s, b, h, p, j, gain: s * gain, mod_args={"gain": gain})


def test_learned_mod_args_refuse_only_their_own_second_derivative():
    x, gain = randn("cpu", SHAPES[0], (), grad=True)

    def penalty(out):
        return torch.autograd.grad(out.sin().sum(), x, create_graph=True)[0].square().sum()

    expected = torch.autograd.grad(penalty(attention(x, x, x, scale=gain.item() / 2**0.5)), x)
    assert_close(torch.autograd.grad(penalty(with_gain(x, gain)), x), expected)
    with pytest.raises(NotImplementedError, match="derivative of mod_args"):
        penalty(with_gain(x, gain)).backward()
    (dgain,) = torch.autograd.grad(with_gain(x, gain).sum(), gain, create_graph=True)
    with pytest.raises(NotImplementedError, match="derivative of mod_args"):
        torch.autograd.grad(dgain, x)


def self_attention(x):
    return attention(x, x, x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (func.grad(loss_of(func.grad(loss_of(func.grad(loss_of(self_attention)))))), "no third derivative"),
        (func.grad(loss_of(tangent_of(func.grad(loss_of(self_attention))))), "no third derivative"),
        (tangent_of(func.grad(loss_of(func.grad(loss_of(self_attention))))), "no third derivative|reverse mode"),
        (tangent_of(tangent_of(self_attention)), "one of the two in reverse mode"),
        (tangent_of(lambda x: with_gain(x, x.sum())), "derivative of mod_args"),
        (lambda x: func.grad(lambda gain: tangent_of(lambda x: with_gain(x, gain))(x).sum())(x.sum()), "of mod_args"),
        (tangent_of(lambda x: attention(x, x, x, alibi_slopes=x[0, 0, :, 0])), "alibi_slopes has a tangent"),
    ],
)
def test_what_is_missing_raises(function, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        function(*randn("cpu", SHAPES[0]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, number: attention(x, x, x, scale=number),
        lambda x, number: attention(x, x, x, softcap=number),
        lambda x, number: attention(x, x, x, sinks=[number] * x.shape[2]),
        lambda x, number: scaled_dot_product_attention(x, x, x, scale=number),
        lambda x, number: fa_numba.attention(x * number, x, x),
    ],
)
def test_a_tangent_that_would_be_dropped_raises(call):
    x, number = randn("cpu", SHAPES[0], ())
    with forward_ad.dual_level(), pytest.raises(TypeError, match="tensor"):
        call(x, forward_ad.make_dual(number.abs(), number))


def test_an_array_that_only_the_mask_reads_may_have_a_tangent():
    def by_time(x):
        times = torch.arange(3) + x[0, :, 0, 0] / 100
        return attention(x, x, x, mask_mod=lambda b, h, p, j: times[j] <= times[p])

    (x,) = randn("cpu", SHAPES[0])
    assert_close(*([hvp_of(f, x)(x.cos())] for f in (by_time, lambda x: attention(x, x, x, causal=True))))


def test_a_gradient_through_the_tangent_of_merged_parts():
    def merged(x):
        parts = [attention(x, keys, keys, return_lse=True) for keys in x.split(2, 1)]
        return merge_attention(*zip(*parts, strict=True))[0]

    assert_close(*([through_a_dual(f, *randn("cpu", SHAPES[0]))] for f in (merged, self_attention)))


def test_vmap_over_an_array_of_mod_args_alone():
    x, gains = randn("cpu", SHAPES[0], (3,))
    assert_close([func.vmap(lambda gain: with_gain(x, gain))(gains)], [torch.stack([with_gain(x, g) for g in gains])])


def test_a_compiled_second_derivative_through_a_score_mod():
    (x,) = randn("cpu", SHAPES[0])
    second = tangent_of(func.grad(loss_of(lambda x: attention(x, x, x, score_mod=lambda s, b, h, p, j: s * s / 4))))
    assert_close([torch.compile(second, backend="aot_eager")(x)], [second(x)])


@everywhere
def test_the_example_holds_its_critic_to_a_slope_of_one(place):
    """The two distributions are 0.1 apart in each coordinate, and such a critic finds that distance."""
    distance, norm = torch.tensor([*gradient_penalty.train(60, place)])[-20:].mean(0)
    assert 0.9 < norm < 1.2
    assert distance / norm == pytest.approx(0.1 * (gradient_penalty.TOKENS * gradient_penalty.WIDTH) ** 0.5, rel=0.15)
