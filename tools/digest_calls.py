"""The calls that `digest` makes. Together they reach every GPU kernel and every option."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import fa_numba
from fa_numba.runtime.device import Card

NewArray = Callable[[tuple[int, ...], Any], Any]

H100 = Card("H100", (9, 0), 132, 232448)
A100 = Card("A100", (8, 0), 108, 166912)
T4 = Card("T4", (7, 5), 40, 65536)

# Batch, queries, keys, heads and key heads: on both sides of the branches in planning.
_SIZES = ((1, 130, 70, 2, 2), (3, 1000, 5000, 32, 8), (16, 4096, 4096, 16, 16), (1, 2048, 2048, 16, 1))
_FEW_QUERIES = ((1, 1, 600, 8, 2), (3, 2, 40000, 8, 2), (200, 1, 2048, 32, 8))
_SHORT = ((16384, 16, 16, 4, 4), (512, 49, 49, 8, 2), (1, 49, 49, 1024, 1024))


def training(
    backend: str | None, dtype: str, d: int, d_v: int, features: str, sizes: Any, new: NewArray, backward: bool = True
) -> None:
    for batch, n_q, n_k, heads, kv_heads in sizes:
        lengths, offsets = new((batch,), "int32"), new((batch + 1,), "int32")
        choices: dict[str, dict[str, Any]] = {
            "causal": {"causal": True},
            "window": {"window": (100, 7)},
            "softcap": {"softcap": 30.0},
            "alibi": {"alibi_slopes": new((heads,), "float32")},
            "bias": {"bias": new((1, heads, n_q, n_k), dtype), "bias_grad": True},
            "mask": {"mask": new((batch, 1, n_q, n_k), "bool")},
            "blocks": {"block_mask": fa_numba.BlockMask(new((-(-n_q // 32), -(-n_k // 32)), "bool"), 32)},
            "sinks": {"sinks": new((heads,), "float32")},
            "dropout": {"dropout_p": 0.1, "seed": 7},
            "padded": {"seqlens_q": lengths, "seqlens_k": lengths},
            "packed": {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets},
            "deterministic": {"deterministic": True},
        }
        options = {name: value for feature in features.split() for name, value in choices[feature].items()}
        entries, tokens = (1, batch) if "packed" in features else (batch, 1)
        q = new((entries, tokens * n_q, heads, d), dtype)
        k, v = (new((entries, tokens * n_k, kv_heads, size), dtype) for size in (d, d_v))
        out, pullback = fa_numba.attention_vjp(q, k, v, backend=backend, **options)
        if backward:
            pullback(out)


def decoding(backend: str | None, dtype: str, d: int, features: str, new: NewArray) -> None:
    for batch, n_q, capacity, heads, kv_heads in _FEW_QUERIES:
        lengths, table, slots = new((batch,), "int32"), new((capacity, d // 2), "float32"), (batch, capacity)
        tokens = (batch * 40,) if "packed" in features else (batch, n_q + 40 * ("prefill" in features))
        choices: dict[str, dict[str, Any]] = {
            "append": {"k": new((*tokens, kv_heads, d), dtype), "v": new((*tokens, kv_heads, d), dtype)},
            "rotary": {"rotary_cos": table, "rotary_sin": table},
            "pages": {"page_table": new((batch, capacity // 16), "int32")},
            "slots": {"cache_batch_idx": lengths, "cache_leftpad": lengths},
            "packed": {"cu_seqlens_q": new((batch + 1,), "int32")},
            "scores": {"softcap": 30.0, "alibi_slopes": new((heads,), "float32"), "sinks": new((heads,), "float32")},
            "prefill": {},
        }
        options = {name: value for feature in features.split() for name, value in choices[feature].items()}
        caches = (new((*((999, 16) if "pages" in features else slots), kv_heads, d), dtype) for _ in "kv")
        q = new((*tokens, heads, d), dtype)
        fa_numba.attention_with_kvcache(q, *caches, cache_seqlens=lengths, causal=True, backend=backend, **options)


def helpers(new: NewArray) -> None:
    fa_numba.merge_attention([new((2, 9, 3, 64), "float16")] * 5, [new((2, 3, 9), "float32")] * 5)
    fa_numba.dropout_mask((2, 3, 9, 9), 0.1, new((1,), "int64"))


_TRAINING = {
    ("hopper", H100): (
        ("float16", 64, 64, "causal"),
        ("float16", 60, 60, "window"),
        ("bfloat16", 128, 128, ""),
        ("bfloat16", 128, 128, "causal"),
        ("bfloat16", 128, 128, "causal deterministic"),
        ("bfloat16", 192, 128, "causal"),
        ("bfloat16", 256, 256, "causal"),
        ("bfloat16", 512, 512, "causal"),
        ("float16", 64, 64, "softcap alibi bias mask padded"),
        ("float16", 64, 64, "causal blocks sinks dropout"),
        ("float16", 96, 96, "packed"),
    ),
    ("mma", H100): (
        ("bfloat16", 64, 64, "causal"),
        ("bfloat16", 128, 128, "causal"),
        ("float16", 256, 256, "packed deterministic"),
        ("float32", 64, 64, ""),
        ("float64", 64, 64, ""),
        ("float16", 64, 64, "softcap alibi bias mask blocks sinks dropout padded"),
    ),
    ("mma", A100): (("float64", 64, 64, ""), ("bfloat16", 512, 512, "causal")),
    ("mma", T4): (("float16", 64, 64, ""),),
    ("portable", H100): (("float32", 64, 64, "softcap alibi bias mask blocks sinks dropout padded"),),
}
_DECODING = (
    (None, "bfloat16", 128, ""),
    (None, "bfloat16", 128, "append rotary pages"),
    (None, "float16", 64, "append packed slots scores"),
    (None, "float16", 64, "prefill pages"),
    ("mma", "float16", 64, "prefill pages"),
    ("portable", "float32", 64, "pages"),
)


def _name(*words: object) -> str:
    return " ".join(str(word) for word in words if word)


CALLS: dict[str, tuple[Card, Callable[[NewArray], None]]] = dict(
    itertools.chain(
        (
            (_name(backend, card.name, *call), (card, partial(training, backend, *call, _SIZES)))
            for (backend, card), calls in _TRAINING.items()
            for call in calls
        ),
        ((_name("decode", *call), (H100, partial(decoding, *call))) for call in _DECODING),
    )
)
CALLS["decode bias mask"] = H100, partial(training, None, "float16", 64, 64, "bias mask", _FEW_QUERIES, backward=False)
CALLS["decode backward"] = H100, partial(training, None, "bfloat16", 128, 128, "", _FEW_QUERIES)
CALLS |= {
    _name("short", card.name, *call): (card, partial(training, None, *call, _SHORT))
    for card, call in (
        (H100, ("bfloat16", 16, 16, "")),
        (H100, ("float16", 32, 32, "softcap alibi bias mask blocks sinks dropout padded")),
        (A100, ("bfloat16", 64, 64, "causal")),
    )
}
CALLS["helpers"] = H100, helpers
