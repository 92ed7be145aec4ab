"""Runs a module under Nsight Compute, and reads the counters that it logs."""

from __future__ import annotations

import csv
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

COMMAND = shutil.which("ncu") or "/usr/local/cuda/bin/ncu"
L2_READ, L2_WRITTEN = "l1tex__m_xbar2l1tex_read_bytes.sum", "l1tex__m_l1tex2xbar_write_bytes.sum"
DRAM_READ, DRAM_WRITTEN = "dram__bytes_read.sum", "dram__bytes_write.sum"


def require(ncu: str) -> None:
    if not shutil.which(ncu):
        raise SystemExit(f"{ncu} was not found. Install Nsight Compute, or give its path with --ncu")


def profile(ncu: str, module: str, metrics: Iterable[str], log: Path) -> None:
    """Profiles every kernel that `python -m module` launches. The caches are flushed before each."""
    options = ["--clock-control", "none", "--csv", "--print-units", "base", "--log-file", str(log.resolve())]
    command = [ncu, *options, "--metrics", ",".join(metrics), sys.executable, "-m", module]
    if subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | {"LC_NUMERIC": "C"}).returncode:
        raise SystemExit(f"ncu failed. Its log is {log}:\n{log.read_text()[:2000] if log.exists() else ''}")


def kernels_in(log: str) -> list[dict[str, Any]]:
    """Each kernel's "name" and metrics, in launch order. A metric that ncu could not read is NaN."""
    kernels: dict[str, dict[str, Any]] = {}
    for line in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
        value = line["Metric Value"].replace(",", "")
        kernel = kernels.setdefault(line["ID"], {"name": line["Kernel Name"]})
        kernel[line["Metric Name"]] = float(value) if value[:1].isdigit() else math.nan
    return list(kernels.values())
