"""The code in the docs."""

import re


def examples(pytestconfig, page):
    """A page's Python blocks as one program."""
    text = (pytestconfig.rootpath / "docs" / page).read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    return "".join(blocks)
