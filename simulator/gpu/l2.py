"""DRAM traffic, from replaying a kernel's loads and stores through a least-recently-used L2 cache that starts empty.

Bytes that one work tile alone touches, and the first touch of the others, always reach DRAM, and are counted exactly.
The replay finds how often streamed blocks are fetched again. To be quick it follows only one streamed block in every
`stride`, each standing for that many, and only the first few heads. If that is still too much, it replays a few short
intervals of time.
"""

from typing import NamedTuple

import numpy as np

from simulator.gpu.cards import Gpu
from simulator.gpu.kernels import Kernel
from simulator.gpu.scheduler import Timeline, group_sizes, timeline
from simulator.model.blocks import count_blocks
from simulator.model.trace import Use

_MOST_SAMPLES, _FEWEST_SAMPLES = 128, 32  # followed blocks that fit in the cache at once
_USUAL_ACCESSES, _MOST_ACCESSES = 400_000, 1_000_000
_USUAL_WORK_TILES, _MOST_WORK_TILES = 20_000, 200_000
_LEAST_PERIODS = 4  # of the order of work tiles; the first starts on an idle GPU, so it is unlike the others
_INTERVALS = 23  # a prime, so that they do not fall at the same point of every head


class DramBytes(NamedTuple):
    reads: float
    writes: float


def compulsory_bytes(kernel: Kernel) -> DramBytes:
    """The DRAM traffic with a cache of unlimited size."""
    reads, writes = (kernel.units * kernel.l2_bytes(way, streamed=False).sum() for way in ("reads", "writes"))
    rows = _streamed_rows(kernel)
    reads += rows * kernel.row_bytes(lambda use: _is_read(use) and not use.zeroed)
    writes += rows * kernel.row_bytes(_is_written)
    return DramBytes(float(reads), float(writes))


def dram_bytes(kernel: Kernel, cycles: np.ndarray, gpu: Gpu) -> DramBytes:
    """The DRAM traffic when a work tile of each outer block takes that many `cycles`."""
    reads, writes = compulsory_bytes(kernel)
    rows = _refetched_rows(kernel, cycles, gpu.l2_bytes / gpu.l2_partitions)
    return DramBytes(reads + rows * kernel.row_bytes(_is_read), writes + rows * kernel.row_bytes(_is_written))


def _is_read(use: Use) -> bool:
    return use.actions != {"store"}  # the L2 cache must fetch a line to add to it


def _is_written(use: Use) -> bool:
    return use.actions != {"load"}


def _streamed_rows(kernel: Kernel) -> int:
    """How many different rows the work tiles stream, over all heads."""
    band, (first, end) = kernel.trace.band, kernel.inner_range
    if band is None or not (visited := end > first).any():
        return 0
    rows = min(int(end[visited].max()) * band.size, band.length) - int(first[visited].min()) * band.size
    return rows * kernel.heads.batch * (kernel.heads.query_heads if kernel.by_keys else kernel.heads.kv_heads)


