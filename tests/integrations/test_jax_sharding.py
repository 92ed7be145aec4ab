"""`fa_numba.integrations.jax` on four CPU devices."""

import re
from contextlib import nullcontext

import numpy as np
import pytest

import fa_numba
from tests.accuracy import assert_accurate
from tests.cases import Case
from tests.integrations.jax_calls import assert_close, cpu_only, jax, randn, split, with_gradients

# isort: split
from jax._src.config import use_shardy_partitioner

from fa_numba.integrations.jax import attention, dot_product_attention, flax_attention, merge_attention

pytestmark = [cpu_only, pytest.mark.usefixtures("place")]
P, AxisType = jax.P, jax.sharding.AxisType
MOVES = ("all-gather", "all-to-all", "collective-permute")
BOTH, HEADS, WHOLE = P("x", None, "y"), P(None, None, "y"), P()


def mesh_of(shape, kind=AxisType.Auto):
    return jax.make_mesh(shape, ("x", "y"), (kind,) * 2, devices=jax.devices("cpu"))


def put(array, mesh, spec):
    return jax.device_put(array, jax.NamedSharding(mesh, spec))


def run(function, *inputs):
    """The results, and the collectives that moved data for them."""
    compiled = jax.jit(function).lower(*inputs).compile()
    return compiled(*inputs), [name for name in MOVES if f" {name}(" in compiled.as_text()]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("shape", "heads", "kv_heads", "of_queries", "of_keys", "features"),
    [
        ((2, 2), 4, 2, BOTH, BOTH, "alibi bias mask block_mask sinks dropout padded dlse"),
        ((2, 2), 4, 4, BOTH, BOTH, "t5 documents"),
        ((2, 2), 4, 1, BOTH, P("x"), ""),
        ((2, 2), 6, 3, BOTH, P("x"), "dropout"),
        ((1, 4), 4, 4, P(None, "y"), P(None, "y"), "packed alibi dropout"),
    ],
)
def test_shards_stay_where_they_are(kind, shape, heads, kv_heads, of_queries, of_keys, features):
    inputs = Case(20, 30, 2, heads, kv_heads, dtype="float32", features=features, causal=True).inputs()
    (arrays, results), mesh = split(inputs), mesh_of(shape, kind)
    specs = {"q": of_queries, "dout": of_queries, "k": of_keys, "v": of_keys, "dlse": P("x", "y"), "sinks": P("y")}
    if "bias" in arrays:
        specs["bias"] = P(
            *(axis if extent > 1 else None for axis, extent in zip("xy", arrays["bias"].shape, strict=False))
        )
    found, moves = run(results, {name: put(array, mesh, specs.get(name, WHOLE)) for name, array in arrays.items()})
    assert_accurate(jax.device_get(found), **inputs)
    assert found["out"].sharding.is_equivalent_to(jax.NamedSharding(mesh, of_queries), found["out"].ndim)
    assert found["dq"].sharding.is_equivalent_to(found["out"].sharding, found["out"].ndim)
    assert not moves


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_tokens_are_gathered(kind):
    inputs = Case(20, 32, dtype="float32", causal=True).inputs()
    (arrays, results), mesh = split(inputs), mesh_of((2, 2), kind)
    found, moves = run(results, put(arrays, mesh, P(None, "x", "y")))
    assert_accurate(jax.device_get(found), **inputs)
    assert moves


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_mapped_axis_may_be_sharded(kind):
    inputs, mesh = randn("cpu", *[(2, 20, 4, 64)] * 3), mesh_of((2, 2), kind)
    lengths = np.array([[7], [20]], np.int32)

    def results(function):
        attend = jax.vmap(lambda q, k, v, n: function(q, k, v, key_value_seq_lengths=n))
        return lambda lengths, *inputs: jax.value_and_grad(lambda xs: (attend(*xs, lengths) ** 2).sum())(inputs)

    found, moves = run(results(dot_product_attention), put(lengths, mesh, P("x")), *put(inputs, mesh, BOTH))
    assert_close(found, jax.jit(results(jax.nn.dot_product_attention))(lengths, *put(inputs, mesh, WHOLE)))
    assert not moves


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_rows_that_a_bias_hides(kind):
    mesh, inputs = mesh_of((2, 2), kind), randn("cpu", *[(2, 20, 4, 64)] * 3)
    bias = np.float32(-1e9 * (np.arange(20) < np.reshape([0, 5], (2, 1, 1, 1))))

    def results(function):
        return jax.value_and_grad(lambda inputs: (function(*inputs, is_causal=True) ** 2).sum())

    found, moves = run(results(dot_product_attention), (*put(inputs, mesh, BOTH), put(bias, mesh, P("x"))))
    assert_close(found, jax.jit(results(jax.nn.dot_product_attention))((*inputs, bias)))
    assert not moves


