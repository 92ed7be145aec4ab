"""docs/api.md is true and complete."""

import re

import pytest

import fa_numba
from fa_numba.options import BACKWARD_OPTIONS, FORWARD_OPTIONS


@pytest.fixture
def page(pytestconfig):
    return (pytestconfig.rootpath / "docs" / "api.md").read_text(encoding="utf-8")


def test_examples_run(page, capsys):
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert "cpu on the host" in capsys.readouterr().out


def test_every_name_and_option_is_documented(page):
    assert [name for name in (*fa_numba.__all__, *BACKWARD_OPTIONS) if f"`{name}" not in page] == []
    assert [name for name in FORWARD_OPTIONS if f"{name}=" not in fa_numba.attention.__doc__] == []
