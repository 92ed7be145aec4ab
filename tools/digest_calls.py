"""The calls that `digest` makes. Together they reach every GPU kernel and every option."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import fa_numba
from fa_numba.frontend import planners, plans
from fa_numba.frontend.binding import bind
from fa_numba.frontend.results import named_duals
from fa_numba.runtime.device import Card

NewArray = Callable[[tuple[int, ...], Any], Any]


class Call(NamedTuple):
    card: Card
    make: Callable[[NewArray], None]


H100 = Card("H100", (9, 0), 132, 232448)
A100 = Card("A100", (8, 0), 108, 166912)
T4 = Card("T4", (7, 5), 40, 65536)
_OTHER_CARDS = Card("V100", (7, 0), 80, 98304), Card("L4", (8, 9), 58, 101376), Card("B200", (10, 0), 148, 232448)

# Batch, queries, keys, heads and key heads: on both sides of the branches in planning.
_SIZES = ((1, 130, 70, 2, 2), (3, 1000, 5000, 32, 8), (16, 4096, 4096, 16, 16), (1, 2048, 2048, 16, 1))
_FEW_QUERIES = ((1, 1, 600, 8, 2), (3, 2, 40000, 8, 2), (200, 1, 2048, 32, 8))
_LATENT = ((3, 1, 4096, 16, 1), (3, 1, 4096, 128, 1))
_SHORT = ((16384, 16, 16, 4, 4), (512, 49, 49, 8, 2), (1, 49, 49, 1024, 1024))


def _score_mod(score: Any, b: Any, h: Any, p: Any, j: Any, table: Any) -> Any:
    return np.tanh(score) + table[h, np.minimum(abs(p - j), 31)]


def _mask_mod(b: Any, h: Any, p: Any, j: Any) -> Any:
    return (p // 96 == j // 96) | (j < 4)


def _mods(heads: int, new: NewArray) -> dict[str, dict[str, Any]]:
    return {
        "score_mod": {"score_mod": _score_mod, "mod_args": {"table": new((heads, 32), "float32")}},
        "mask_mod": {"mask_mod": _mask_mod},
    }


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
            "fixed_bias": {"bias": new((batch, 1, n_q, n_k), dtype)},
            "mask": {"mask": new((batch, 1, n_q, n_k), "bool")},
            "blocks": {"block_mask": fa_numba.BlockMask(new((-(-n_q // 32), -(-n_k // 32)), "bool"), 32)},
            "sinks": {"sinks": new((heads,), "float32")},
            "dropout": {"dropout_p": 0.1, "seed": 7},
            "unseeded": {"dropout_p": 0.1},
            "padded": {"seqlens_q": lengths, "seqlens_k": lengths},
            "packed": {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets},
            "deterministic": {"deterministic": True},
            "mod_grads": {"mod_grads": ["table"]},
            "bhsd": {"layout": "bhsd"},
            **_mods(heads, new),
        }
        options = {name: value for feature in features.split() for name, value in choices[feature].items()}
        entries, tokens = (1, batch) if "packed" in features else (batch, 1)
        q, k, v = (
            new((entries, *(tokens * length, count)[:: -1 if "bhsd" in features else 1], size), dtype)
            for length, count, size in ((n_q, heads, d), (n_k, kv_heads, d), (n_k, kv_heads, d_v))
        )
        out, pullback = fa_numba.attention_vjp(q, k, v, backend=backend, **options)
        if backward:
            pullback(out)


def decoding(backend: str | None, dtype: str, d: int, features: str, sizes: Any, new: NewArray) -> None:
    for batch, n_q, capacity, heads, kv_heads in sizes:
        lengths, table, slots = new((batch,), "int32"), new((capacity + 15, d // 2), "float32"), (batch, capacity)
        tokens = (
            (batch * (39 + n_q) // (1 if "prefill" in features else 20),)
            if "packed" in features
            else (batch, n_q + 40 * ("prefill" in features))
        )
        choices: dict[str, dict[str, Any]] = {
            "append": {"k": new((*tokens, kv_heads, d), dtype), "v": new((*tokens, kv_heads, d), dtype)},
            "rotary": {"rotary_cos": table, "rotary_sin": table},
            "pages": {"page_table": new((batch, -(-capacity // 16)), "int32")},
            "slots": {"cache_batch_idx": lengths, "cache_leftpad": lengths},
            "packed": {"cu_seqlens_q": new((batch + 1,), "int32")},
            "scores": {"softcap": 30.0, "alibi_slopes": new((heads,), "float32"), "sinks": new((heads,), "float32")},
            "window": {"window": (1000, 0)},
            "splits": {"num_splits": 3},
            "float8": {"k_scale": new((kv_heads,), "float32")},
            "latent": {"v": None},
            "prefill": {},
            **_mods(heads, new),
        }
        options = {name: value for feature in features.split() for name, value in choices[feature].items()}
        shape = (*((999, 16) if "pages" in features else slots), kv_heads, d)
        k, v = (new(shape, "float8_e4m3fn" if "float8" in features else dtype) for _ in "kv")
        v = k._replace(features=d - 64) if "latent" in features else v
        q = new((*tokens, heads, d), dtype)
        fa_numba.attention_with_kvcache(q, k, v, cache_seqlens=lengths, causal=True, backend=backend, **options)


def chosen_keys(
    backend: str | None, dtype: str, d: int, is_cache: bool, sizes: Any, new: NewArray, block: int = 4
) -> None:
    """A head size of 576 is a latent's."""
    for batch, n_q, n_k, heads, kv_heads in sizes:
        q, k, v = (new((batch, *shape, d), dtype) for shape in ((n_q, heads), (n_k, kv_heads), (n_k, kv_heads)))
        v = k._replace(features=512) if d == 576 else v
        options: Any = {
            "key_indices": new((batch, kv_heads, n_q, 128), "int32"),
            "key_block": block,
            "backend": backend,
        }
        if is_cache:
            fa_numba.attention_with_kvcache(q, k, v, page_table=new((batch, 2), "int32"), **options)
        else:
            out, pullback = fa_numba.attention_vjp(q, k, v, causal=True, **options)
            pullback(out)


