"""Sizes at which 32-bit offsets, grid limits and counters give out. Each takes under 10 GB."""

import numpy as np
import pytest

import fa_numba
from tests.accuracy import assert_accurate, largest, rounding, standards
from tests.cases import Case, cases, normal

pytestmark = pytest.mark.only_on("gpu")


def test_workspace_offsets_past_32_bits(target):
    inputs = Case(1, 1, batch=8300, heads=16, d=128, dtype="bfloat16").inputs()
    results = target.results(**inputs)
    np.testing.assert_array_equal(results["out"].astype(np.float32), inputs["v"].astype(np.float32))
    np.testing.assert_array_equal(results["dv"].astype(np.float32), inputs["dout"].astype(np.float32))
    some = np.r_[:8300:100, -16:0]
    assert_accurate(
        {name: array[some] for name, array in results.items()},
        **{name: inputs[name][some] for name in ("q", "k", "v", "dout")},
    )


def test_strides_past_32_bits(target):
    """Batch entries lie 2**30 elements apart, so the last starts at element 2**32."""
    inputs = Case(70, 70, batch=5).inputs()
    stride, entry_bytes = 2**30 * 2, inputs["q"][0].nbytes
    buffer = target.cupy.empty(4 * stride + 4 * entry_bytes, np.uint8)
    arrays = {}
    for number, name in enumerate(("q", "k", "v", "dout")):
        host, start = inputs[name], buffer.data + number * entry_bytes
        arrays[name] = target.cupy.ndarray(host.shape, host.dtype, start, (stride, *host.strides[1:]))
        for entry, values in enumerate(host):
            arrays[name][entry].set(values)
    assert_accurate(target.results(**arrays), **inputs)


def test_more_than_2_to_the_31_elements(target):
    small = Case(64, 1, heads=128, d=128, dtype="bfloat16").inputs()
    k, v, tokens = small["k"], small["v"], 131136
    q = target.cupy.empty((1, tokens, 128, 128), k.dtype)
    q.data.memset(0, q.nbytes)
    q[0, -64:].set(small["q"][0])  # these rows start at element 2**31, and only their LSE is not 0
    out, lse = fa_numba.attention(**target.arguments(q=q, k=k, v=v, return_lse=True))
    lse = lse.get()
    standards(small["q"], k, v)["lse"].check(lse[..., -64:])
    np.testing.assert_allclose(lse[..., :-64], 0, atol=rounding(1, np.float32))
    out_bits, v_bits = out.view(np.uint16)[0], target.cupy.asarray(v.view(np.uint16))[0]
    for start in range(0, tokens, 8192):
        assert bool((out_bits[start : start + 8192] == v_bits).all()), f"rows from {start} are not v"


@cases(
    Case(4, 4, batch=65536, heads=1, d=16),
    Case(3, 3, heads=71280, d=16),
    Case(4, 4, batch=65536, heads=1, d=16, dtype="float32"),  # in 16 bits, mma takes its short kernels
)
def test_more_batch_entries_or_heads_than_a_grid_axis(target, case):
    target.check(**case.inputs())


def test_70000_packed_sequences(target):
    batched = {name: array for name, array in Case(1, 1, 70000, 1).inputs().items() if isinstance(array, np.ndarray)}
    offsets = np.arange(70001, dtype=np.int32)
    packed = {name: array[:, 0] for name, array in batched.items()}
    results = target.results(**packed, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    lse = results.pop("lse").T[..., None]
    assert_accurate({name: array[:, None] for name, array in results.items()} | {"lse": lse}, **batched)


def test_dropout_counter_does_not_wrap(target):
    """One head has 2**32 scores. Equal scores and equal heads leave dropout as all that tells two rows apart."""
    zeros = np.zeros((1, 65536, 2, 16), np.float16)
    v = normal(np.random.default_rng(0), (1, 65536, 1, 16), np.float16).repeat(2, 2)
    out, _ = target.attention(zeros, zeros, v, dropout_p=0.5, seed=1)
    assert len(np.unique(out.reshape(-1, 16).view(np.uint16), axis=0)) == 2 * 65536
    expected = fa_numba.dropout_mask((1, 2, 4, 65536), 0.5, 1)[0] @ v[0, :, 0].astype(np.float64) / 32768
    np.testing.assert_allclose(out[0, :4].swapaxes(0, 1), expected, atol=2 * rounding(largest(expected), np.float16))


def test_a_million_tokens(target):
    """Causal, so that the reference can judge the first rows from a prefix, and the last from a few queries."""
    if target.backend == "portable":
        pytest.skip("takes minutes without tensor cores")
    tokens, rng = 2**20, np.random.default_rng(0)
    q, k, v, dout = (normal(rng, (tokens, 64), "bfloat16") for _ in range(4))
    plan = fa_numba.explain(**target.arguments(q=q, k=k, v=v, causal=True))
    assert max(plan.forward.workspace_bytes, plan.backward.workspace_bytes) < 4 * q.nbytes
    results = target.results(q, k, v, dout, causal=True)

    first, last = slice(300), slice(-4, None)
    prefix = standards(q[first], k[first], v[first], dout[first], causal=True)
    for name in ("out", "lse", "dq"):
        prefix[name].check(results[name][first])
    for name, standard in standards(q[last], k, v, dout[last], causal=True).items():
        standard[last].check(results[name][last])

    # Each row of P sums to 1, which ties all the other rows of dv to dout.
    total, expected = (array.astype(np.float32).sum(0, np.float64) for array in (results["dv"], dout))
    np.testing.assert_allclose(total, expected, atol=2 * rounding(largest(expected), q.dtype))
    assert all(np.isfinite(array).all() for array in results.values())
