"""Time decoding beside its peers: `python -m analysis.decode_benchmark`. Needs a GPU and PyTorch.

Every contender is a CUDA graph of many calls, so no host time counts. As in the layers of a model, each call has a
cache of its own, and all share the lengths and the page table. The caches together are far larger than L2.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

import cupy
import torch
import typer

import fa_numba
from analysis.peers import LARGEST_ERROR, sdpa, setup
from analysis.timing import milliseconds
from analysis.workloads import CUDNN, FLASH2

HEADS, KV_HEADS, D, PAGE = 32, 8, 128, 16
TOKEN_BYTES = 2 * KV_HEADS * D * 2  # of K and V, in bfloat16
K = 1024
GRID = [(n,) * batch for batch in (1, 8, 32, 128) for n in (K, 4 * K, 16 * K, 128 * K)]
UNEVEN = [(4 * K, *[256] * 15), (16 * K, *[512] * 15), (128 * K, *[K] * 31), (32 * K, *[256] * 127)]
OURS, PAGED, APPENDING = "Ours", "Paged", "With append"
PEERS = (CUDNN, FLASH2)
LARGE_BYTES = 2**29  # of a cache that should be read at the speed of memory; smaller ones take turns over this many
_GRAPH_BYTES, _MOST_CALLS = 2**31, 128  # in one graph
_SPARE_BYTES = 2**32  # of the card's memory

Call = Callable[[], Any]


class Row(NamedTuple):
    lengths: tuple[int, ...]
    microseconds: dict[str, float]

    @property
    def nbytes(self) -> int:
        return sum(self.lengths) * TOKEN_BYTES

    @property
    def terabytes_a_second(self) -> float:
        return self.nbytes / self.microseconds[OURS] / 1e6

    @property
    def speedup(self) -> float:
        return min(self.microseconds.get(name, math.inf) for name in PEERS) / self.microseconds[OURS]

    @property
    def cost_of_pages(self) -> float:
        return self.microseconds[PAGED] / self.microseconds[OURS]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


class Batch:
    """A query for each of some lengths, and caches for them that are cut from a pool of random keys and values."""

    def __init__(self, pool: Sequence[torch.Tensor], lengths: tuple[int, ...]):
        self.lengths, self.q, nbytes = lengths, random(len(lengths), 1, HEADS, D), sum(lengths) * TOKEN_BYTES
        self.capacity = math.ceil(max(lengths) / PAGE) * PAGE
        layers, tokens = math.ceil(LARGE_BYTES / nbytes), len(lengths) * self.capacity
        self.caches = [[each[n * tokens : (n + 1) * tokens] for each in pool] for n in range(layers)]
        self.repeats = max(1, min(_MOST_CALLS, _GRAPH_BYTES // nbytes) // layers)
        self.pages = torch.randperm(tokens // PAGE, device="cuda").int().view(len(lengths), -1)

    def calls(self, name: str) -> list[Call]:
        """One for each cache. Each returns (batch, 1, head, feature)."""
        shape = (-1, PAGE if name == PAGED else self.capacity, KV_HEADS, D)
        caches = [[each.view(shape) for each in pair] for pair in self.caches]
        if name in PEERS:
            return [partial(sdpa, name, self.q, k, v) for k, v in caches]
        levels = torch.tensor(self.lengths, device="cuda", dtype=torch.int32)
        tensors = {"q": self.q, "cache_seqlens": levels} | ({"page_table": self.pages} if name == PAGED else {})
        if name == APPENDING:
            k, v = random(2, len(self.lengths), 1, KV_HEADS, D)
            angles = random(self.capacity, D // 2).float()
            tensors |= {"cache_seqlens": levels - 1, "k": k, "v": v}
            tensors |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        arrays = {key: cupy.from_dlpack(tensor) for key, tensor in tensors.items()}
        attend = partial(fa_numba.attention_with_kvcache, **arrays)
        return [partial(attend, k_cache=cupy.from_dlpack(k), v_cache=cupy.from_dlpack(v)) for k, v in caches]

    def error(self, name: str, out: Any) -> float:
        """Relative to float32 attention, for the first cache: the larger of the first and the last sequence's."""
        errors = []
        for b in (0, len(self.lengths) - 1):
            j = torch.arange(self.lengths[b], device="cuda")
            rows = self.pages[b, j // PAGE].long() * PAGE + j % PAGE if name == PAGED else b * self.capacity + j
            k, v = (each[rows].float().transpose(0, 1) for each in self.caches[0])
            exact = (self.q[b].float().view(KV_HEADS, -1, D) @ k.mT / D**0.5).softmax(-1) @ v
            errors.append((torch.from_dlpack(out)[b].reshape(exact.shape) - exact).norm() / exact.norm())
        return float(torch.stack(errors).max())


def replay_of(calls: Sequence[Call], between: Call, *, is_peer: bool) -> Call:
    """Captures warm calls on a stream of their library's. The replay runs on the default stream."""

    def launch_all() -> None:
        for call in calls:
            between()
            call()

    torch.cuda.synchronize()
    if is_peer:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            launch_all()
        return graph.replay
    with cupy.cuda.Stream(non_blocking=True) as stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        stream.begin_capture()
        launch_all()
        return partial(stream.end_capture().launch, cupy.cuda.Stream.null)


def measure(
    pool: Sequence[torch.Tensor], lengths: tuple[int, ...], names: Sequence[str], between: Call, rounds: int
) -> Row:
    batch, replays, alive = Batch(pool, lengths), {}, []
    for name in names:
        alive.append(calls := batch.calls(name))  # a graph holds only the addresses of its arrays
        try:
            out = calls[0]()
        except RuntimeError as error:
            if name not in PEERS:
                raise
            print(f"{name} cannot run {len(lengths)} x {lengths[0]}: {str(error).splitlines()[0]}")
            continue
        if name != APPENDING and not (wrong := batch.error(name, out)) < LARGEST_ERROR:
            raise SystemExit(f"{name} is wrong at {len(lengths)} x {lengths[0]}: its relative error is {wrong:.2g}")
        replays[name] = replay_of(calls * batch.repeats, between, is_peer=name in PEERS)
    count = len(batch.caches) * batch.repeats
    return Row(lengths, {name: 1000 * ms / count for name, ms in milliseconds(replays, rounds).items()})


def copy_bandwidth(rounds: int) -> float:
    """TB/s, read plus written, of the faster of the driver's copy and a kernel's."""
    source, target = random(2, 2**29)
    copies = {"driver": lambda: target.copy_(source), "kernel": lambda: torch.neg(source, out=target)}
    return 2 * source.nbytes / min(milliseconds(copies, rounds).values()) / 1e9


def main(
    rounds: int = 3,
    apart: Annotated[
        bool, typer.Option(help="Put a tiny kernel before each call, so that calls cannot overlap.")
    ] = False,
) -> None:
    between: Call = random(1).neg_ if apart else lambda: None
    between()
    print(setup())
    print(f"Copy bandwidth: {(bandwidth := copy_bandwidth(rounds)):.2f} TB/s\n")
    torch.cuda.empty_cache()
    tokens = min(max(map(sum, GRID)), (torch.cuda.mem_get_info()[0] - _SPARE_BYTES) // TOKEN_BYTES)
    pool = [random(tokens, KV_HEADS, D) for _ in "kv"]

    def fits(lengths: tuple[int, ...]) -> bool:
        return math.ceil(LARGE_BYTES / TOKEN_BYTES / sum(lengths)) * len(lengths) * max(lengths) <= tokens

    names, rows = (OURS, *PEERS, PAGED, APPENDING), []
    print_header("Batch", "Keys", "MiB", *(f"{name}, µs" for name in names), "Ours, TB/s", "Speed-up")
    for lengths in filter(fits, GRID):
        rows.append(row := measure(pool, lengths, names, between, rounds))
        times = (f"{row.microseconds[name]:.1f}" if name in row.microseconds else "none" for name in names)
        speeds = f"{row.terabytes_a_second:.2f}", f"{row.speedup:.2f}"
        print_row(len(lengths), f"{lengths[0] // K}k", row.nbytes >> 20, *times, *speeds)
    speedups = [row.speedup for row in rows]
    slowest = min(row.terabytes_a_second for row in rows if row.nbytes >= LARGE_BYTES)
    print(f"\n{len(rows)} of {len(GRID)} shapes fit the card's memory.")
    print(f"Over the faster peer: geometric mean {statistics.geometric_mean(speedups):.3f}, least {min(speedups):.3f}.")
    print(f"Caches from {LARGE_BYTES >> 20} MiB: at least {slowest / bandwidth:.1%} of the copy bandwidth.")
    print(f"Pages of {PAGE} tokens: at most {max(row.cost_of_pages for row in rows):.3f} times the time.\n")

    print_header("Lengths", "MiB", "µs", "The same keys evenly spread, µs", "Ratio")
    for lengths in filter(fits, UNEVEN):
        spread = (sum(lengths) // len(lengths),) * len(lengths)
        uneven, even = (measure(pool, each, [OURS], between, rounds).microseconds[OURS] for each in (lengths, spread))
        label = f"1 x {lengths[0] // K}k and {len(lengths) - 1} x {lengths[1]}"
        print_row(label, sum(lengths) * TOKEN_BYTES >> 20, f"{uneven:.1f}", f"{even:.1f}", f"{uneven / even:.2f}")


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
