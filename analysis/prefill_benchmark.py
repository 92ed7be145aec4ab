"""Time prefill on a KV cache: `python -m analysis.prefill_benchmark pages`, or `mixed`. Needs a GPU and PyTorch.

Each ratio compares two ways to the same result, in the same run. Both are CUDA graphs, so no host time counts. As in a
model, an ordinary kernel comes before each step, so that steps cannot overlap.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import cupy
import torch
import typer

import fa_numba
from analysis.decode_benchmark import HEADS, KV_HEADS, PAGE, D, K, print_header, print_row, random, replay_of
from analysis.peers import LARGEST_ERROR, setup
from analysis.timing import milliseconds

PAGE_SIZES = (16, 64, 256)
# Sequences, queries and keys
CHUNKS = [(4, 4 * K, 4 * K), (16, 512, 2 * K), (4, K, 16 * K), (1, 128, 32 * K), (32, 128, 4 * K), (32, 64, 4 * K)]
MIXED = [(1, 2 * K, 128, 4 * K), (4, 512, 64, 2 * K), (1, 512, 256, K), (1, 128, 8, 32 * K)]  # see `time_batch`
SINGLE_TOKENS = [(8, 4 * K), (16, K), (64, 4 * K), (256, K)]  # sequences and keys
_STEPS = 4  # in one graph

Step = Sequence[Callable[[], Any]]  # calls whose outputs, end to end, are the result
app = typer.Typer(help=__doc__)


def call(
    function: Callable[..., Any] = fa_numba.attention_with_kvcache, /, **tensors: torch.Tensor
) -> Callable[[], Any]:
    arrays = {name: cupy.from_dlpack(tensor) for name, tensor in tensors.items()}
    return partial(function, **arrays, causal=True)


def integers(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, device="cuda", dtype=torch.int32)


def in_pages(k: torch.Tensor, v: torch.Tensor, size: int) -> dict[str, torch.Tensor]:
    """The tokens of two contiguous caches, in shuffled pages."""
    order = torch.randperm(k.shape[0] * k.shape[1] // size, device="cuda")
    k_pool, v_pool = (cache.view(-1, size, *cache.shape[2:])[order] for cache in (k, v))
    return {"k_cache": k_pool, "v_cache": v_pool, "page_table": order.argsort().int().view(len(k), -1)}


def microseconds(steps: Mapping[str, Step], rounds: int) -> list[float]:
    """The time of each step, once its result agrees with the first one's."""
    outputs = {name: [torch.from_dlpack(each()).flatten() for each in step] for name, step in steps.items()}
    expected = torch.cat(next(iter(outputs.values()))).float()
    for name, own in outputs.items():
        if not (error := float((torch.cat(own) - expected).norm() / expected.norm())) < LARGEST_ERROR:
            raise SystemExit(f"{name} is wrong: its relative error is {error:.2g}")
    (between := random(1).neg_)()
    graphs = {name: replay_of([between, *step] * _STEPS, lambda: None, is_peer=False) for name, step in steps.items()}
    return [1000 * ms / _STEPS for ms in milliseconds(graphs, rounds).values()]


def time_batch(prompts: int, queries: int, singles: int, keys: int, rounds: int) -> list[float]:
    """Prompts of so many queries, and then single tokens: in two calls that are not packed, and in one that is."""
    lengths = integers([queries] * prompts + [1] * singles)
    q, levels = random(prompts * queries + singles, HEADS, D), integers([keys] * len(lengths))
    caches = in_pages(random(len(lengths), keys, KV_HEADS, D), random(len(lengths), keys, KV_HEADS, D), PAGE)
    table = caches.pop("page_table")
    offsets = torch.cat([integers([0]), lengths.cumsum(0).int()])
    halves = (
        (q[: prompts * queries].view(prompts, queries, HEADS, D), slice(prompts)),
        (q[prompts * queries :].view(singles, 1, HEADS, D), slice(prompts, None)),
    )
    apart = [call(q=own, **caches, page_table=table[at], cache_seqlens=levels[at]) for own, at in halves if len(own)]
    packed = call(q=q, **caches, page_table=table, cache_seqlens=levels, cu_seqlens_q=offsets)
    return microseconds({"The calls apart": apart, "The packed call": [packed]}, rounds)


@app.command()
def pages(d: int = D, rounds: int = 3) -> None:
    """Chunked prefill through pages, and plain `attention`, as multiples of the time on a contiguous cache."""
    print(setup(), "\n")
    titles = *(f"Pages of {size}" for size in PAGE_SIZES), "attention"
    print_header("Sequences", "Queries", "Keys", "Contiguous, µs", *titles)
    for sequences, queries, keys in CHUNKS:
        k, v = (random(sequences, keys, KV_HEADS, d) for _ in "kv")
        common = {"q": random(sequences, queries, HEADS, d), "cache_seqlens": integers([keys] * sequences)}
        steps = {"The contiguous call": [call(**common, k_cache=k, v_cache=v)]}
        steps |= {f"The call with pages of {size}": [call(**common, **in_pages(k, v, size))] for size in PAGE_SIZES}
        steps["attention"] = [call(fa_numba.attention, q=common["q"], k=k, v=v)]
        contiguous, *others = microseconds(steps, rounds)
        print_row(
            sequences, queries, f"{keys // K}k", f"{contiguous:.1f}", *(f"{us / contiguous:.3f}" for us in others)
        )


@app.command()
def mixed(rounds: int = 3) -> None:
    """A packed batch, as a multiple of the time of its prompts and its single tokens called apart."""
    print(setup(), "\n")
    print_header("Prompts", "Single tokens", "Keys", "Apart, µs", "Packed, µs", "Ratio")
    for prompts, queries, singles, keys in [*MIXED, *((0, 0, *batch) for batch in SINGLE_TOKENS)]:
        apart, packed = time_batch(prompts, queries, singles, keys, rounds)
        label = f"{prompts} x {queries}" if prompts else "none"
        print_row(label, singles, f"{keys // K}k", f"{apart:.1f}", f"{packed:.1f}", f"{packed / apart:.3f}")


if __name__ == "__main__":
    app()