def tangents(backend: str, dtype: str, d: int, new: NewArray) -> None:
    x, lse, bias = new((2, 70, 2, d), dtype), new((2, 2, 70), "float32"), new((70, 70), "float32")
    fa_numba.attention_jvp((x, x, x), (x, x, x), causal=True, backend=backend)
    saved = {"dout": x, "out": x, "lse": lse, "out_tangent": x, "lse_tangent": lse}
    options = {"bias": bias, "bias_grad": True, "backend": backend}
    plans.run(planners.hvp, bind(named_duals((x, x, x), (x, x, x)) | saved, options))


def helpers(new: NewArray) -> None:
    fa_numba.merge_attention([new((2, 9, 3, 64), "float16")] * 5, [new((2, 3, 9), "float32")] * 5)
    fa_numba.dropout_mask((2, 3, 9, 9), 0.1, new((1,), "int64"))
    lists = {name: new((1, 2, 3, 4)[: 3 + n % 2], "int32") for n, name in enumerate("abcd")}
    plans.run(planners.block_grids, bind(lists, {"shape": (1, 2, 3, 4)}))


_TRAINING = {
    ("hopper", H100): (
        ("float16", 64, 64, "causal"),
        ("float16", 60, 60, "window"),
        ("float32", 128, 128, "causal"),
        ("bfloat16", 128, 128, ""),
        ("bfloat16", 128, 128, "causal"),
        ("bfloat16", 128, 128, "causal deterministic"),
        ("bfloat16", 192, 128, "causal"),
        ("bfloat16", 256, 256, "causal"),
        ("bfloat16", 512, 512, "causal"),
        ("float16", 64, 64, "softcap alibi bias mask padded"),
        ("float16", 64, 64, "causal blocks sinks dropout"),
        ("float16", 96, 96, "packed"),
        ("float16", 64, 64, "score_mod mod_grads mask_mod"),
        ("float16", 64, 64, "fixed_bias unseeded"),
    ),
    ("mma", H100): (
        ("bfloat16", 64, 64, "causal"),
        ("bfloat16", 128, 128, "causal"),
        ("float16", 256, 256, "packed deterministic"),
        ("float32", 64, 64, ""),
        ("float64", 64, 64, ""),
        ("float16", 64, 64, "softcap alibi bias mask blocks sinks dropout padded"),
        ("float16", 64, 64, "score_mod mod_grads mask_mod"),
    ),
    ("mma", A100): (("float64", 64, 64, ""), ("bfloat16", 512, 512, "causal")),
    ("mma", T4): (("float16", 64, 64, ""), ("float32", 64, 64, "")),
    ("portable", H100): (
        ("float32", 64, 64, "softcap alibi bias mask blocks sinks dropout padded"),
        ("float32", 64, 64, "score_mod mod_grads mask_mod"),
    ),
}
_DECODING = (
    (None, "bfloat16", 128, ""),
    (None, "bfloat16", 128, "append rotary pages"),
    (None, "float16", 64, "append packed prefill slots scores"),
    (None, "float16", 64, "score_mod mask_mod"),
    (None, "bfloat16", 128, "append float8 pages"),
    (None, "bfloat16", 128, "prefill float8"),
    (None, "float16", 64, "prefill pages"),
    ("mma", "float16", 64, "prefill pages"),
    ("mma", "float16", 64, "pages"),
    ("portable", "float32", 64, "pages"),
)


