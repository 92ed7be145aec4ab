"""Runs code in a process of its own, since `flash_attn.install()` cannot be undone."""

import subprocess
import sys
from pathlib import Path


def run_program(code):
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
