"""Attention while another stream holds a few multiprocessors.

NCCL's kernels do that in data-parallel training and in ring attention.
"""

import statistics
import time
from functools import partial

import torch

from analysis.bench.cases import Case, Record
from analysis.bench.contenders import Contender, checked_contenders, rehearse
from analysis.bench.timing import Call
from analysis.bench.workloads import Workload

WORK = Workload("32 heads, d=128 N=16384", 1, 32, 16384, 128)
BUSY_BLOCKS = 8
_CYCLES_A_MILLISECOND = 1_980_000  # of an H100 at its highest clock
_QUEUEING_CYCLES = 4 * _CYCLES_A_MILLISECOND  # the GPU waits this long, while the host queues everything


def milliseconds(run: Call, streams: list[torch.cuda.Stream], busy_milliseconds: float) -> float:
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


def slowdown(run: Call, rounds: int) -> float:
    """The factor by which the time grows when other blocks are busy for half of it."""
    streams = [torch.cuda.Stream() for _ in range(BUSY_BLOCKS)]
    run()
    alone = statistics.median(milliseconds(run, [], 0) for _ in range(rounds))
    return statistics.median(milliseconds(run, streams, alone / 2) for _ in range(rounds)) / alone


def _measure(record: Record) -> None:
    contenders = checked_contenders(WORK, record)
    for direction in Contender._fields:
        factors = {name: slowdown(getattr(own, direction), record.rounds or 5) for name, own in contenders.items()}
        record.add("Time, over the time alone", factors, WORK.peers, row=direction.title())


SUITES = {"shared-gpu": [Case(WORK.name, _measure, partial(rehearse, WORK))]}
