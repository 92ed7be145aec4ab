"""A benchmark's table and plot. `python -m analysis.benchmark_report grid.json` draws them again, with no GPU."""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

Results = dict[str, Any]


def write(results: Results, folder: Path) -> str:
    """Returns the table."""
    text = table(results)
    (folder / f"{results['suite']}.md").write_text(text)
    plot(results).savefig(folder / f"{results['suite']}.png", dpi=90)
    return text


def table(results: Results) -> str:
    rows, directions = results["rows"], _directions(results)
    peers = {row["peers"][0] for row in rows}
    lines = [
        f"{results['setup']}. TFLOP/s.",
        "",
        "| Workload | Peers |" + "".join(f" {each.title()} | Ratio |" for each in directions),
    ]
    lines.append("|---|---|" + "---|---|" * len(directions))
    for row in rows:
        cells = [row["name"], " / ".join([*row[directions[0]]][1:])]
        for direction in directions:
            ratio = _ratio(row, direction)
            cells += [
                " / ".join(f"{speed:.0f}" for speed in row[direction].values()),
                f"{ratio:.2f}" if ratio else "none",
            ]
        lines.append(f"| {' | '.join(cells)} |")
    lines += ["", "Ours comes first, and the ratio is to the first peer."]
    for direction in directions if len(peers) == 1 else ():
        if ratios := [ratio for row in rows if (ratio := _ratio(row, direction))]:
            lines.append(
                f"{direction.title()}: geometric mean {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.2f}."
            )
    lines.append(f"Largest relative error: {np.max([row['errors'] for row in rows]):.1e}.")
    lines += [f"{name} cannot run {row['name']}: {why}" for row in rows for name, why in row["refused"].items()]
    return "\n".join(lines) + "\n"


def plot(results: Results) -> Figure:
    rows, directions = results["rows"], _directions(results)
    names = [*dict.fromkeys(name for row in rows for name in row[directions[0]])]
    figure = Figure((12, 1.5 + 3 * len(directions)), layout="constrained")
    panels = figure.subplots(len(directions), sharex=True, squeeze=False)[:, 0]
    width = 0.8 / max(len(row[directions[0]]) for row in rows)
    for axes, direction in zip(panels, directions, strict=True):
        for name in names:
            bars = [
                (x + [*row[direction]].index(name) * width, row[direction][name])
                for x, row in enumerate(rows)
                if name in row[direction]
            ]
            axes.bar(*zip(*bars, strict=True), width, align="edge", label=name)
        axes.set_ylabel(f"{direction}, TFLOP/s")
        axes.set_axisbelow(True)
        axes.grid(axis="y", alpha=0.3)
    panels[-1].set_xticks(np.arange(len(rows)) + 0.4, [row["name"] for row in rows], rotation=35, ha="right")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(names), frameon=False)
    figure.suptitle(results["setup"])
    return figure


def _directions(results: Results) -> list[str]:
    return [direction for direction in ("forward", "backward") if direction in results["rows"][0]]


def _ratio(row: Results, direction: str) -> float | None:
    ours, *_ = row[direction].values()
    peer = row[direction].get(row["peers"][0])
    return ours / peer if peer else None


if __name__ == "__main__":
    path = Path(sys.argv[1])
    print(write(json.loads(path.read_text()), path.parent))
