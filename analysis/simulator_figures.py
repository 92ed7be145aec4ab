"""Draws the figures of docs/io-analysis.md and docs/simulator.md: `python -m analysis.simulator_figures [FOLDER]`."""

import sys
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import simulator
from simulator import Machine, Run
from simulator.model.blocks import Block
from simulator.plots.canvas import colours_for, new_figure
from simulator.plots.paper import plot_figure_2
from simulator.schedules.steps import empty_statistics, online_softmax, scores
from simulator.theory.paper import reconstruct

FOLDER = Path(__file__).parents[1] / "docs" / "figures"
FORWARD = ("standard", "flash1", "flash2", "tall", "small-cache")
COLOURS = colours_for(FORWARD)
H100 = simulator.words("H100", "float16")


def as_fraction(tick: float, _: float) -> str:
    return str(Fraction(tick))


def softmax_run(row: np.ndarray, *, online: bool, block: int) -> tuple[Run, list[list[int]]]:
    """Runs a softmax of one row in HBM. Returns the run, and the positions that each pass read."""
    passes: list[list[int]] = []

    def schedule(machine: Machine) -> None:
        (x,) = machine.inputs("q")  # the row is stored as one query's features
        y = machine.allocate("softmax", *x.shape)
        passes.clear()

        def one_pass(i: Block) -> Iterator[tuple[Block, Any]]:
            passes.append([])
            for j in machine.blocks(machine.d, block):
                passes[-1].append(j.start)
                yield j, machine.load(x, i, j)

        for i in machine.blocks(1, 1):
            maximum, total = empty_statistics(machine, i)
            if online:
                for _, tile in one_pass(i):
                    online_softmax(machine, tile, maximum, total)
            else:
                for _, tile in one_pass(i):
                    maximum.assign(np.maximum(tile.row_max(), maximum))
                for _, tile in one_pass(i):
                    tile.exp_minus(maximum)
                    total += tile.row_sum()
            for j, tile in one_pass(i):
                tile.exp_minus(maximum)
                tile.normalise(total)
                machine.store(tile, y, i, j)

    return simulator.simulate(schedule, inputs=dict.fromkeys("qkv", row[None]), sram=2 * block), passes