def _refetched_rows(kernel: Kernel, cycles: np.ndarray, capacity: float) -> float:
    band, (first, end) = kernel.trace.band, kernel.inner_range
    steps = int((end - first).sum()) * kernel.heads_per_unit  # of one unit
    if band is None or not kernel.streamed or not steps:
        return 0.0
    rows = band.length / len(band.allowed)  # in a streamed block, on average
    blocks_held = capacity / (rows * kernel.row_bytes())
    period, last_group = group_sizes(kernel)
    least_units = min(kernel.units, _LEAST_PERIODS * period + last_group, max(1, _MOST_WORK_TILES // len(cycles)))
    stride = max(blocks_held / _MOST_SAMPLES, min(least_units * steps / _USUAL_ACCESSES, blocks_held / _FEWEST_SAMPLES))
    stride = max(1, round(stride)) | 1  # odd, so that it does not pick the same blocks of every head
    affordable = min(_USUAL_ACCESSES * stride // steps, _USUAL_WORK_TILES // len(cycles))
    units = min(kernel.units, max(affordable, least_units))
    replay = _Replay(kernel, timeline(kernel, cycles, units), stride, stride * rows * kernel.row_bytes(), capacity)

    if (accesses := units * steps / stride) > _MOST_ACCESSES:
        fetched = replay.miss_rate(_USUAL_ACCESSES / accesses) * kernel.units * steps * rows
        return max(0.0, fetched - _streamed_rows(kernel))
    by_unit = replay.refetches_by_unit()
    regular = by_unit[: units - last_group] if units > last_group else by_unit
    return float(stride * rows * (by_unit.sum() + (kernel.units - units) * regular[len(regular) // 4 :].mean()))


class _Accesses(NamedTuple):
    """Each array has a value for each access to a followed block, in order of time."""

    tile: np.ndarray
    address: np.ndarray  # in blocks
    time: np.ndarray
    loop_start: np.ndarray  # when its inner loop began
    step_time: np.ndarray  # from one block of that loop to the next


class _Replay(NamedTuple):
    kernel: Kernel
    tiles: Timeline
    stride: int
    size: float  # the bytes that a followed block stands for
    capacity: float

    def refetches_by_unit(self) -> np.ndarray:
        tile, _, refetched = self._between(0, self.tiles.end.max())
        return np.bincount(self.tiles.unit[tile], refetched, self.tiles.unit.max() + 1)

    def miss_rate(self, share: float) -> float:
        """Misses for each access, in evenly spaced intervals that cover `share` of the time."""
        spacing = self.tiles.end.max() / _INTERVALS
        missed = []
        for start in (np.arange(_INTERVALS) + (1 - share) / 2) * spacing:
            _, is_first, refetched = self._between(start, start + share * spacing)
            missed.append((is_first | refetched)[len(is_first) // 4 :])  # the first quarter fills the cache
        return float(np.concatenate(missed).mean())

    def _between(self, start: float, end: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each access in that interval: its work tile, whether it is the block's first, and whether a refetch."""
        running = np.flatnonzero((self.tiles.end > start) & (self.tiles.start < end))
        tiles = Timeline(*(column[running] for column in self.tiles))
        accesses = _accesses(self.kernel, tiles, self.stride, start, end)
        # A work tile's unshared bytes take room too. They enter the cache evenly over its time.
        unshared = self.kernel.l2_bytes("reads", streamed=False) + self.kernel.l2_bytes("writes", streamed=False)
        passing = np.diff(_total_by(np.append(start, accesses.time), tiles, unshared[tiles.block]))
        is_first, refetched = _least_recently_used(accesses.address, self.size, passing, self.capacity)
        reach = self.stride * self.capacity / self.size
        return running[accesses.tile], is_first, refetched & ~_catches_up(accesses, is_first | refetched, reach)


def _accesses(kernel: Kernel, tiles: Timeline, stride: int, start: float, end: float) -> _Accesses:
    """The accesses of those work tiles from time `start` to `end`."""
    assert kernel.trace.band is not None
    heads, blocks = kernel.heads_per_unit, len(kernel.trace.band.allowed)
    # One entry for each inner loop: a work tile streams its heads in turn.
    tile, turn = np.divmod(np.arange(len(tiles.unit) * heads), heads)
    stream = tiles.unit[tile] * heads + turn if kernel.by_keys else tiles.unit[tile] // kernel.group
    first, last = (stream * blocks + bound[tiles.block[tile]] for bound in kernel.inner_range)
    duration = (tiles.end - tiles.start)[tile] / heads
    begins, step_time = tiles.start[tile] + turn * duration, duration / np.maximum(last - first, 1)
    reached = (np.clip(first + np.ceil((moment - begins) / step_time), first, last) for moment in (start, end))
    low, high = (count_blocks(address.astype(int), stride) for address in reached)

    loop = np.repeat(np.arange(len(tile)), high - low)
    address = ((high - np.cumsum(high - low))[loop] + np.arange(len(loop))) * stride
    time = begins[loop] + (address - first[loop]) * step_time[loop]
    order = np.argsort(time, kind="stable")
    loop = loop[order]
    return _Accesses(tile[loop], address[order], time[order], begins[loop], step_time[loop])


def _catches_up(accesses: _Accesses, missed: np.ndarray, reach: float) -> np.ndarray:
    """Marks the misses that share an earlier one's fetch, because their multiprocessor is under `reach` blocks behind.

    The timeline gives every step the same time. On a GPU, a multiprocessor that misses is slower, so those behind it in
    the same stream catch up and stay with it. An H100 fetches once for about each cache's worth of their spread.
    """
    misses = np.flatnonzero(missed)
    earliest = np.maximum(accesses.loop_start, accesses.time - reach * accesses.step_time)
    shared = np.zeros(len(missed), bool)
    fetched_at: dict[int, float] = {}
    columns = (column[misses].tolist() for column in (accesses.address, accesses.time, earliest))
    for access, address, time, since in zip(misses.tolist(), *columns, strict=True):
        if address in fetched_at and fetched_at[address] >= since:
            shared[access] = True
        else:
            fetched_at[address] = time
    return shared


def _total_by(times: np.ndarray, tiles: Timeline, amounts: np.ndarray) -> np.ndarray:
    """How much has been done at each of `times`, if each work tile does its amount at a steady rate."""
    rate = amounts / (tiles.end - tiles.start)
    moments = np.concatenate([tiles.start, tiles.end])
    order = np.argsort(moments)
    rates = np.cumsum(np.concatenate([rate, -rate])[order])
    return np.interp(times, moments[order], np.append(0, np.cumsum(rates[:-1] * np.diff(moments[order]))))


def _least_recently_used(
    addresses: np.ndarray, size: float, passing: np.ndarray, capacity: float
) -> tuple[np.ndarray, np.ndarray]:
    """Marks each block's first access, and the later ones that miss. `passing` bytes enter the cache before each."""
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
    refetched = np.zeros(len(addresses), bool)
    refetched[misses] = True
    return previous < 0, refetched
