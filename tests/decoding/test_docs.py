"""docs/decoding.md is true and complete."""

import numpy as np
import pytest

from fa_numba import reference
from fa_numba.frontend.options import CACHE_OPTIONS
from tests.examples import examples


def test_examples_run(pytestconfig):
    on_the_host, _ = examples(pytestconfig, "decoding.md").split("# Needs a GPU.")
    exec(on_the_host, names := {})
    q, k, v, angles = names["q"][0, 9:], names["k"][0, 9:], names["v"][0, 9:], names["angles"]
    tables = {"rotary_cos": np.cos(angles), "rotary_sin": np.sin(angles)}
    caches = np.zeros((2, 1, 12, 2, 64), np.float32)
    third = reference.attention_with_kvcache(
        q[None], *caches, k=k[None], v=v[None], cache_seqlens=0, causal=True, **tables
    )
    np.testing.assert_allclose(names["out"][9:], third[0], atol=1e-5)


@pytest.mark.gpu
def test_graph_example_runs(pytestconfig):
    exec(examples(pytestconfig, "decoding.md"), names := {})
    last = reference.attention_with_kvcache(names["q"], names["k_cache"], names["v_cache"], cache_seqlens=63)
    np.testing.assert_allclose(names["out"].get(), last, atol=2e-3)


def test_every_option_is_documented(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "decoding.md").read_text(encoding="utf-8")
    assert [name for name in CACHE_OPTIONS if f"`{name}`" not in page] == []
