"""`flax_attention` inside Flax's modules, against their own attention."""

import functools

import numpy as np
import pytest

import fa_numba
from tests.integrations.jax_calls import assert_close, cpu_only, dtype_on, everywhere, jax, randn, with_gradients

# isort: split
from fa_numba.integrations.jax import flax_attention

linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
jnp = jax.numpy
HEADS, WIDTH = 2, 128
IS_TOKEN = np.arange(20) < np.array([[13], [20]])
MASK = linen.combine_masks(linen.make_attention_mask(IS_TOKEN, IS_TOKEN), linen.make_causal_mask(IS_TOKEN))


def linen_layer(**options):
    """A module's call, as a function of its input and its arguments."""
    module = linen.MultiHeadDotProductAttention(HEADS, **options)
    variables = module.init(jax.random.key(0), np.ones((1, 1, WIDTH), np.float32), deterministic=True)
    return functools.partial(module.apply, variables, rngs={"dropout": jax.random.key(1)})


def nnx_layer(**options):
    module = nnx.MultiHeadAttention(HEADS, WIDTH, **{"decode": False} | options, rngs=nnx.Rngs(0), keep_rngs=False)
    return lambda x, **arguments: module(x, rngs=nnx.Rngs(1), **arguments)


layers = pytest.mark.parametrize("layer", [linen_layer, nnx_layer])


@everywhere
@layers
def test_a_module_gives_what_it_does_with_its_own_attention(place, layer):
    """The mask is of floats, and hides every key from the padding."""
    (x,), options = randn(place, (2, 20, WIDTH)), {"dropout_rate": 0.5, "precision": "highest"}
    ours = layer(attention_fn=flax_attention, dtype=dtype_on(place), **options)
    ours, theirs = (functools.partial(each, mask=MASK, deterministic=True) for each in (ours, layer(**options)))
    assert "fa_numba_attention" in jax.jit(ours).lower(x).as_text()
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(with_gradients(ours))(x), jax.jit(with_gradients(theirs))(x.astype(np.float32)))


@cpu_only
@layers
def test_a_module_keeps_its_dropout(place, layer):
    """The two sequences are equal, so only their dropout can tell them apart."""
    x = jnp.stack(randn(place, (20, WIDTH)) * 2)
    shared, own = (layer(attention_fn=flax_attention, dropout_rate=0.5, broadcast_dropout=b) for b in (True, False))
    undropped, shared, own = shared(x, deterministic=True), shared(x, deterministic=False), own(x, deterministic=False)
    assert_close(shared[0], shared[1])
    assert abs(shared - undropped).max() > 0.1 and abs(own[0] - own[1]).max() > 0.1


@everywhere
@pytest.mark.parametrize("is_shared", [True, False])
def test_dropout_is_flaxs_given_the_same_entries(place, is_shared, monkeypatch):
    inputs, key = randn(place, *[(2, 20, HEADS, 64)] * 3), jax.random.key(5)
    low, high = map(int, jax.random.bits(key, (2,), np.uint32))
    monkeypatch.setattr(
        jax.random, "bernoulli", lambda _, p, shape: fa_numba.dropout_mask(shape, 1 - p, low + (high << 32))
    )
    options = {"dropout_rng": key, "dropout_rate": 0.25, "broadcast_dropout": is_shared, "precision": "highest"}
    ours, theirs = (functools.partial(each, **options) for each in (flax_attention, linen.dot_product_attention))
    assert_close(with_gradients(ours)(*inputs), with_gradients(theirs)(*(x.astype(np.float32) for x in inputs)))


@cpu_only
@pytest.mark.parametrize(("batch", "of_bias", "of_mask"), [((), (), ()), ((2, 3), (3,), (2, 1)), ((2, 3), (1, 1), ())])
def test_any_number_of_batch_axes(place, batch, of_bias, of_mask):
    *inputs, noise = randn(place, *[(*batch, 20, HEADS, 64)] * 3, (*of_bias, HEADS, 20, 20), (*of_mask, 1, 1, 20))
    ours, theirs = (functools.partial(each, mask=noise > 0) for each in (flax_attention, linen.dot_product_attention))
    assert_close(jax.jit(with_gradients(ours))(*inputs), jax.jit(with_gradients(theirs))(*inputs))


@cpu_only
def test_nnx_with_grouped_heads_is_causal_and_decodes(place):
    (x,), options = randn(place, (2, 4, WIDTH)), {"num_kv_heads": 1, "decode": False}
    ours = nnx.MultiHeadAttention(HEADS, WIDTH, **options, attention_fn=flax_attention, rngs=nnx.Rngs(0))
    expected = nnx.MultiHeadAttention(HEADS, WIDTH, **options, rngs=nnx.Rngs(0))(x, is_causal=True)
    assert_close(ours(x, is_causal=True), expected)
    ours.init_cache(x.shape)
    assert_close(jnp.concatenate([ours(x[:, n : n + 1], decode=True) for n in range(4)], 1), expected)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": jnp.bfloat16}, {"dtype": np.float16, "force_fp32_for_softmax": True}]
)
@pytest.mark.parametrize("dtypes", [("bfloat16",) * 3, ("bfloat16", "float32", "float16"), ("int32",) * 3])
def test_the_result_has_flaxs_dtype(dtypes, options):
    inputs = [jax.ShapeDtypeStruct((2, 20, HEADS, 64), dtype) for dtype in dtypes]
    ours, theirs = (functools.partial(each, **options) for each in (flax_attention, linen.dot_product_attention))
    assert jax.eval_shape(ours, *inputs) == jax.eval_shape(theirs, *inputs)


@layers
def test_sowing_the_weights_is_refused(layer):
    with pytest.raises(ValueError, match="sow_weights needs the attention weights"):
        jax.eval_shape(lambda: layer(attention_fn=flax_attention)(jnp.ones((4, WIDTH)), sow_weights=True))
