"""Compare the simulator with an H100's counters: `python -m analysis.counters`. Needs Nsight Compute's `ncu`."""

from __future__ import annotations

import json
import multiprocessing
import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from analysis import counter_report
from analysis import ncu as nsight
from analysis.counter_experiments import Experiment, curves, experiments
from fa_numba.runtime.device import Card
from fa_numba.runtime.kernel_cache import binary_for
from fa_numba.runtime.program import Launch

_CAPABILITY = (9, 0)


def expectations(card: Card, names: dict[str, str]) -> counter_report.Expected:
    """The simulator's counts. They are saved with the counters, so a report can be redrawn after the tiles change."""
    rows = [
        {"panel": each.panel, "name": each.name, "x": each.x, "simulated": each.simulated}
        | {"kernels": [names[repr(launch.spec)] for launch in each.program.launches]}
        for each in experiments(card)
    ]
    return {"card": card.name, "panels": curves(), "experiments": rows}


def compile_all(chosen: Iterable[Experiment]) -> dict[str, str]:
    """Fills the disk cache, so that nothing compiles under the profiler. Returns the kernel name of each spec."""
    launches = {repr(launch.spec): launch for each in chosen for launch in each.program.launches}
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 16), multiprocessing.get_context("spawn")) as pool:
        return dict(zip(launches, pool.map(_compile, launches.values()), strict=True))


def _compile(launch: Launch) -> str:
    return binary_for(launch.spec, launch.arguments, _CAPABILITY).name


def main(
    output: Annotated[Path, typer.Option(help="The folder for counters, table and figure.")] = Path("counter-results"),
    ncu: Annotated[str, typer.Option(help="Nsight Compute's command.")] = nsight.COMMAND,
) -> None:
    from fa_numba.runtime.driver import card_of

    nsight.require(ncu)
    card = card_of(0)
    if card.capability != _CAPABILITY:
        raise SystemExit(f"the Hopper kernels cannot run on the {card.name}")
    output.mkdir(parents=True, exist_ok=True)
    (output / counter_report.EXPECTED).write_text(json.dumps(expectations(card, compile_all(experiments(card)))))
    nsight.profile(ncu, "analysis.counter_experiments", counter_report.METRICS, output / counter_report.COUNTERS)
    counter_report.main(output)


if __name__ == "__main__":
    typer.run(main)
