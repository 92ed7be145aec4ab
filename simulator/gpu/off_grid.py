"""What fa_numba's kernels do where one work tile for each block of one head would leave the GPU idle."""

from typing import NamedTuple

from simulator.gpu.cards import Gpu
from simulator.gpu.kernels import FLOAT_BYTES, Heads, Operands
from simulator.gpu.l2 import DramBytes
from simulator.gpu.tiling import Launch
from simulator.gpu.timing import Time, busy_cycles, is_tiled, streaming_time, work_tile_cycles
from simulator.model.blocks import count_blocks
from simulator.model.problem import Problem

_FEW_QUERIES, _FEW_KEYS, _WIDEST_HEAD = 64, 128, 256
_QUERIES_THAT_SHARE_TILES = 127  # up to which a group's heads are packed into one tile
_DECODED_ROWS, _LEAST_DECODED_KEYS, _NARROWEST_DECODED_HEAD = 32, 512, 64  # within these, memory bounds decoding
_DECODED_FP8_ROWS = 16
_PADDED_HEADS = (64, 96, 128, 192, _WIDEST_HEAD)  # the sizes that the kernels multiply
_FLOAT32_HEADS, _PADDED_PAIRS = range(64, 129), (64, 128)
_WORK_FOR_PAIRS, _REUSE_FOR_PAIRS = 10**8, 70  # with less of either, float32 is not split into pairs of float16
_LEAST_SPLIT, _MOST_SPLITS = 512, 128
_DECODING = (
    "a 16-bit forward pass with no blocks given, at most {} queries for each key head, "
    f"{_LEAST_DECODED_KEYS} keys or more, head sizes of {_NARROWEST_DECODED_HEAD} to {_WIDEST_HEAD}"
)


class Decoding(NamedTuple):
    rows: int  # the queries of a whole group of heads
    keys: int  # that any of them sees
    flops: int
    moved: DramBytes


class Split(NamedTuple):
    """A kernel whose inner loops are each shared by several work tiles. A second kernel merges their results."""

    splits: int
    time: Time
    reread_bytes: int  # of the resident blocks, by the work tiles after the first
    partial_bytes: int  # in float32
    result_bytes: int  # that the kernel would have stored without splits


def decoding(problem: Problem, heads: Heads, word_bytes: int, cache_bytes: int) -> Decoding | None:
    """The forward pass of a few queries, which reads K and V once for each group. None for any other call."""
    n, d, d_v = problem.n, problem.d, problem.d_v
    rows, keys = n * heads.query_heads // heads.kv_heads, problem.n_k - max(problem.mask.lowest or 0, 0)
    has_usual_heads = min(d, d_v) >= _NARROWEST_DECODED_HEAD and max(d, d_v) <= _WIDEST_HEAD
    most_rows = _DECODED_ROWS if cache_bytes == word_bytes else _DECODED_FP8_ROWS
    if rows > most_rows or keys < _LEAST_DECODED_KEYS or not has_usual_heads or word_bytes == FLOAT_BYTES:
        return None
    pairs = heads.batch * heads.kv_heads
    reads = word_bytes * rows * d + cache_bytes * keys * (d + d_v)
    moved = DramBytes(pairs * reads, pairs * rows * (word_bytes * d_v + FLOAT_BYTES))
    return Decoding(rows, keys, 2 * pairs * rows * keys * (d + d_v), moved)


def our_operands(problem: Problem, heads: Heads, word_bytes: int) -> Operands:
    """Raises for a call that takes kernels of which the model knows nothing."""
    _check_is_modelled(problem, heads, word_bytes)
    sizes = _PADDED_PAIRS if word_bytes == FLOAT_BYTES else _PADDED_HEADS
    padded = (next(size for size in sizes if size >= d) for d in (problem.d, problem.d_v))
    return Operands(word_bytes, sum(padded) / (problem.d + problem.d_v))


