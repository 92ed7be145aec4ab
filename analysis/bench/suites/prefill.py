"""Prefill on a KV cache.

Each ratio compares two ways to the same result, in the same run. Both are CUDA graphs, so no host time counts. As in a
model, an ordinary kernel comes before each step, so that steps cannot overlap.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import cupy
import torch

import fa_numba
from analysis.bench.cases import Record, rehearsed
from analysis.bench.suites.decode import HEADS, KV_HEADS, PAGE, D, K, random, replay_of
from fa_numba.integrations.torch import attention_with_kvcache

PAGE_SIZES = (16, 64, 256)
# Sequences, queries and keys
CHUNKS = [(4, 4 * K, 4 * K), (16, 512, 2 * K), (4, K, 16 * K), (1, 128, 32 * K), (32, 128, 4 * K), (32, 64, 4 * K)]
MIXED = [(1, 2 * K, 128, 4 * K), (4, 512, 64, 2 * K), (1, 512, 256, K), (1, 128, 8, 32 * K)]  # see `_mixed`
SINGLE_TOKENS = [(8, 4 * K), (16, K), (64, 4 * K), (256, K)]  # sequences and keys
_STEPS = 4  # in one graph

Step = Sequence[Callable[[], Any]]  # calls whose outputs, end to end, are the result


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


def _compare(table: str, steps: Mapping[str, Step], record: Record) -> None:
    """Records each step's time, and compares its result and its time with the first one's."""
    outputs = {name: [torch.from_dlpack(each()).flatten() for each in step] for name, step in steps.items()}
    expected = torch.cat(next(iter(outputs.values()))).float()
    for name, own in outputs.items():
        record.agree(name, torch.cat(own), expected)
    (between := random(1).neg_)()
    graphs = {name: replay_of([between, *step] * _STEPS, lambda: None, is_peer=False) for name, step in steps.items()}
    times = {name: 1000 * ms / _STEPS for name, ms in record.time(graphs).items()}
    first, *others = times
    record.add(table, times, extra={f"{name}, ratio": times[name] / times[first] for name in others})


def _mixed(prompts: int, queries: int, singles: int, keys: int, record: Record) -> None:
    """Prompts of this many queries, and then single tokens: in two calls that are not packed, and in one that is."""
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
    _compare("Prompts + single tokens, keys; µs", {"Apart": apart, "Packed": [packed]}, record)


def _pages(sequences: int, queries: int, keys: int, record: Record) -> None:
    """Chunked prefill on a contiguous cache, through pages, and by plain `attention`."""
    k, v = (random(sequences, keys, KV_HEADS, D) for _ in "kv")
    common = {"q": random(sequences, queries, HEADS, D), "cache_seqlens": integers([keys] * sequences)}
    steps = {"Contiguous": [call(**common, k_cache=k, v_cache=v)]}
    steps |= {f"Pages of {size}": [call(**common, **in_pages(k, v, size))] for size in PAGE_SIZES}
    steps["`attention`"] = [call(fa_numba.attention, q=common["q"], k=k, v=v)]
    _compare("Sequences x queries, keys; µs", steps, record)


def _copied(sequences: int, queries: int, keys: int, record: Record) -> None:
    """Chunked prefill from the caches that Hopper's kernel copies first. They all hold the same numbers."""
    k, v = (random(sequences, keys, KV_HEADS, D).to(torch.float8_e4m3fn).bfloat16() for _ in "kv")
    common: Any = {"q": random(sequences, queries, HEADS, D), "cache_seqlens": integers([keys] * sequences)}
    usual = in_pages(k, v, 64)
    in_float8 = usual | {name: usual[name].to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}
    caches: Any = {"bfloat16": usual, "FP8": in_float8, "Pages of 1": in_pages(k, v, 1)}
    calls = {name: partial(attention_with_kvcache, **common, **cache, causal=True) for name, cache in caches.items()}
    for name, each in calls.items():
        record.agree(name, each().float(), calls["bfloat16"]().float())
    times = {name: 1000 * ms for name, ms in record.time(calls).items()}
    speeds = {f"{name}, speed": times["bfloat16"] / times[name] for name in [*times][1:]}
    record.add("Sequences x queries, keys; µs", times, extra=speeds)


def _drafts(heads: int, kv_heads: int, queries: int, record: Record) -> None:
    """A step in which each sequence has this many queries, beside one in which it has a single token."""
    sequences, keys = 32, 4 * K
    common = in_pages(random(sequences, keys, kv_heads, D), random(sequences, keys, kv_heads, D), PAGE)
    q, common["cache_seqlens"] = random(sequences, queries, heads, D), integers([keys] * sequences)
    packed = call(q=q.flatten(0, 1), **common, cu_seqlens_q=integers(range(0, q[..., 0, 0].numel() + 1, queries)))
    calls = {"Packed": packed, "Not packed": call(q=q, **common), "One token": call(q=q[:, -1:], **common)}
    outs = [torch.from_dlpack(each()).view(sequences, -1, heads, D)[:, -1].float() for each in calls.values()]
    record.agree("packed", outs[0], outs[2])
    graphs = {name: replay_of([each] * _STEPS, lambda: None, is_peer=False) for name, each in calls.items()}
    record.add("Heads, queries; µs", {name: 1000 * ms / _STEPS for name, ms in record.time(graphs).items()})


SUITES = {
    "copied-caches": [rehearsed(f"{b} x {n}, {keys // K}k", _copied, b, n, keys) for b, n, keys in CHUNKS[:4]],
    "drafts": [rehearsed(f"64 on {kv_heads}, {n}", _drafts, 64, kv_heads, n) for kv_heads in (8, 4) for n in (5, 16)],
    "pages": [rehearsed(f"{b} x {n}, {keys // K}k", _pages, b, n, keys) for b, n, keys in CHUNKS],
    "mixed": [
        rehearsed(f"{b} x {n} + " * (b > 0) + f"{singles}, {keys // K}k", _mixed, b, n, singles, keys)
        for b, n, singles, keys in [*MIXED, *((0, 0, *batch) for batch in SINGLE_TOKENS)]
    ],
}
