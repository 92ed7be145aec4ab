"""Times attention while another stream holds a few multiprocessors: `python -m analysis.shared_gpu`.

NCCL's kernels do that in data-parallel training and in ring attention. It needs a GPU and PyTorch.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from analysis.contenders import OURS, Contender, contender, random_data
from analysis.peers import setup
from analysis.workloads import CUDNN, FLASH2, Workload

BUSY_BLOCKS = 8
_CYCLES_A_MILLISECOND = 1_980_000  # of an H100 at its highest clock
_QUEUEING_CYCLES = 4 * _CYCLES_A_MILLISECOND  # the GPU waits this long, while the host queues everything


def milliseconds(run: Callable[[], Any], streams: list[torch.cuda.Stream], busy_milliseconds: float) -> float:
    """The time of one call from rest. It starts just after each of the `streams` has started a block that spins."""
    released, start, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    torch.cuda.synchronize()
    time.sleep(0.04)
    torch.cuda._sleep(_QUEUEING_CYCLES)
    released.record()
    for stream in streams:
        stream.wait_event(released)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(int(busy_milliseconds * _CYCLES_A_MILLISECOND))
    torch.cuda._sleep(_CYCLES_A_MILLISECOND // 20)
    start.record()
    run()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end)


def slowdown(run: Callable[[], Any], rounds: int = 5) -> tuple[float, float]:
    """The time alone, and the factor by which it grows when other blocks are busy for half of it."""
    streams = [torch.cuda.Stream() for _ in range(BUSY_BLOCKS)]
    run()
    alone = statistics.median(milliseconds(run, [], 0) for _ in range(rounds))
    return alone, statistics.median(milliseconds(run, streams, alone / 2) for _ in range(rounds)) / alone


def main() -> None:
    print(setup(), "\n\n| Pass | Contender | Alone, ms | Slowdown |\n|---|---|---|---|")
    work = Workload("dense", 1, 32, 16384, 128)
    data = random_data(work)
    contenders = {name: contender(name, work, data) for name in (OURS, CUDNN, FLASH2)}
    for direction in Contender._fields:
        for name, passes in contenders.items():
            alone, factor = slowdown(getattr(passes, direction))
            print(f"| {direction} | {name} | {alone:.2f} | {factor:.2f} |", flush=True)


if __name__ == "__main__":
    main()
