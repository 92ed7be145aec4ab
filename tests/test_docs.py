"""The README's example, and what holds the pages together."""

import re

import numpy as np
import pytest

from tests.examples import examples


def assert_gradients_exist(names):
    assert all(names[name].shape == names["q"].shape and names[name].any() for name in ("dq", "dk", "dv"))


def test_readme_example_runs_on_numpy_arrays(pytestconfig):
    code = examples(pytestconfig, "../README.md").replace("import cupy", "import numpy as cupy")
    exec(code, names := {})
    assert_gradients_exist(names)


def test_links_lead_to_files_and_headings(pytestconfig):
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    pages = [pytestconfig.rootpath / "README.md", *pytestconfig.rootpath.glob("docs/*.md")]
    for page in pages:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            linked = page.parent / path if path else page
            assert linked.exists() and (not anchor or anchor in anchors(linked)), (page.name, path, anchor)
    assert [page.name for page in pages[1:] if f"(docs/{page.name})" not in pages[0].read_text("utf-8")] == []


@pytest.mark.gpu
def test_readme_and_graph_examples_run(pytestconfig):
    exec(examples(pytestconfig, "../README.md"), names := {})
    assert_gradients_exist(names)
    exec(examples(pytestconfig, "runtime.md"), names)
    names["stream"].synchronize()
    expected = names["fa_numba"].attention(*map(names.get, "qkv"), causal=True)
    np.testing.assert_array_equal(names["out"].get(), expected.get())
