"""Time the public calls beside their peers: `python -m analysis.benchmark [suite ...]`. Needs a GPU and PyTorch."""

from __future__ import annotations

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import cupy
import torch
import typer

from analysis import benchmark_report
from analysis.contenders import OURS, Contender, contender, errors, random_data
from analysis.peers import LARGEST_ERROR, setup
from analysis.timing import milliseconds, sustained_milliseconds
from analysis.workloads import FLEX, PLAIN, SUITES, Workload


def measure(work: Workload, rounds: int) -> dict[str, Any]:
    """TFLOP/s by direction and contender, our errors, and why any peer could not run."""
    data = random_data(work)
    runners, refused = _contenders(work, data, work.peers)
    row: dict[str, Any] = {"name": work.name, "peers": work.peers, "refused": refused}
    row["errors"] = errors(work, data, runners[OURS])
    for direction in Contender._fields[work.deterministic :]:
        calls = {name: getattr(runner, direction) for name, runner in runners.items()}
        times = sustained_milliseconds(calls) if work.sustained else milliseconds(calls, rounds)
        row[direction] = {name: work.flops(backward=direction == "backward") / ms / 1e9 for name, ms in times.items()}
    return row


def _contenders(work: Workload, data: Any, peers: tuple[str, ...]) -> tuple[dict[str, Contender], dict[str, str]]:
    runners, refused = {OURS: contender(OURS, work, data)}, {}
    runners[OURS].backward()
    for name in peers:
        try:
            peer = contender(name, work, data)
            peer.backward()
            runners[name] = peer
        except Exception as error:  # a peer refuses in many ways, and the table says how
            refused[name] = str(error).partition("\n")[0]
    return runners, refused


def rehearse_all(workloads: list[Workload]) -> None:
    """Fills the disk caches, ours and the peers', in parallel processes."""
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 16), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_rehearse, sorted(workloads, key=lambda work: FLEX not in work.peers)))  # slowest first


def _rehearse(work: Workload) -> None:
    _contenders(work, random_data(work), tuple(name for name in work.peers if name != PLAIN))
    free_memory()


def free_memory() -> None:
    cupy.cuda.Device().synchronize()
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def main(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(SUITES)}. By default, grid.")] = None,
    output: Annotated[Path, typer.Option(help="The folder for tables, figures and plots.")] = Path("benchmark-results"),
    only: Annotated[str, typer.Option(help="Run the workloads whose name has this in it.")] = "",
    rounds: int = 3,
) -> None:
    if unknown := set(suites or ()) - set(SUITES):
        raise typer.BadParameter(f"there is no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    chosen = {suite: [work for work in SUITES[suite] if only in work.name] for suite in suites or ["grid"]}
    if not all(chosen.values()):
        raise typer.BadParameter(f"a suite has no workload with {only!r} in its name")
    rehearse_all([work for workloads in chosen.values() for work in workloads])

    output.mkdir(parents=True, exist_ok=True)
    worst = 0.0
    for suite, workloads in chosen.items():
        rows: list[dict[str, Any]] = []
        results = {"suite": f"{suite}-part" if only else suite, "setup": setup(), "rows": rows}
        for work in workloads:
            rows.append(measure(work, rounds))
            (output / f"{results['suite']}.json").write_text(json.dumps(results, indent=1))  # kept if a later one fails
            free_memory()
        print(benchmark_report.write(results, output), flush=True)
        worst = max([worst, *(error if error == error else 1 for row in rows for error in row["errors"])])
    if worst > LARGEST_ERROR:
        raise SystemExit(f"a result is wrong: its relative error is {worst:.2g}")


if __name__ == "__main__":
    typer.run(main)
