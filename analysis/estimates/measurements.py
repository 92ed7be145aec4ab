"""Reads the measurements, and makes the estimate that corresponds to each."""

from __future__ import annotations

import csv
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import fa_numba
import simulator
from analysis.estimates.shapes import STANDARD, Shape
from fa_numba.backends.hopper.configs import forward_config
from fa_numba.frontend.absent_gpu import CARDS
from fa_numba.problem import Problem
from fa_numba.runtime.tensor import Tensor

H100 = Path(__file__).with_name("h100.csv")
H100_TILES = H100.with_name("h100-tiles.csv")  # times only: its counters read as 0


class Measurement(NamedTuple):
    shape: Shape
    blocks: tuple[int, int] | None  # of the kernel that ran
    seconds: float
    l2_read_bytes: int
    l2_write_bytes: int
    dram_read_bytes: int
    dram_write_bytes: int

    def estimate(self, gpu: simulator.Gpu | str = "H100", **changes: Any) -> simulator.Estimate:
        """With the blocks of the kernel that ran, unless `changes` say otherwise."""
        options = self.shape._asdict()
        options["schedule"] = "standard" if options.pop("purpose") == STANDARD else None
        options |= self.shape.options
        options["blocks"] = self.blocks
        return simulator.estimate(gpu=gpu, **options | changes)


def blocks_of(shape: Shape) -> tuple[int, int]:
    """The query rows and key rows of today's kernel on an H100, or zeros for standard attention.

    A forward tile may hold several heads of a group. They share its loads of K and V, so the rows of all of them count.
    """
    if shape.purpose == STANDARD:
        return 0, 0
    dtype, window = np.dtype(ml_dtypes.bfloat16), (shape.window or None, 0 if shape.causal else None)
    sizes = (shape.batch, shape.heads, shape.n, shape.d), (shape.batch, shape.kv_heads, shape.n_k, shape.d)
    if shape.backward:
        q, k = (SimpleNamespace(shape=size, dtype=dtype) for size in sizes)
        plan = fa_numba.explain(q, k, k, layout="bhsd", window=window, gpu="H100").backward
        return plan.query_tile, plan.key_tile
    queries, keys = (Tensor.compact("x", dtype, size) for size in sizes)
    config = forward_config(Problem(queries, keys, keys, 1.0, *window), CARDS["H100"])
    return config.queries * config.heads, config.keys


def read(path: Path, purpose: str) -> list[Measurement]:
    with path.open(newline="") as file:
        return [_measurement(row) for row in csv.DictReader(file) if row["purpose"] == purpose]


def _measurement(row: dict[str, str]) -> Measurement:
    sizes: dict[str, Any] = {name: int(row[name]) for name in Shape._fields[1:]}
    shape = Shape(row["purpose"], **sizes | {name: bool(sizes[name]) for name in ("causal", "backward")})
    blocks = None if shape.purpose == STANDARD else (int(row["query_rows"]), int(row["key_rows"]))
    return Measurement(
        shape, blocks, float(row["microseconds"]) / 1e6, *(int(row.get(x, 0)) for x in Measurement._fields[3:])
    )