def softmax_passes() -> Figure:
    length, block = 1024, 128
    row = np.random.default_rng(0).normal(size=length)
    figure = new_figure(8, 3.8)
    variants = {"Safe": ["maximum", "sum", "normalise and write"], "Online": ["maximum and sum", "normalise and write"]}
    for axes, (name, labels) in zip(figure.subplots(2, sharex=True), variants.items(), strict=True):
        run, passes = softmax_run(row, online=name == "Online", block=block)
        loads = 0
        for label, starts in zip(labels, passes, strict=True):
            colour = COLOURS["standard" if "write" in label else "flash1"]
            axes.bar(range(loads + 1, loads + len(starts) + 1), block, bottom=starts, width=0.9, color=colour)
            axes.text(loads + 0.6, length - 40, label, va="top")
            loads += len(starts)
        axes.set_title(f"{name} softmax: {len(passes)} passes, {run.reads:,} words read, {run.writes:,} written")
        axes.set(ylabel="place in the row", yticks=[0, length // 2, length], ylim=(0, length))
    axes.set_xlabel(f"loads of {block} scores, in order")
    return figure


def running_statistics(row: list[float], values: list[float]) -> list[list[float]]:
    """The maximum, sum and accumulator after each block of one key."""
    trace: list[list[float]] = []

    def schedule(machine: Machine) -> None:
        Q, K, V = machine.inputs("q", "k", "v")
        for i in machine.query_blocks():
            Qi, accumulator = machine.load(Q, i), machine.tile(1)
            maximum, total = empty_statistics(machine, i)
            for j in machine.key_blocks(i):
                S = scores(machine, Qi, machine.load(K, j), i, j)
                accumulator.add_product(online_softmax(machine, S, maximum, total, accumulator), machine.load(V, j))
                if state := [x.item() for tile in (maximum, total, accumulator) if (x := tile.peek()) is not None]:
                    trace.append(state)

    simulator.simulate(schedule, inputs={"q": [[1]], "k": np.c_[row], "v": np.c_[values]}, sram=16, blocks=(1, 1))
    return trace


def online_softmax_steps() -> Figure:
    row, values = [2.0, 1, 4, 3], [10.0, 20, 30, 40]
    maxima, totals, accumulators = np.transpose(running_statistics(row, values))
    panels = {"maximum m": maxima, "sum l": totals, "accumulator a": accumulators, "a / l": accumulators / totals}
    figure = new_figure(10, 3)
    figure.suptitle("Online softmax, one key at a time")
    for axes, (name, heights) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        bars = axes.bar(range(len(row)), heights, color=COLOURS["flash2" if name == "a / l" else "flash1"])
        axes.bar_label(bars, fmt="%.4g")
        axes.set_xticks(range(len(row)), [f"s={s:g}\nv={v:g}" for s, v in zip(row, values, strict=True)])
        axes.set(title=name, yticks=[])
        axes.margins(y=0.12)
    return figure


def memory_held() -> Figure:
    heads, word_bytes, marked = 32, 2, 8192
    gib = heads * word_bytes / 2**30
    lengths = [2**power for power in range(9, 17)]
    runs = {name: [simulator.simulate(name, n=n, d=64, sram=H100) for n in lengths] for name in ("standard", "flash2")}
    one_tensor = [run.by_tensor["scores"].writes * gib for run in runs["standard"]]
    figure = new_figure(7, 4)
    axes = figure.add_subplot(title=f"HBM held by {heads} heads, d = 64, 16-bit words", ylabel="GiB")
    for name, label in (("standard", "standard: Q, K, V, O, S and P"), ("flash2", "flash2: Q, K, V, O and LSE")):
        axes.loglog(lengths, [run.hbm_peak * gib for run in runs[name]], "o-", color=COLOURS[name], label=label, base=2)
    axes.plot(lengths, one_tensor, "--", color="0.3", label="one score tensor")
    height = one_tensor[lengths.index(marked)]
    axes.annotate(
        f"{height:g} GiB at N = {marked}", (marked, height), (1.5 * marked, 1), arrowprops={"arrowstyle": "->"}
    )
    axes.set_xticks(lengths, map(str, lengths))
    axes.set_xlabel("sequence length N")
    axes.yaxis.set_major_formatter(as_fraction)
    axes.grid(color="0.9")
    axes.legend()
    return figure


def recomputation() -> Figure:
    names = [name for name in simulator.SCHEDULES if name.endswith("backward")]
    runs = [simulator.simulate(name, n=8192, d=64, sram=H100) for name in names]
    figure = new_figure(9, 2.9)
    figure.suptitle(f"The backward pass of one head: N = 8,192, d = 64, M = {H100:,}")
    panels = {"GFLOP": [run.flops / 1e9 for run in runs], "million words moved": [run.traffic / 1e6 for run in runs]}
    colours = [COLOURS["standard"]] + [COLOURS["flash1"]] * (len(runs) - 1)
    for axes, (label, amounts) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        axes.bar_label(axes.barh(names, amounts, color=colours), fmt="%.1f", padding=3)
        axes.set_xlabel(label)
        axes.margins(x=0.2)
    axes.invert_yaxis()
    return figure


def paper_overflow() -> Figure:
    d = 64
    sizes = np.geomspace(d, 256 * d * d, 300).round().astype(int)
    table = simulator.sweep(["flash1-backward", "flash1"], n=65_536, d=d, sram=sizes, blocks="paper")
    figure = new_figure(7, 3.6)
    axes = figure.add_subplot(title=f"SRAM that the paper's blocks need, d = {d}", xlabel="M / d²", ylabel="peak / M")
    for name, colour in colours_for(table.schedules).items():
        shares = [(point.sram / d**2, (point.peak or 0) / point.sram) for point in table if point.schedule == name]
        axes.loglog(*zip(*shares, strict=True), color=colour, label=name, base=2)
    axes.axhline(1, color="black", ls="--", lw=1, label="fits below this line")
    axes.xaxis.set_major_formatter(as_fraction)
    axes.yaxis.set_major_formatter(as_fraction)
    axes.grid(color="0.9")
    axes.legend()
    return figure


def traffic() -> Figure:
    return simulator.plot(simulator.sweep(FORWARD, n=65_536, d=64, sram=[2**power for power in range(6, 25)]))


def best_schedule() -> Figure:
    names = ["standard", "flash1", "flash2", "small-cache", "best"]
    return simulator.plot(simulator.sweep(names, n=65_536, d=64, sram=[2**power for power in range(6, 25)]))


def paper_figure_2() -> Figure:
    return plot_figure_2(reconstruct())


def traffic_by_tensor() -> Figure:
    return simulator.plot_tensors(simulator.sweep(["standard", "flash1", "flash2"], n=8192, d=64, sram=H100))


def tile_order() -> Figure:
    shape: dict[str, Any] = {"n": 512, "d": 64, "sram": H100, "blocks": (64, 64)}
    return simulator.plot_tiles(
        simulator.simulate("flash1", **shape, causal=True),
        simulator.simulate("flash2", **shape, window=(128, 0)),
        simulator.simulate("flash2", **shape, density=0.375),
    )


FIGURES: tuple[Callable[[], Figure], ...] = (
    softmax_passes,
    online_softmax_steps,
    memory_held,
    recomputation,
    traffic,
    traffic_by_tensor,
    tile_order,
    paper_overflow,
    best_schedule,
    paper_figure_2,
)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for draw in FIGURES:
        save_small(draw(), folder / f"{draw.__name__.replace('_', '-')}.png")


def save_small(figure: Figure, path: Path) -> None:
    """Saves a PNG with a palette, which keeps the file small."""
    figure.savefig(path, dpi=110)
    with Image.open(path) as image:
        image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
    print(f"Wrote {path}", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else FOLDER)
