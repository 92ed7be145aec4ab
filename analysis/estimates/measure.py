"""Measure every shape's time and traffic: `python -m analysis.estimates.measure`. Needs a GPU, PyTorch and `ncu`."""

from __future__ import annotations

import csv
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

import fa_numba
from analysis import ncu as nsight
from analysis.bench import timing
from analysis.bench.runner import free_memory
from analysis.estimates.measurements import blocks_of
from analysis.estimates.shapes import STANDARD, Shape, shapes

COUNTERS = {
    "l2_read_bytes": nsight.L2_READ,
    "l2_write_bytes": nsight.L2_WRITTEN,
    "dram_read_bytes": nsight.DRAM_READ,
    "dram_write_bytes": nsight.DRAM_WRITTEN,
    "cycles": "sm__cycles_elapsed.max",
}


def _compile(shape: Shape) -> None:
    """Fills the kernel cache. The sizes choose tiles and splits, so the call has its real ones."""
    import cupy
    import ml_dtypes

    q = cupy.zeros((shape.batch, shape.n, shape.heads, shape.d), ml_dtypes.bfloat16)
    k, v = (cupy.zeros((shape.batch, shape.n_k, shape.kv_heads, shape.d), q.dtype) for _ in "kv")
    out, lse = fa_numba.attention(q, k, v, return_lse=True, **shape.options)
    if shape.backward:
        fa_numba.attention_backward(q, q, k, v, out, lse, **shape.options)
    cupy.cuda.Device().synchronize()
    cupy.get_default_memory_pool().free_all_blocks()


def row_of(shape: Shape, blocks: tuple[int, int], milliseconds: float) -> dict[str, Any]:
    settings = {name: int(value) if isinstance(value, bool) else value for name, value in shape._asdict().items()}
    return settings | {"query_rows": blocks[0], "key_rows": blocks[1], "microseconds": round(1000 * milliseconds, 1)}


def _timed_rows() -> list[dict[str, Any]]:
    from analysis.estimates.calls import call_for

    rows = []
    for shape in shapes():
        run = call_for(shape, random=True)
        rows.append(row_of(shape, blocks_of(shape), timing.milliseconds({"call": run}, rounds=2)["call"]))
        del run
        free_memory()
    return rows


def counters_by_call(log: str, separator: str) -> list[dict[str, int]]:
    """Each counter, summed over the kernels from one separator to the next."""
    calls: list[list[dict[str, Any]]] = []
    for kernel in nsight.kernels_in(log):
        if separator in kernel["name"]:
            calls.append([])
        elif calls:
            calls[-1].append(kernel)
    return [
        {name: round(sum(kernel[metric] for kernel in call)) for name, metric in COUNTERS.items()} for call in calls
    ]


def write_rows(rows: list[dict[str, Any]], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def main(
    output: Annotated[Path, typer.Option(help="The CSV file to write.")] = Path("measurements.csv"),
    ncu: Annotated[str, typer.Option(help="Nsight Compute's command.")] = nsight.COMMAND,
) -> None:
    nsight.require(ncu)
    ours = [shape for shape in shapes() if shape.purpose != STANDARD]
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 16), multiprocessing.get_context("spawn")) as pool:
        compiled = pool.map(_compile, ours)
        from analysis.estimates import calls  # imports PyTorch while the kernels compile

        list(compiled)
    rows = _timed_rows()
    write_rows(rows, output)  # so that the times survive a failure of the profiler
    log = output.with_suffix(".ncu.log")
    nsight.profile(ncu, calls.__name__, COUNTERS.values(), log)
    counters = counters_by_call(log.read_text(), calls.SEPARATOR)
    write_rows([row | counted for row, counted in zip(rows, counters, strict=True)], output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    typer.run(main)
