"""Decoding from FP8 and latent caches.

Every cache is far larger than L2, and each time is that of one call in a CUDA graph of several.
"""

from functools import partial

import torch

from analysis.bench.cases import Record, rehearsed
from analysis.bench.suites.decode import exact_attention, random, replay_of
from fa_numba.integrations.torch import attention_with_kvcache

PAGE, _CALLS = 64, 4
# Batch, keys, queries, heads, key heads, d and d_v. Where d_v is less than d, the cache is latent.
SHAPES = [
    *((batch, keys, 1, 32, 8, 128, 128) for batch, keys in ((1, 2**17), (32, 4096), (128, 4096))),
    (32, 8192, 1, 32, 8, 64, 64),
    *((128, 8192, queries, heads, 1, 576, 512) for queries, heads in ((1, 16), (1, 32), (1, 128), (2, 128))),
]


def _microseconds(shape: tuple[int, ...], dtype: torch.dtype, record: Record) -> float:
    """Of a call on a paged cache, once its first sequence's output has been checked."""
    batch, keys, queries, heads, kv_heads, d, d_v = shape
    q, pool = random(batch, queries, heads, d), (batch * keys // PAGE, PAGE, kv_heads, d)
    k = random(*pool).to(dtype)
    v = k[..., :d_v] if d_v < d else random(*pool).to(dtype)
    pages = torch.randperm(pool[0], device="cuda").int().view(batch, -1)
    lengths = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
    call = partial(attention_with_kvcache, q, k, v, page_table=pages, cache_seqlens=lengths)

    exact = exact_attention(q[0], *(cache.bfloat16()[pages[0]].flatten(0, 1) for cache in (k, v)))
    record.agree(str(dtype), call()[0], exact)
    replay = replay_of([call] * _CALLS, lambda: None, is_peer=True)
    return 1000 * record.time({"ours": replay})["ours"] / _CALLS


def _measure(shape: tuple[int, ...], record: Record) -> None:
    batch, keys, queries, heads, kv_heads, d, d_v = shape
    wide, narrow = (_microseconds(shape, dtype, record) for dtype in (torch.bfloat16, torch.float8_e4m3fn))
    extra = {
        "FP8's speed-up": wide / narrow,
        "TB/s in bfloat16": 2 * batch * keys * kv_heads * (d if d_v < d else 2 * d) / wide / 1e6,
        "TFLOP/s in bfloat16": 2 * batch * keys * queries * heads * (d + d_v) / wide / 1e6,
    }
    record.add("Batch, keys, queries, heads, key heads, d, d_v; µs", {"bfloat16": wide, "FP8": narrow}, extra=extra)


SUITES = {"caches": [rehearsed(", ".join(map(str, shape)), _measure, shape) for shape in SHAPES]}
