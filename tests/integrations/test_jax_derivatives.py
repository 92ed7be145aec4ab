"""Forward-mode and second derivatives in JAX, against those of plain attention."""

import functools

import numpy as np
import pytest

from tests.accuracy import assert_meet, tangent_standards
from tests.cases import Case
from tests.derivatives import duals
from tests.integrations.jax_calls import cpu_only, everywhere, jax, plain, randn, split

# isort: split
from jax.test_util import check_grads

from fa_numba.integrations.jax import attention, dot_product_attention

jnp = jax.numpy
pytestmark = pytest.mark.filterwarnings("ignore:this call runs without tensor cores")
SHAPES = (2, 3, 2, 4), (2, 5, 1, 4), (2, 5, 1, 4), (2, 3, 5)  # q, k, v and a bias


def assert_close(results, expected):
    for result, exact in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert result.shape == exact.shape
        assert np.linalg.norm(result - exact) <= 1e-5 * np.linalg.norm(exact)


def loss_of(function):
    return lambda x: sum(jnp.sin(each).sum() for each in jax.tree.leaves(function(x)))


def tangent_of(function):
    return lambda x: jax.jvp(function, (x,), (jax.tree.map(jnp.cos, x),))[1]


def hvp_of(function, x):
    return lambda u: jax.jvp(jax.grad(loss_of(function)), (x,), (u,))[1]


def in_a_loop(function):
    return lambda x: jax.lax.scan(lambda q, _: (jax.checkpoint(function)([q, *x[1:]]), None), x[0], length=2)[0]


def mapped(function):
    return lambda x: jax.vmap(lambda q: function([q, *x[1:]]))(jnp.stack([x[0], -x[0]]))


TRANSFORMS = {
    "jvp": lambda f, x: tangent_of(f)(x),
    "jacfwd": lambda f, x: jax.jacfwd(f)(x),
    "linearize": lambda f, x: jax.linearize(f, x)[1](x),
    "hessian": lambda f, x: jax.hessian(loss_of(f))(x),
    "grad of grad": lambda f, x: jax.grad(loss_of(jax.grad(loss_of(f))))(x),
    "grad of jvp": lambda f, x: jax.grad(loss_of(tangent_of(f)))(x),
    "grad of jvp of vmap": lambda f, x: jax.grad(loss_of(tangent_of(mapped(f))))(x),
    "grad of grad in a loop": lambda f, x: jax.grad(loss_of(jax.grad(loss_of(in_a_loop(f)))))(x),
    "by the direction": lambda f, x: (jax.grad(loss_of(hvp_of(f, x)))(x), tangent_of(hvp_of(f, x))(x)),
}
SLOW = ("jacfwd", "grad of jvp", "grad of grad in a loop", "by the direction")


@cpu_only
@pytest.mark.parametrize(
    "transform",
    [pytest.param(each, id=name, marks=[pytest.mark.wide] * (name in SLOW)) for name, each in TRANSFORMS.items()],
)
def test_transforms_agree_with_plain_attention(place, transform):
    functions = lambda x: attention(*x[:3], bias=x[3]), lambda x: plain(*x)
    assert_close(*(jax.jit(functools.partial(transform, each))(randn(place, *SHAPES)) for each in functions))


@cpu_only
def test_rows_that_the_bias_or_the_mask_hides_have_the_second_derivatives_of_jax_nn(place):
    hiding, mask = np.float32(-1e9 * (np.arange(3)[:, None] == 1)), np.arange(3)[:, None] + np.arange(5) > 4

    def results(function):
        transform = TRANSFORMS["grad of grad"]
        return jax.jit(lambda x: transform(lambda x: function(*x[:3], x[3] + hiding, mask), x))(randn(place, *SHAPES))

    assert_close(results(dot_product_attention), results(jax.nn.dot_product_attention))


@cpu_only
@pytest.mark.wide
def test_derivatives_agree_with_differences_in_float64(place):
    def attend(q, k, v, bias, sinks):
        return attention(q, k, v, bias=bias, sinks=sinks, causal=True, softcap=2.0, return_lse=True)

    with jax.enable_x64():
        inputs = [x.astype(np.float64) for x in randn(place, *SHAPES, (2,))]
        check_grads(jax.jit(lambda *x: (attend(*x), jax.grad(loss_of(lambda x: attend(*x)))(x))), inputs, 1)


def assert_tangents_are_accurate(case, put=lambda name, array: array):
    inputs = duals.dual_inputs(case)
    arrays, results = split({name: value for name, value in inputs.items() if not name.endswith("_tangent")})
    along = {name: put(name, inputs[f"{name}_tangent"]) for name in arrays if f"{name}_tangent" in inputs}
    arrays = {name: put(name, array) for name, array in arrays.items()}

    @jax.jit
    def tangents_of(arrays, along):
        return jax.jvp(lambda some: results(arrays | some), ({name: arrays[name] for name in along},), (along,))[1]

    found = {f"t{name}": np.asarray(tangent) for name, tangent in tangents_of(arrays, along).items()}
    primals, tangents, options = duals.split(inputs)
    assert_meet(found, tangent_standards(*primals, tangents, **options))


@everywhere
def test_options(place):
    assert_tangents_are_accurate(Case(40, 70, 2, 2, 1, 20, 24, features="softcap bias sinks dropout padded dlse"))


@cpu_only
def test_sharded_heads_that_share_keys_unevenly(place):
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))
    specs = dict.fromkeys(("q", "dout"), jax.P("x", None, "y")) | dict.fromkeys("kv", jax.P("x"))
    specs["dlse"] = jax.P("x", "y")

    def put(name, array):
        return jax.device_put(array, jax.NamedSharding(mesh, specs.get(name, jax.P())))

    assert_tangents_are_accurate(Case(20, 30, 2, 6, 3, dtype="float32", features="bias sinks dropout dlse"), put)


@cpu_only
def test_an_array_that_only_the_mask_reads_may_have_a_tangent(place):
    def by_time(x):
        times = jnp.arange(3) + x[0, :, 0, 0] / 100
        return attention(x, x, x, mask_mod=lambda b, h, p, j, t: t[j] <= t[p], mod_args={"t": times})

    (x,) = randn(place, SHAPES[0])
    assert_close(*(hvp_of(f, x)(jnp.cos(x)) for f in (by_time, lambda x: attention(x, x, x, causal=True))))


def self_attention(x):
    return attention(x, x, x)


def with_gain(x):
    return attention(x, x, x, score_mod=lambda s, b, h, p, j, gain: s * gain, mod_args={"gain": x.sum()})


@cpu_only
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jax.grad(loss_of(jax.grad(loss_of(jax.grad(loss_of(self_attention)))))), "no third derivative"),
        (tangent_of(jax.grad(loss_of(tangent_of(self_attention)))), "no third derivative"),
        (tangent_of(tangent_of(self_attention)), "one of the two in reverse mode"),
        (tangent_of(with_gain), "derivative of mod_args"),
        (jax.grad(loss_of(jax.grad(loss_of(with_gain)))), "derivative of mod_args"),
        (jax.grad(loss_of(tangent_of(with_gain))), "derivative of mod_args"),
        (tangent_of(lambda x: attention(x, x, x, alibi_slopes=x[0, 0, :, 0])), "alibi_slopes needs a gradient"),
    ],
)
def test_what_is_missing_raises(place, function, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        jax.jit(function).lower(randn(place, SHAPES[0])[0])
