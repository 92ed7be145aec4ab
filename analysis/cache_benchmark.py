"""Time decoding from FP8 and latent caches: `python -m analysis.cache_benchmark`. Needs a GPU and PyTorch.

Every cache is far larger than L2, and each time is that of one call in a CUDA graph of several.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
import typer

from analysis.decode_benchmark import copy_bandwidth, random, replay_of
from analysis.peers import LARGEST_ERROR, setup
from analysis.timing import milliseconds
from fa_numba.integrations.torch import attention_with_kvcache

PAGE, _CALLS = 64, 4


class Shape(NamedTuple):
    batch: int
    keys: int
    queries: int
    heads: int
    kv_heads: int
    d: int
    d_v: int  # where it is less than d, the cache is latent

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.keys * self.queries * self.heads * (self.d + self.d_v)

    @property
    def elements(self) -> int:
        return self.batch * self.keys * self.kv_heads * (self.d if self.d_v < self.d else 2 * self.d)


SHAPES = [
    *(Shape(batch, keys, 1, 32, 8, 128, 128) for batch, keys in ((1, 2**17), (32, 4096), (128, 4096))),
    Shape(32, 8192, 1, 32, 8, 64, 64),
    *(Shape(128, 8192, queries, heads, 1, 576, 512) for queries, heads in ((1, 16), (1, 32), (1, 128), (2, 128))),
]


def microseconds(shape: Shape, dtype: torch.dtype, rounds: int) -> float:
    """Of a call on a paged cache, once its first sequence's output has been checked."""
    batch, keys, queries, heads, kv_heads, d, d_v = shape
    q, pool = random(batch, queries, heads, d), (batch * keys // PAGE, PAGE, kv_heads, d)
    k = random(*pool).to(dtype)
    v = k[..., :d_v] if d_v < d else random(*pool).to(dtype)
    pages = torch.randperm(pool[0], device="cuda").int().view(batch, -1)
    lengths = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
    call = partial(attention_with_kvcache, q, k, v, page_table=pages, cache_seqlens=lengths)

    own_k, own_v = (cache.bfloat16()[pages[0]].float().flatten(0, 1) for cache in (k, v))
    weights = torch.einsum("ihgd,jhd->ihgj", q[0].float().unflatten(1, (kv_heads, -1)), own_k / d**0.5).softmax(-1)
    exact = torch.einsum("ihgj,jhd->ihgd", weights, own_v).flatten(1, 2)
    if not (error := (call()[0] - exact).norm() / exact.norm()) < LARGEST_ERROR:
        raise SystemExit(f"{shape} in {dtype} is wrong: its relative error is {error:.2g}")
    replay = replay_of([call] * _CALLS, lambda: None, is_peer=True)
    return 1000 * milliseconds({"ours": replay}, rounds)["ours"] / _CALLS


def main(rounds: int = 3) -> None:
    print(setup())
    print(f"Copy bandwidth: {copy_bandwidth(rounds):.2f} TB/s\n")
    print("| Batch, keys, queries, heads, key heads, d, d_v | bfloat16, µs | TB/s | TFLOP/s | FP8, µs | Speed-up |")
    print("|---" * 6 + "|")
    for shape in SHAPES:
        wide, narrow = (microseconds(shape, dtype, rounds) for dtype in (torch.bfloat16, torch.float8_e4m3fn))
        speeds = f"{2 * shape.elements / wide / 1e6:.2f} | {shape.flops / wide / 1e6:.0f}"
        print(
            f"| {', '.join(map(str, shape))} | {wide:.0f} | {speeds} | {narrow:.0f} | {wide / narrow:.2f} |", flush=True
        )


if __name__ == "__main__":
    typer.run(main)
