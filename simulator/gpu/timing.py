"""How long a kernel takes, and which resource sets that time."""

from typing import NamedTuple

import numpy as np

from simulator.gpu.cards import Gpu
from simulator.gpu.kernels import FLOAT_BYTES, Kernel
from simulator.gpu.l2 import DramBytes
from simulator.gpu.scheduler import timeline
from simulator.model.blocks import count_blocks

_SCHEDULED_WORK_TILES = 5000  # enough waves to show how unevenly the multiprocessors finish
_FLOAT32_COST = 4  # of a product, in 16-bit products: three for its pairs, and one for splitting the weights


class Time(NamedTuple):
    seconds: float
    bound: str


def busy_cycles(kernel: Kernel, gpu: Gpu) -> dict[str, np.ndarray]:
    """The cycles for which a work tile of each outer block keeps each part of its multiprocessor busy."""
    reads, writes = kernel.l2_bytes("reads"), kernel.l2_bytes("writes")
    flops, exponentials, left_words = (
        kernel.padding * kernel.count(key) for key in ("matmul_flops", "exponentials", "left_operand_words")
    )
    word_bytes, padding = kernel.operands
    operands = word_bytes * padding * (flops / (2 * gpu.matmul_rows) + left_words)
    products = flops * padding * (_FLOAT32_COST if word_bytes == FLOAT_BYTES else 1)
    return {
        "tensor cores": products * gpu.multiprocessors * gpu.clock_hz / gpu.tensor_flops,
        "exponentials": exponentials / gpu.exponentials_per_cycle,
        "shared memory": operands / gpu.shared_bytes_per_cycle,
        "L2": (reads + writes) / gpu.l2_bytes_per_cycle,
    }


def work_tile_cycles(kernel: Kernel, gpu: Gpu) -> np.ndarray:
    """How long a work tile of each outer block takes: as long as its busiest unit, plus its prologue and epilogue."""
    busy, fitted = busy_cycles(kernel, gpu), gpu.calibration
    per_score = fitted.backward_softmax_cycles if "dout" in kernel.trace.uses else fitted.forward_softmax_cycles
    busy["tensor cores"] += per_score * kernel.padding * kernel.count("exponentials")
    first, end = kernel.inner_range
    busy["tensor cores"] += fitted.step_cycles * (end - first) * kernel.heads_per_unit
    return np.max(list(busy.values()), axis=0) + fitted.work_tile_cycles


def is_tiled(kernel: Kernel) -> bool:
    """Whether the kernel multiplies matrices in an inner loop. Any other is taken to run at the speed of DRAM."""
    return kernel.trace.band is not None and bool(kernel.count("matmul_flops").any())


def kernel_time(kernel: Kernel, dram: DramBytes, gpu: Gpu) -> Time:
    """The time until the last multiprocessor finishes, or the time that the DRAM traffic takes if that is longer."""
    seconds, bound = streaming_time(dram, gpu)
    if not is_tiled(kernel):
        return Time(seconds, bound)
    cycles, fitted = work_tile_cycles(kernel, gpu), gpu.calibration
    hertz, span = gpu.clock_hz, _makespan(kernel, cycles)
    if fitted.launch_seconds + span / hertz < seconds:
        return Time(seconds, bound)
    share = kernel.units / gpu.multiprocessors
    causes = {name: share * busy.sum() for name, busy in busy_cycles(kernel, gpu).items()}
    causes["latency"] = fitted.launch_seconds * hertz + share * fitted.work_tile_cycles * len(cycles)
    causes["idle multiprocessors"] = span - share * cycles.sum()
    return Time(fitted.launch_seconds + span / hertz, max(causes, key=causes.__getitem__))


def streaming_time(dram: DramBytes, gpu: Gpu) -> Time:
    launch = gpu.calibration.launch_seconds
    moving = (dram.reads + dram.writes) / (gpu.calibration.dram_share * gpu.dram_bytes_per_second)
    return Time(launch + moving, "DRAM" if moving > launch else "latency")


def _makespan(kernel: Kernel, cycles: np.ndarray) -> float:
    """Cycles from the first work tile's start to the last one's end."""
    if kernel.is_serial:
        return float(count_blocks(kernel.units, kernel.multiprocessors) * cycles.sum())
    if not kernel.is_uneven:
        waves = count_blocks(kernel.units * len(cycles), kernel.multiprocessors)
        return float(waves * cycles.mean())
    units = min(kernel.units, max(1, _SCHEDULED_WORK_TILES // len(cycles)))
    others = (kernel.units - units) * cycles.sum() / kernel.multiprocessors
    return float(timeline(kernel, cycles, units).end.max() + others)