def _name(*words: object) -> str:
    return " ".join(str(word) for word in words if word)


CALLS = {
    _name(backend, card.name, *call): Call(card, partial(training, backend, *call, _SIZES))
    for (backend, card), calls in _TRAINING.items()
    for call in calls
}
CALLS |= {_name("decode", *call): Call(H100, partial(decoding, *call, _FEW_QUERIES)) for call in _DECODING}
CALLS |= {
    "decode latent": Call(H100, partial(decoding, None, "bfloat16", 576, "append latent pages", _LATENT)),
    "decode masks": Call(H100, partial(training, None, "float16", 64, 64, "bias mask", _FEW_QUERIES, backward=False)),
    "decode backward": Call(H100, partial(training, None, "bfloat16", 128, 128, "", _FEW_QUERIES)),
    "decode float32": Call(H100, partial(training, None, "float32", 16, 16, "", _FEW_QUERIES)),
    "portable tangents": Call(H100, partial(tangents, "portable", "float32", 64)),
    "hopper tangents": Call(H100, partial(tangents, "hopper", "bfloat16", 128)),
    "mma tangents": Call(H100, partial(tangents, "mma", "float16", 64)),
    "helpers": Call(H100, helpers),
}
CALLS |= {
    _name("short", card.name, *call): Call(card, partial(training, None, *call, _SHORT))
    for card, call in (
        (H100, ("bfloat16", 16, 16, "")),
        (H100, ("float16", 32, 32, "softcap alibi bias mask blocks sinks dropout padded")),
        (H100, ("float32", 32, 32, "causal")),
        (A100, ("bfloat16", 64, 64, "causal")),
    )
}
CALLS |= {
    "chosen keys": Call(H100, partial(chosen_keys, None, "bfloat16", 128, False, _SIZES[1:2])),
    "chosen blocks": Call(H100, partial(chosen_keys, None, "bfloat16", 128, False, _SIZES[1:2], block=128)),
    "chosen keys of a latent": Call(H100, partial(chosen_keys, None, "bfloat16", 576, False, _LATENT)),
    "chosen keys in pages": Call(A100, partial(chosen_keys, None, "float16", 64, True, _FEW_QUERIES)),
    "chosen keys in float64": Call(H100, partial(chosen_keys, "portable", "float64", 64, False, _SIZES[:1])),
}

# A seeded call takes at most one entry of each group.
_TRAINING_FEATURES = (
    *[("causal", "causal", "causal", "window")] * 3,
    ("deterministic",),
    ("softcap", "alibi", "sinks", "dropout", "score_mod", "score_mod mod_grads"),
    ("packed", "packed", "padded", "bias", "fixed_bias", "mask", "blocks", "mask_mod", "bhsd"),
)
_DECODING_FEATURES = (
    ("append", "append rotary"),
    *[(feature,) for feature in ("prefill", "packed", "float8")],
    ("pages", "pages", "slots"),
    ("scores", "window", "splits", "score_mod", "mask_mod"),
)


def drawn_calls(count: int) -> dict[str, Call]:
    """Seeded calls of one size each. Half are on an H100."""
    return dict(_drawn(random.Random(seed)) for seed in range(count))


def _drawn(rng: random.Random) -> tuple[str, Call]:
    def size(most_bits: int) -> int:
        bits = rng.uniform(0, most_bits)
        return rng.choice((2 ** round(bits), round(2**bits)))

    card = rng.choice((*[H100] * 6, A100, A100, T4, *_OTHER_CARDS))
    backend = rng.choice((*[None] * 16, "mma", "mma", "portable", "hopper" if card is H100 else None))
    dtype = rng.choice((*["float16", "bfloat16"] * 6, "float32", "float64"))
    d = rng.choice((16, 32, 60, 64, 64, 64, 80, 96, 128, 128, 128, 128, 192, 256, 512))
    n_q, kv_heads, group = size(rng.choice((6, 14))), size(5), rng.choice((1, 1, 1, 2, 4, 4, 7, 8, 16))
    is_cache, n_k = rng.random() < 0.3, rng.choice((n_q, size(16)))
    sizes = size(17 - max(n_q, 8).bit_length()), n_q, n_k, kv_heads * group, kv_heads
    groups = _DECODING_FEATURES if is_cache else _TRAINING_FEATURES
    features = " ".join(dict.fromkeys(rng.choice(each) for each in groups if rng.random() < 0.3))
    call: tuple[Any, ...] = backend, dtype, d, 128 if d == 192 else d, features, [sizes]
    if is_cache:
        is_latent = d == 512 and "rotary" not in features
        call = backend, dtype, d + 64 * is_latent, features + " latent" * is_latent, [sizes]
    return _name("decode" * is_cache, card.name, *call), Call(card, partial(decoding if is_cache else training, *call))
