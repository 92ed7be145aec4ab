"""Compare estimates with measurements, and draw both plots: `python -m analysis.estimates.report`. Needs no GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import simulator
from analysis.estimates import measurements
from analysis.estimates.measurements import Measurement
from analysis.estimates.shapes import CALIBRATION, HELD_OUT, L2_SWEEP, LONG_BATCHES, STANDARD
from analysis.simulator_figures import save_small
from simulator import Estimate, Gpu
from simulator.display import Report
from simulator.plots.canvas import colours_for, new_figure

QUANTITIES = {"dram_read_bytes": "DRAM reads", "l2_read_bytes": "L2 reads", "seconds": "time"}
_FORWARD, _BACKWARD = colours_for(("forward", "backward")).values()

Pairs = list[tuple[Measurement, Estimate]]


def compare(path: Path, purpose: str) -> Pairs:
    return [(one, one.estimate()) for one in measurements.read(path, purpose)]


def errors(pairs: Pairs, quantity: str) -> np.ndarray:
    """The size of each estimate's error, as a share of the measured value."""
    return np.array([abs(getattr(cost, quantity) / getattr(one, quantity) - 1) for one, cost in pairs])


def is_beyond_l2(one: Measurement) -> bool:
    return 4 * one.shape.n_k * one.shape.d > Gpu.named("H100").l2_bytes


def table(sets: dict[str, Pairs]) -> Report:
    rows = [["shapes", "count", *QUANTITIES.values()]]
    for name, pairs in sets.items():
        cells = [f"{np.median(own := errors(pairs, quantity)):.1%} / {own.max():.1%}" for quantity in QUANTITIES]
        rows.append([name, str(len(pairs)), *cells])
    return Report("Error of the estimate: median / worst", rows, names_first=True)


def predicted_against_measured(pairs: Pairs) -> Figure:
    figure = new_figure(10, 5)
    figure.suptitle(f"{len(pairs)} held-out shapes on an H100. The bands are ±10% and ±25%")
    panels = ("dram_read_bytes", "DRAM reads", "MB", 1e-6), ("seconds", "time", "ms", 1e3)
    for axes, (quantity, title, unit, scale) in zip(figure.subplots(1, 2), panels, strict=True):
        points = scale * np.array([[getattr(each, quantity) for each in pair] for pair in pairs])
        ends = np.array([points.min() / 1.5, points.max() * 1.5])
        for share in (0.1, 0.25):
            axes.fill_between(ends, ends * (1 - share), ends * (1 + share), color="black", alpha=0.09, lw=0)
        for backward, colour in ((False, _FORWARD), (True, _BACKWARD)):
            for beyond, marker in ((False, "o"), (True, "^")):
                chosen = [(one.shape.backward, is_beyond_l2(one)) == (backward, beyond) for one, _ in pairs]
                label = ("backward" if backward else "forward") + ", K and V beyond L2" * beyond
                axes.loglog(*points[chosen].T, marker, color=colour, ms=4.5, label=label)
        axes.set(title=title, xlabel=f"measured ({unit})", ylabel=f"predicted ({unit})", xlim=ends, ylim=ends)
    axes.legend(frameon=False)
    return figure


def both_levels(pairs: Pairs) -> Figure:
    figure = new_figure(12, 4.8)
    by_length, by_cache = figure.subplots(1, 2)
    _against_length(by_length, pairs)
    longest = next(one for one, _ in pairs if one.shape.n == 131_072)
    caches = np.geomspace(2**22, 2**28, 25).round().astype(int).tolist()
    simulator.plot_estimates([longest.estimate(Gpu.named("H100", l2_bytes=size)) for size in caches], ax=by_cache)
    gpu, shape = Gpu.named("H100"), longest.shape
    (dot,) = by_cache.plot(gpu.l2_bytes, longest.dram_read_bytes, "o", color="black", ms=4)
    # The two-level machine, with one partition of the cache as its SRAM.
    runs = [simulator.simulate("flash2", n=shape.n, d=shape.d, sram=size // gpu.l2_partitions // 2) for size in caches]
    (law,) = by_cache.plot(caches, [run.in_bytes(2).reads for run in runs], color=_BACKWARD)
    labels = (
        "predicted, from L2",
        "predicted, from DRAM",
        "measured",
        "from DRAM, if the blocks were sized to the L2 cache",
    )
    by_cache.legend([*by_cache.lines[:2], dot, law], labels, frameon=False, loc="lower left")
    by_cache.sharey(by_length)
    return figure


def _against_length(axes: Axes, pairs: Pairs) -> None:
    first = pairs[0][0]
    lengths = np.geomspace(first.shape.n, pairs[-1][0].shape.n, 49).round().astype(int).tolist()
    simulator.plot_estimates([first.estimate(n=n, n_k=n) for n in lengths], ax=axes)
    for quantity in ("l2_read_bytes", "dram_read_bytes"):
        (dots,) = axes.plot(
            [one.shape.n for one, _ in pairs], [getattr(one, quantity) for one, _ in pairs], "o", c="k", ms=4
        )
    gpu = Gpu.named("H100")
    edge = axes.axvline(gpu.l2_bytes / gpu.l2_partitions / (4 * first.shape.d), color="0.5", ls=":")
    labels = "predicted, from L2", "predicted, from DRAM", "measured", "K and V fill one L2 partition"
    axes.legend([*axes.lines[:2], dots, edge], labels, frameon=False)


def main(
    path: Annotated[Path, typer.Argument(help="A file from analysis.estimates.measure.")] = measurements.H100,
    folder: Annotated[Path, typer.Option(help="Where the plots go.")] = Path("figures"),
) -> None:
    held_out, sweep = compare(path, HELD_OUT), compare(path, L2_SWEEP)
    sets = {
        "held out": held_out,
        "  of those, K and V beyond L2": [pair for pair in held_out if is_beyond_l2(pair[0])],
        "sweep of N, not fitted": sweep,
        "standard attention, not fitted": compare(path, STANDARD),
        "long batches": compare(path, LONG_BATCHES),
        "calibration, shipped tiles": compare(path, CALIBRATION),
    }
    print(table(sets).text())
    folder.mkdir(parents=True, exist_ok=True)
    save_small(predicted_against_measured(held_out), folder / "estimates.png")
    save_small(both_levels(sweep), folder / "both-levels.png")


if __name__ == "__main__":
    typer.run(main)
