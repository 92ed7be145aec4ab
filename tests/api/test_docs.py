"""docs/api.md is true and complete."""

from dataclasses import fields

import pytest

import fa_numba
from fa_numba.frontend.explanation import Explanation, Pass
from fa_numba.frontend.options import BACKWARD_OPTIONS, FORWARD_OPTIONS
from tests.examples import examples


@pytest.fixture
def page(pytestconfig):
    return (pytestconfig.rootpath / "docs" / "api.md").read_text(encoding="utf-8")


def test_examples_run(pytestconfig, capsys):
    exec(examples(pytestconfig, "api.md"), {})
    assert "mma on A100" in capsys.readouterr().out


def test_every_name_and_option_is_documented(page):
    assert [name for name in (*fa_numba.__all__, *BACKWARD_OPTIONS) if f"`{name}" not in page] == []
    assert [name for name in FORWARD_OPTIONS if f"{name}=" not in fa_numba.attention.__doc__] == []
    assert [name for name in fa_numba.reference.__all__ if f"`reference.{name}" not in page] == []
    assert [field.name for field in (*fields(Explanation), *fields(Pass)) if f"{field.name}`" not in page] == []