@pytest.mark.parametrize("is_manual", [False, True], ids=["jit", "shard_map"])
def test_a_wrong_length_on_one_device_does_not_leave_the_others_waiting(is_manual, caplog):
    mesh, (q,) = mesh_of((2, 2)), randn("cpu", (2, 20, 4, 64))

    def attend(q, lengths):
        return attention(q, q, q, seqlens_q=lengths)

    mapped = jax.shard_map(attend, mesh=mesh, in_specs=(BOTH, P("x")), out_specs=BOTH) if is_manual else attend
    program = jax.jit(lambda *inputs: (out := mapped(*inputs), out.sum()))
    out, total = jax.device_get(program(put(q, mesh, BOTH), put(np.int32([3, 99]), mesh, P("x"))))
    assert np.isnan(total) and np.isnan(out[1]).all() and "seqlens_q[0] is 99" in caplog.text
    assert_close(out[:1], attend(q[:1], [3]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_flax_dropout_and_merging_keep_shards_in_place(kind):
    def layer(q, k, v):
        q = flax_attention(q, k, v, dropout_rng=jax.random.key(0), dropout_rate=0.5)
        parts = [attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(8), slice(8, None))]
        return merge_attention(*zip(*parts, strict=True))

    inputs = randn("cpu", *[(2, 20, 4, 64)] * 3)
    found, moves = run(layer, *put(inputs, mesh_of((2, 2), kind), BOTH))
    assert_close(found, layer(*inputs))
    assert not moves


def test_a_program_may_use_two_meshes():
    q, k, v = inputs = randn("cpu", *[(4, 20, 4, 64)] * 3)
    found = jax.jit(attention)(put(q, mesh_of((2, 2)), BOTH), *put((k, v), mesh_of((4, 1)), P("x")))
    assert_close(found, jax.nn.dot_product_attention(*inputs))


def test_64_bits_may_be_enabled_for_one_block():
    (q,), mesh = randn("cpu", (2, 20, 4, 64)), mesh_of((2, 2))
    options = {"dropout_p": 0.5, "seed": 1}
    with jax.enable_x64():
        found = attention(*[put(q, mesh, BOTH)] * 3, seqlens_q=put(np.int64([3, 20]), mesh, P("x")), **options)
    assert_close(found, attention(q, q, q, seqlens_q=[3, 20], **options))


def test_the_old_partitioner_is_refused():
    q = put(*randn("cpu", (2, 20, 4, 64)), mesh_of((2, 2)), BOTH)
    with use_shardy_partitioner(False), pytest.raises(NotImplementedError, match="jax_use_shardy_partitioner"):
        attention(q, q, q)


def test_another_version_makes_another_program(monkeypatch):
    q = put(*randn("cpu", (2, 20, 4, 64)), mesh_of((2, 2)), BOTH)

    def program(version):
        monkeypatch.setattr(fa_numba, "__version__", version)
        jax.clear_caches()
        return jax.jit(attention).lower(q, q, q).as_text()

    assert program("1.0") == program("1.0") != program("1.1")


def test_projections_may_be_split_more_ways_than_there_are_key_heads():
    mesh, inputs = mesh_of((1, 4)), randn("cpu", (2, 20, 8 * 64), *[(2, 20, 2 * 64)] * 2)

    def layer(function):
        return with_gradients(lambda *flat: function(*(x.reshape(2, 20, -1, 64) for x in flat), is_causal=True))

    program = jax.jit(layer(dot_product_attention)).lower(*put(inputs, mesh, HEADS)).compile()
    found = program(*put(inputs, mesh, HEADS))
    assert_close(found, jax.jit(layer(jax.nn.dot_product_attention))(*inputs))
    assert found[0].sharding.shard_shape(found[0].shape) == (2, 20, 2, 64)
    gathered_heads = re.findall(r"f32\[2,20,(\d+),64\]\S* all-gather", program.as_text())
    assert set(gathered_heads) == {"1"}  # each device joins the halves of its own key head


def test_shardings_may_begin_inside_jit():
    inputs, sharding = randn("cpu", *[(2, 20, 4, 64)] * 3), jax.NamedSharding(mesh_of((2, 2)), BOTH)
    found, moves = run(lambda q, k, v: attention(jax.lax.with_sharding_constraint(q, sharding), k, v), *inputs)
    assert_close(found, jax.nn.dot_product_attention(*inputs))
    assert not moves


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_mesh_may_be_set_with_nothing_sharded(kind):
    inputs = jax.device_get(randn("cpu", *[(2, 20, 4, 64)] * 3))
    with jax.set_mesh(mesh_of((2, 2), kind)):
        found = jax.jit(attention)(*inputs), attention(*inputs)
    assert_close(found, [jax.nn.dot_product_attention(*inputs)] * 2)


def test_an_uneven_shard_is_gathered_with_a_warning():
    inputs, sharding = randn("cpu", *[(3, 20, 4, 64)] * 3), jax.NamedSharding(mesh_of((2, 2)), BOTH)
    with pytest.warns(RuntimeWarning, match="sharded unevenly"):
        found = jax.jit(lambda *inputs: attention(*jax.lax.with_sharding_constraint(inputs, sharding)))(*inputs)
    assert_close(found, jax.nn.dot_product_attention(*inputs))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [BOTH, P("x")], ids=["whole mesh", "part of it"])
def test_shard_map_sums_the_gradient_of_what_devices_share(spec, kind):
    mesh = mesh_of((2, 2), kind)
    *inputs, bias = randn("cpu", *[(2, 20, 4, 64)] * 3, (20, 20))
    attend = jax.shard_map(
        lambda q, k, v, bias: attention(q, k, v, bias=bias),
        mesh=mesh,
        in_specs=(spec, spec, spec, WHOLE),
        out_specs=spec,
        axis_names=set(spec) - {None},
    )

    def results(attend):
        return jax.value_and_grad(lambda inputs: (attend(*inputs) ** 2).sum())

    with nullcontext() if spec == BOTH else pytest.warns(RuntimeWarning, match=r"gathers its arrays over \['y'\]"):
        found, moves = run(results(attend), (*put(inputs, mesh, BOTH), put(bias, mesh, WHOLE)))
    assert_close(found, jax.jit(results(jax.nn.dot_product_attention))((*inputs, bias)))
    assert bool(moves) == (spec != BOTH)
