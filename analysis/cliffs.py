"""Searches for shapes where we are slow: `python -m analysis.cliffs --seed 0`. Needs a GPU and PyTorch.

It draws shapes on log scales, times every back end of PyTorch's that takes each, and lists the worst ratios.
"""

from __future__ import annotations

import statistics
import warnings
from dataclasses import replace

import typer

from analysis.benchmark import free_memory, measure, rehearse_all
from analysis.contenders import OURS, Contender
from analysis.peers import LARGEST_ERROR, setup
from analysis.workloads import SUITES, random_shapes


def main(seed: int = 0, count: int = 60, rounds: int = 3, worst: int = 10, suite: str | None = None) -> None:
    """With `--suite`, the shapes are those of one of the benchmark's suites."""
    warnings.simplefilter("ignore", UserWarning)  # PyTorch warns of each back end that cannot run a shape
    workloads = SUITES[suite] if suite else random_shapes(seed, count)
    rehearse_all([replace(work, peers=()) for work in workloads])
    rows = []
    for work in workloads:
        rows.append(row := measure(work, rounds))
        if not all(error <= LARGEST_ERROR for error in row["errors"]):
            raise SystemExit(f"{work.name} is wrong: its relative errors are {row['errors']}")
        free_memory()

    print(f"{setup()}. {f'Suite {suite}' if suite else f'Seed {seed}'}. A ratio is the fastest peer's time over ours.")
    for direction in Contender._fields:
        results = []
        for row in rows:
            peers = {name: speed for name, speed in row[direction].items() if name != OURS}
            if peers:
                best = max(peers, key=peers.__getitem__)
                results.append((row[direction][OURS] / peers[best], row["name"], best))
        ratios = [ratio for ratio, *_ in results]
        mean, slow = statistics.geometric_mean(ratios), sum(ratio < 0.9 for ratio in ratios)
        print(f"\n{direction.title()}: geometric mean {mean:.2f} over {len(ratios)} shapes; {slow} are under 0.9.")
        print("\n| Batch, queries, keys, heads, d | Fastest peer | Ratio |\n|---|---|---|")
        print("\n".join(f"| {name} | {best} | {ratio:.2f} |" for ratio, name, best in sorted(results)[:worst]))


if __name__ == "__main__":
    typer.run(main)
