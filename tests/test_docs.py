"""The README's example, and what holds the pages together."""

import numpy as np
import pytest

from tests.examples import examples


def assert_gradients_exist(names):
    assert all(names[name].shape == names["q"].shape and names[name].any() for name in ("dq", "dk", "dv"))


def test_readme_example_runs_on_numpy_arrays(pytestconfig):
    code = examples(pytestconfig, "../README.md").replace("import cupy", "import numpy as cupy")
    exec(code, names := {})
    assert_gradients_exist(names)


@pytest.mark.gpu
def test_readme_and_graph_examples_run(pytestconfig):
    exec(examples(pytestconfig, "../README.md"), names := {})
    assert_gradients_exist(names)
    exec(examples(pytestconfig, "runtime.md"), names)
    names["stream"].synchronize()
    expected = names["fa_numba"].attention(*map(names.get, "qkv"), causal=True)
    np.testing.assert_array_equal(names["out"].get(), expected.get())
