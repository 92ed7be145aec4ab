"""Time the Hopper forward kernel with other tile shapes: `python -m analysis.estimates.tiles`.

It needs a GPU and PyTorch. The times calibrate the cost of a step, and try the tiles that the model
prefers to the shipped ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import ml_dtypes
import numpy as np
import typer

from analysis import counter_experiments, counters
from analysis.bench import timing
from analysis.counter_experiments import Experiment
from analysis.estimates.measure import row_of, write_rows
from analysis.estimates.shapes import CALIBRATION, Shape
from fa_numba.runtime.device import Card

TILES = {  # by head size, as (query rows, key rows); the first is the shipped one
    64: ((256, 64), (192, 128), (128, 128), (256, 32)),
    128: ((128, 128), (192, 80), (192, 64), (128, 64), (128, 32)),
    256: ((128, 64), (128, 32)),
}
_LENGTHS, _WORDS = (1024, 8192), 2**25  # of each array


def experiments(card: Card) -> Iterator[tuple[Shape, tuple[int, int], Experiment]]:
    for d, tiles in TILES.items():
        for n in _LENGTHS:
            heads = _WORDS // (n * d)
            for rows, keys in tiles:
                experiment = counter_experiments.retiled_forward(card, heads, n, rows // 64, keys, d)
                yield Shape(CALIBRATION, 1, heads, heads, n, n, d), (rows, keys), experiment


def timed_rows() -> list[dict[str, Any]]:
    from fa_numba.runtime.cupy_device import cupy, cupy_device

    device = cupy_device(0)
    random = np.random.default_rng(0).standard_normal(_WORDS, np.float32).astype(ml_dtypes.bfloat16)
    data = {name: cupy.asarray(np.roll(random, 12_345 * place).view(np.uint8)) for place, name in enumerate("qkv")}
    results = cupy.empty_like(data["q"]), cupy.empty_like(data["q"])
    planned = list(experiments(device.card))
    runs = [
        counter_experiments.launcher(
            each, device, {name: data.get(name, results[name == "lse"]) for name in each.arrays}
        )
        for *_, each in planned
    ]
    named = {str(number): run for number, run in enumerate(runs)}
    times = timing.milliseconds(named, clock=timing.GPU._replace(slow=math.inf))
    return [row_of(shape, tile, ms) for (shape, tile, _), ms in zip(planned, times.values(), strict=True)]


def main(output: Annotated[Path, typer.Option(help="The CSV file to write.")] = Path("tiles.csv")) -> None:
    from fa_numba.runtime.driver import card_of

    counters.compile_all(each for *_, each in experiments(card_of(0)))
    write_rows(timed_rows(), output)


if __name__ == "__main__":
    typer.run(main)
