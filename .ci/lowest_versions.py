"""Prints pip constraints that pin each dependency, in any extra, to the lowest version that pyproject.toml declares."""

import itertools
import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = (requirements for name, requirements in project["optional-dependencies"].items() if name != "cu12")
for requirement in itertools.chain(project["dependencies"], *extras):
    if bound := re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement):
        print("{}=={}".format(*bound.groups()))
