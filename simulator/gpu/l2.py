"""DRAM traffic, from replaying a kernel's loads and stores through a least-recently-used L2 cache that starts empty.

Bytes that one work tile alone touches, and the first touch of the others, always reach DRAM, and are counted exactly.
The replay finds how often streamed blocks are fetched again. To be quick it follows only one streamed block in every
`stride`, each standing for that many, and only the first few heads.
"""

from typing import NamedTuple

import numpy as np

from simulator.errors import TooLarge
from simulator.gpu.cards import Gpu
from simulator.gpu.kernels import Kernel
from simulator.gpu.scheduler import Timeline, group_sizes, timeline
from simulator.model.blocks import count_blocks
from simulator.model.trace import Use

_MOST_SAMPLES, _FEWEST_SAMPLES = 128, 32  # followed blocks that fit in the cache at once
_USUAL_ACCESSES, MAX_ACCESSES = 500_000, 20_000_000
_USUAL_WORK_TILES = 20_000
_LEAST_PERIODS = 4  # of the order of work tiles; the first starts on an idle GPU, so it is unlike the others


class DramBytes(NamedTuple):
    reads: float
    writes: float


def compulsory_bytes(kernel: Kernel) -> DramBytes:
    """The DRAM traffic with a cache of unlimited size."""
    reads, writes = (kernel.units * kernel.l2_bytes(way, streamed=False).sum() for way in ("reads", "writes"))
    if (band := kernel.trace.band) is not None:
        first, end = kernel.inner_range
        visited = end > first
        rows = (
            min(end[visited].max(initial=0) * band.size, band.length)
            - first[visited].min(initial=len(band.allowed)) * band.size
        )
        rows = (
            max(rows, 0) * kernel.heads.batch * (kernel.heads.query_heads if kernel.by_keys else kernel.heads.kv_heads)
        )
        reads += rows * kernel.row_bytes(lambda use: _is_read(use) and not use.zeroed)
        writes += rows * kernel.row_bytes(_is_written)
    return DramBytes(float(reads), float(writes))


def dram_bytes(kernel: Kernel, cycles: np.ndarray, gpu: Gpu) -> DramBytes:
    """The DRAM traffic when a work tile of each outer block takes that many `cycles`."""
    reads, writes = compulsory_bytes(kernel)
    rows = _refetched_rows(kernel, cycles, gpu.calibration.l2_share * gpu.l2_bytes / gpu.l2_partitions)
    return DramBytes(reads + rows * kernel.row_bytes(_is_read), writes + rows * kernel.row_bytes(_is_written))


def _is_read(use: Use) -> bool:
    return use.actions != {"store"}  # the L2 cache must fetch a line to add to it


def _is_written(use: Use) -> bool:
    return use.actions != {"load"}


def _refetched_rows(kernel: Kernel, cycles: np.ndarray, capacity: float) -> float:
    band, (first, end) = kernel.trace.band, kernel.inner_range
    steps = int((end - first).sum()) * kernel.heads_per_unit  # of one unit
    if band is None or not kernel.streamed or not steps:
        return 0.0
    rows = band.length / len(band.allowed)  # in a streamed block, on average
    blocks_held = capacity / (rows * kernel.row_bytes())
    period, last_group = group_sizes(kernel)
    least_units = min(kernel.units, _LEAST_PERIODS * period + last_group)
    stride = max(blocks_held / _MOST_SAMPLES, min(least_units * steps / _USUAL_ACCESSES, blocks_held / _FEWEST_SAMPLES))
    stride = max(1, round(stride)) | 1  # odd, so that it does not pick the same blocks of every head
    affordable = min(_USUAL_ACCESSES * stride // steps, _USUAL_WORK_TILES // kernel.tiles_per_unit)
    units = min(kernel.units, max(affordable, min(least_units, 4 * _USUAL_ACCESSES * stride // steps), 1))
    if units * steps // stride > MAX_ACCESSES:
        raise TooLarge(
            f"replaying one head through the L2 cache takes {steps // stride:,} accesses, and the limit is "
            f"{MAX_ACCESSES:,}. Use a smaller n"
        )

    tiles = timeline(kernel, cycles, units)
    tile, address, time = _accesses(kernel, tiles, stride)
    # A work tile's unshared bytes take room too. They enter the cache evenly over its time.
    unshared = sum(kernel.l2_bytes(way, streamed=False) for way in ("reads", "writes"))[tiles.block]  # type: ignore[index]
    passing = np.diff(_total_by(time, tiles, unshared), prepend=0)
    refetched = _refetches(address, stride * rows * kernel.row_bytes(), passing, capacity)
    by_unit = np.bincount(tiles.unit[tile], refetched, units)
    regular = by_unit[: units - last_group] if units > last_group else by_unit
    typical = regular[len(regular) // 4 :].mean()
    return float(stride * rows * (by_unit.sum() + (kernel.units - units) * typical))


def _accesses(kernel: Kernel, tiles: Timeline, stride: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The work tile, address and time of each access to a followed block, in order of time. Addresses count blocks."""
    assert kernel.trace.band is not None
    heads, blocks = kernel.heads_per_unit, len(kernel.trace.band.allowed)
    tile, turn = np.divmod(np.arange(len(tiles.unit) * heads), heads)  # a work tile streams its heads in turn
    stream = tiles.unit[tile] * heads + turn if kernel.by_keys else tiles.unit[tile] // kernel.group
    first, end = (stream * blocks + bound[tiles.block[tile]] for bound in kernel.inner_range)
    counts = count_blocks(end, stride) - count_blocks(first, stride)
    loop = np.repeat(np.arange(len(tile)), counts)
    address = (count_blocks(first, stride)[loop] + np.arange(len(loop)) - (np.cumsum(counts) - counts)[loop]) * stride
    progress = (turn[loop] + (address - first[loop]) / (end - first)[loop]) / heads
    time = tiles.start[tile[loop]] + progress * (tiles.end - tiles.start)[tile[loop]]
    order = np.argsort(time, kind="stable")
    return tile[loop][order], address[order], time[order]


def _total_by(times: np.ndarray, tiles: Timeline, amounts: np.ndarray) -> np.ndarray:
    """How much has been done at each of `times`, if each work tile does its amount at a steady rate."""
    rate = amounts / (tiles.end - tiles.start)
    moments = np.concatenate([tiles.start, tiles.end])
    order = np.argsort(moments)
    rates = np.cumsum(np.concatenate([rate, -rate])[order])
    return np.interp(times, moments[order], np.append(0, np.cumsum(rates[:-1] * np.diff(moments[order]))))


def _refetches(addresses: np.ndarray, size: float, passing: np.ndarray, capacity: float) -> np.ndarray:
    """Marks the accesses that miss a block which was cached before. `passing` bytes enter the cache before each."""
    order = np.argsort(addresses, kind="stable")
    previous = np.full(len(addresses), -1)
    previous[order[1:]] = np.where(addresses[order[1:]] == addresses[order[:-1]], order[:-1], -1)
    # The cache holds the bytes of the accesses from `oldest` on. A hit moves its block's bytes to the new access.
    held, before, used, oldest, misses = (passing + size).tolist(), passing.tolist(), 0.0, 0, []
    for access, earlier in enumerate(previous.tolist()):
        used += held[access]
        if earlier >= oldest:
            held[earlier] -= size
            used -= size
        elif earlier >= 0:
            misses.append(access)
        while used - before[oldest] > capacity and oldest < access:
            used -= held[oldest]
            oldest += 1
    refetched = np.zeros(len(addresses))
    refetched[misses] = 1
    return refetched
