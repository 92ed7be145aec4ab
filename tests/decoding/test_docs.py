"""docs/decoding.md is true and complete."""

import pytest

from fa_numba.frontend.options import CACHE_OPTIONS
from tests.examples import examples


def test_examples_run(pytestconfig):
    on_the_host, _ = examples(pytestconfig, "decoding.md").split("# Needs a GPU.")
    exec(on_the_host, {})


@pytest.mark.gpu
def test_graph_example_runs(pytestconfig):
    exec(examples(pytestconfig, "decoding.md"), {})


def test_every_option_is_documented(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "decoding.md").read_text(encoding="utf-8")
    assert [name for name in CACHE_OPTIONS if f"`{name}`" not in page] == []
