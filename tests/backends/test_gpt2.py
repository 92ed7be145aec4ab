"""Real activations, whose logits are larger and more peaked than random ones."""

import os

import numpy as np
import pytest

from fa_numba import reference
from tests import gpt2
from tests.cases import Case, cases


@pytest.fixture(scope="session")
def layer():
    if saved := os.environ.get("FA_NUMBA_GPT2"):
        with np.load(saved) as arrays:
            return dict(arrays)
    for package in ("torch", "transformers"):
        pytest.importorskip(package, reason=f"needs {package}, or FA_NUMBA_GPT2 set as tests/gpt2.py says")
    try:
        return gpt2.activations()
    except OSError as error:
        pytest.skip(f"{gpt2.MODEL} cannot be loaded: {error}")


def test_reference_agrees_with_the_model(layer):
    out = reference.attention(layer["q"], layer["k"], layer["v"], causal=True)
    assert np.linalg.norm(out - layer["out"]) < 1e-5 * np.linalg.norm(out)


@cases(Case(), wide=[Case(dtype="bfloat16"), Case(dtype="float32")])
def test_gpt2_layer(target, case, layer):
    heads = slice(-2, None) if target.kind == "interpreted" else slice(None)
    target.check(**{name: layer[name][:, :, heads].astype(case.dtype) for name in ("q", "k", "v", "dout")}, causal=True)
