"""Reads the measurements, and makes the estimate that corresponds to each."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Any, NamedTuple

import simulator
from analysis.estimates.shapes import STANDARD, Shape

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
        options["window"] = (self.shape.window, 0) if self.shape.window else None
        options["blocks"] = self.blocks
        return simulator.estimate(gpu=gpu, **options | changes)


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
