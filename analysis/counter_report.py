"""The counters' table and figure. `python -m analysis.counter_report FOLDER` draws them again, with no GPU."""

from __future__ import annotations

import itertools
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from analysis.ncu import DRAM_READ, DRAM_WRITTEN, L2_READ, L2_WRITTEN, kernels_in

COUNTERS, EXPECTED = "counters.csv", "expected.json"
TOLERANCE = 0.01
METRICS = (
    *(L2_READ, L2_WRITTEN, DRAM_READ, DRAM_WRITTEN),
    # These stay in the CSV, to explain a disagreement: TMA's share, and other loads before the L1 cache.
    "l1tex__m_xbar2l1tex_read_bytes_mem_global_op_tma_ld.sum",
    "l1tex__m_l1tex2xbar_write_bytes_mem_global_op_tma_st.sum",
    "l1tex__m_l1tex2xbar_write_bytes_mem_global_op_tma_red.sum",
    "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
)
_SIMULATED, _MEASURED, _DRAM = "#0072B2", "#D55E00", "#009E73"

Expected = dict[str, Any]
Row = dict[str, Any]  # an experiment, with each metric summed over its kernels


def measured(expected: Expected, log: str) -> list[Row]:
    """Sums the counters of each experiment's kernels, which the log lists in launch order."""
    kernels = kernels_in(log)
    names = [name for each in expected["experiments"] for name in each["kernels"]]
    if (found := [kernel["name"] for kernel in kernels]) != names:
        raise ValueError(f"{COUNTERS} should have the kernels {names}, but has {found}")
    rows, launches = [], iter(kernels)
    for each in expected["experiments"]:
        own = list(itertools.islice(launches, len(each["kernels"])))
        rows.append(each | {metric: sum(kernel.get(metric, math.nan) for kernel in own) for metric in METRICS})
    return rows


def table(expected: Expected, rows: list[Row]) -> str:
    heads = "Simulated reads", "Measured", "Difference", "DRAM", "Simulated writes", "Measured", "Difference", "DRAM"
    lines = [f"{expected['card']}. Bytes.", "", f"| Kernel | {' | '.join(heads)} |", "|---|" + "--:|" * len(heads)]
    directions = (L2_READ, DRAM_READ), (L2_WRITTEN, DRAM_WRITTEN)
    for row in rows:
        cells = [f"{row['panel']}: {row['name']}"]
        for simulated, (seen, dram) in zip(row["simulated"], directions, strict=True):
            cells += [f"{simulated:,}", f"{row[seen]:,.0f}", f"{row[seen] / simulated - 1:+.3%}", f"{row[dram]:,.0f}"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", *(f"{name}: {panel['setup']}." for name, panel in expected["panels"].items())]) + "\n"


def plot(expected: Expected, rows: list[Row]) -> Figure:
    figure = Figure((14, 4.6), layout="constrained")
    for axes, (name, panel) in zip(
        figure.subplots(1, len(expected["panels"])), expected["panels"].items(), strict=True
    ):
        own = [row for row in rows if row["panel"] == name]
        (_plot_curve if "points" in panel else _plot_bars)(axes, panel, own)
        axes.set_title(f"{name}\n{panel['setup']}", fontsize=11)
        axes.set_axisbelow(True)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Bytes read on the {expected['card']}")
    return figure


def _plot_curve(axes: Any, panel: dict[str, Any], rows: list[Row]) -> None:
    x, reads, dram = (np.array([row[key] for row in rows]) for key in ("x", L2_READ, DRAM_READ))
    axes.loglog(*zip(*panel["points"], strict=True), color=_SIMULATED, label="simulated")
    axes.loglog(x, reads, "o", color=_MEASURED, label="measured, from the L2 cache to the multiprocessors")
    axes.loglog(x, dram, "s:", color=_DRAM, label="measured, from DRAM")
    slope = np.polyfit(np.log(x), np.log(reads), 1)[0] if (reads > 0).all() else math.nan
    axes.text(0.97, 0.95, f"measured slope {slope:.2f}", ha="right", va="top", transform=axes.transAxes)
    axes.set_xticks(x, [f"{each:,}" for each in x])
    axes.set_xticks([], minor=True)
    axes.set(xlabel=panel["axis"], ylabel="bytes read")
    axes.grid(alpha=0.3)


def _plot_bars(axes: Any, panel: dict[str, Any], rows: list[Row]) -> None:
    y = np.arange(len(rows))
    axes.barh(y, [row["simulated"][0] / 1e9 for row in rows], 0.3, color=_SIMULATED)
    axes.plot([row[L2_READ] / 1e9 for row in rows], y, "o", color=_MEASURED)
    axes.plot([row[DRAM_READ] / 1e9 for row in rows], y, "s", color=_DRAM, markeredgecolor="white")
    axes.set_yticks(y, [row["name"].replace(", ", "\n", 1) for row in rows], fontsize=9)
    axes.invert_yaxis()
    axes.set_xlabel("GB read")
    axes.grid(axis="x", alpha=0.3)


def main(folder: Path) -> None:
    try:
        expected = json.loads((folder / EXPECTED).read_text())
        rows = measured(expected, (folder / COUNTERS).read_text())
    except (OSError, KeyError, ValueError) as error:
        raise SystemExit(f"{folder} does not hold a whole run of analysis.counters: {error!r}") from error
    print(text := table(expected, rows))
    (folder / "counters.md").write_text(text)
    plot(expected, rows).savefig(folder / "counters.png", dpi=100)
    if wrong := [row["name"] for row in rows if not abs(row[L2_READ] / row["simulated"][0] - 1) <= TOLERANCE]:
        raise SystemExit(f"reads differ from the simulator's by more than {TOLERANCE:.0%}: {'; '.join(wrong)}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "counter-results"))
