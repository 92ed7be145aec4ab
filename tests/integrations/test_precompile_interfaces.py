"""`precompile` sees both passes of the calls that come through other libraries."""

import pytest

import fa_numba
from fa_numba.frontend import kernel_search


@pytest.fixture
def searched(monkeypatch):
    """The planners that were run at other sizes, and found kernels."""
    names, search = [], kernel_search.cpu_kernels

    def noting(planner, arguments):
        names.extend([planner.__name__] * bool(search(planner, arguments)))
        return []

    monkeypatch.setattr(kernel_search, "cpu_kernels", noting)
    return names


def test_pytorch(searched):
    torch = pytest.importorskip("torch")
    from fa_numba.integrations.torch import scaled_dot_product_attention

    with fa_numba.precompile():
        for tokens in (9, 20):
            q = torch.ones(2, tokens, 4, 16, requires_grad=True).transpose(1, 2)
            scaled_dot_product_attention(q, q, q, torch.ones(tokens, tokens, dtype=torch.bool)).sum().backward()
    assert searched == ["forward", "backward"]


def test_jax(searched):
    jax = pytest.importorskip("jax")
    from fa_numba.integrations.jax import attention

    q = jax.device_put(jax.numpy.ones((2, 9, 4, 16)), jax.devices("cpu")[0])
    with fa_numba.precompile():
        jax.jit(jax.grad(lambda q: attention(q, q, q, causal=True).sum())).lower(q)
    assert sorted(searched) == ["backward", "forward"]