def split_into_pairs(problem: Problem, heads: Heads, operands: Operands, backward: bool) -> DramBytes:
    """What the kernel moves that first copies q, k, v and dout of a float32 call."""
    by_queries = heads.query_heads * problem.n * (problem.d + backward * problem.d_v)
    reads = FLOAT_BYTES * heads.batch * (by_queries + heads.kv_heads * problem.n_k * (problem.d + problem.d_v))
    return DramBytes(reads, reads * operands.padding)


def fp8_is_not_modelled() -> ValueError:
    return ValueError(
        f"the model covers an FP8 cache only in decoding: {_DECODING.format(_DECODED_FP8_ROWS)}, and no schedule"
    )


def _check_is_modelled(problem: Problem, heads: Heads, word_bytes: int) -> None:
    if max(problem.d, problem.d_v) > _WIDEST_HEAD:
        kind = f"heads wider than {_WIDEST_HEAD}, as in a latent cache"
    elif word_bytes == FLOAT_BYTES and not (problem.d in _FLOAT32_HEADS and problem.d_v in _FLOAT32_HEADS):
        kind = f"float32 with head sizes outside {_FLOAT32_HEADS[0]} to {_FLOAT32_HEADS[-1]}"
    elif problem.n_k <= _FEW_KEYS:
        kind = f"short sequences, of up to {_FEW_KEYS} keys"
    elif problem.n <= (_QUERIES_THAT_SHARE_TILES if heads.query_heads > heads.kv_heads else _FEW_QUERIES):
        kind = f"so few queries. It covers them only in decoding: {_DECODING.format(_DECODED_ROWS)}"
    elif word_bytes == FLOAT_BYTES and not _has_work_for_pairs(problem, heads):
        kind = "float32 with so little work"
    else:
        return
    raise ValueError(
        f"the model does not cover fa_numba's kernels for {kind}. "
        "Name a schedule, such as flash2, to estimate that algorithm instead"
    )


def _has_work_for_pairs(problem: Problem, heads: Heads) -> bool:
    rows, keys = problem.n * heads.query_heads // heads.kv_heads, problem.n_k
    work = heads.batch * heads.kv_heads * rows * keys * (problem.d + problem.d_v)
    return work >= _WORK_FOR_PAIRS and rows * keys >= _REUSE_FOR_PAIRS * (rows + keys)


def split_of(launch: Launch, gpu: Gpu) -> Split | None:
    """The split that would end soonest, if a kernel has too few work tiles for the GPU and any split gains."""
    kernel, fitted = launch.kernel, gpu.calibration
    tiles, (first, end) = kernel.units * kernel.tiles_per_unit, kernel.inner_range
    if not (is_tiled(kernel) and kernel.trace.band) or tiles >= gpu.multiprocessors * (1 if kernel.is_uneven else 2):
        return None
    loop = float(work_tile_cycles(kernel, gpu).max()) - fitted.work_tile_cycles
    resident, stored = (kernel.units * round(kernel.l2_bytes(way, streamed=False).sum()) for way in ("reads", "writes"))
    partial = stored if kernel.has_parts else stored * FLOAT_BYTES // kernel.operands.word_bytes
    busy = busy_cycles(kernel, gpu)
    best, least = None, launch.time.seconds
    for count in range(2, min(int((end - first).max()) * kernel.trace.band.size // _LEAST_SPLIT, _MOST_SPLITS) + 1):
        cycles = count_blocks(tiles * count, gpu.multiprocessors) * (loop / count + fitted.work_tile_cycles)
        computing = Time(fitted.launch_seconds + cycles / gpu.clock_hz, max(busy, key=lambda unit: busy[unit].sum()))
        time = max(computing, streaming_time(launch.dram, gpu))
        if (seconds := time.seconds + streaming_time(DramBytes(count * partial, stored), gpu).seconds) < least:
            best, least = Split(count, time, (count - 1) * resident, count * partial, stored), seconds
    return best
