"""The notebooks run from top to bottom. Each checks its own results."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("name", "on_gpu"),
    [
        ("1-softmax-to-flashattention", False),
        ("2-the-io-law", False),
        ("3-your-own-variant", False),
        pytest.param("1-softmax-to-flashattention", True, marks=pytest.mark.gpu),
        pytest.param("3-your-own-variant", True, marks=pytest.mark.gpu),
    ],
)
def test_notebook(name, on_gpu):
    cells = json.loads((ROOT / "notebooks" / f"{name}.ipynb").read_text("utf-8"))["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    script = "\n".join([*code, "assert xp is not np" if on_gpu else ""])
    settings = {"MPLBACKEND": "Agg", "PYTHONUTF8": "1"} | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    subprocess.run([sys.executable, "-"], input=script.encode(), cwd=ROOT, env=os.environ | settings, check=True)
