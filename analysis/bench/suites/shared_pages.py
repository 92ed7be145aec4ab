"""Decoding steps whose sequences share pages, beside the time to read the distinct bytes."""

from functools import partial

import cupy
import numpy as np
import torch

import fa_numba
from analysis.bench.cases import Case, Record
from analysis.bench.suites.decode import HEADS, KV_HEADS, TOKEN_BYTES, D, exact_attention, random, replay_of
from analysis.bench.timing import copy_bandwidth

PAGE, LAYERS = 64, 4
BACKENDS = {"Read once": "mma", "Default": None}
# From the root to the leaves: how many runs of keys there are at each level, and how long each is.
TREES = {
    "64 share 16k, and have 512": ((1, 16384), (64, 512)),
    "16 groups of 8 share 4k, and have 1k": ((16, 4096), (128, 1024)),
    "8 groups of 16 share 8k, and have 512": ((8, 8192), (128, 512)),
    "128 share 4k, groups of 8 share 2k more, and have 512": ((1, 4096), (16, 2048), (128, 512)),
    "8 have 2k": ((8, 2048),),
    "64 have 4k": ((64, 4096),),
}


def _measure(tree: tuple[tuple[int, int], ...], record: Record) -> None:
    rng, batch, tokens = np.random.default_rng(0), tree[-1][0], sum(runs * keys for runs, keys in tree)
    levels = np.split(rng.permutation(tokens // PAGE), np.cumsum([runs * keys // PAGE for runs, keys in tree[:-1]]))
    rows = [pages.reshape(runs, -1).repeat(batch // runs, 0) for pages, (runs, _) in zip(levels, tree, strict=True)]
    table = rng.permutation(np.hstack(rows)).astype(np.int32)
    q, caches = random(batch, 1, HEADS, D), random(LAYERS, 2, tokens // PAGE, PAGE, KV_HEADS, D)
    indices = {"page_table": cupy.asarray(table), "cache_seqlens": cupy.full(batch, table.shape[1] * PAGE, np.int32)}
    exact = exact_attention(q[-1], *(pool[table[-1].tolist()].flatten(0, 1) for pool in caches[0]))
    arrays, replays = [[cupy.from_dlpack(each) for each in (q, *pair)] for pair in caches], {}
    for name, backend in BACKENDS.items():
        calls = [partial(fa_numba.attention_with_kvcache, *each, backend=backend, **indices) for each in arrays]
        record.agree(name, torch.from_dlpack(calls[0]())[-1], exact)
        replays[name] = replay_of(calls, lambda: None, is_peer=False)
    times = {name: 1000 * ms / LAYERS for name, ms in record.time(replays).items()}
    least = 1000 * tokens * TOKEN_BYTES / copy_bandwidth("cuda")
    record.add("Sequences and their keys, µs", times, ["Default"], extra={"The distinct bytes": least})


SUITES = {
    "shared-pages": [Case(name, partial(_measure, tree), partial(_measure, tree)) for name, tree in TREES.items()]
}
