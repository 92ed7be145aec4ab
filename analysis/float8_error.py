"""The error of an FP8 KV cache in a pretrained model: `python -m analysis.float8_error`. It needs no GPU.

The text is a chapter of Python's reference, and scales are calibrated on another. All else is in float32.
"""

from __future__ import annotations

from pydoc_data.topics import topics
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import typer

import fa_numba
from examples import llama

Scales = list[dict[str, Any]]  # each layer's `k_scale` and `v_scale`


class Attention(NamedTuple):
    """One layer's call, with the keys and values as its cache then holds them."""

    inputs: tuple[np.ndarray, ...]
    out: np.ndarray
    caches: np.ndarray


def attend(model: llama.Llama, qkv: tuple[np.ndarray, ...], dtype: Any, scales: dict[str, Any]) -> Attention:
    q, k, v = (each[None].astype(np.float32 if dtype is llama.FLOAT8 else dtype) for each in qkv)
    caches, options = np.zeros((2, *k.shape), dtype), model.rotary(k.shape[1]) | scales
    out = fa_numba.attention_with_kvcache(q, *caches, k=k, v=v, cache_seqlens=0, causal=True, **options)
    return Attention(qkv, out[0].astype(np.float32), caches)


def run(model: llama.Llama, tokens: np.ndarray, dtype: Any, scales: Scales) -> tuple[np.ndarray, list[Attention]]:
    """Returns the log-probabilities of each next token, and each layer's attention."""
    calls: list[Attention] = []

    def recorded(layer: int, *qkv: np.ndarray) -> np.ndarray:
        calls.append(attend(model, qkv, dtype, scales[layer]))
        return calls[-1].out

    logits = model.logits(tokens, recorded)
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True)), calls


def calibrated(calls: list[Attention], factor: float) -> Scales:
    """Returns the scales that map each head's largest key and value to 448 / factor."""
    largest = [abs(call.caches).max((1, 2, 4)) * np.float32(factor / llama.LARGEST_FLOAT8) for call in calls]
    return [{"k_scale": k, "v_scale": v} for k, v in largest]


def report(model: llama.Llama, tokens: np.ndarray, calibration: np.ndarray) -> dict[str, list[float]]:
    """Returns the figures of each kind of cache, in the order of the table's columns."""
    unscaled: Scales = [{} for _ in model.layers]
    samples = run(model, calibration, np.float32, unscaled)[1]
    exact, exact_calls = run(model, tokens, np.float32, unscaled)
    caches = {
        "float32": (np.float32, unscaled),
        "bfloat16, with q and the output": (ml_dtypes.bfloat16, unscaled),
        "FP8, scales of 1": (llama.FLOAT8, unscaled),
        "FP8, bounded by the weights": (llama.FLOAT8, [model.float8_scales(layer) for layer in model.layers]),
        "FP8, calibrated": (llama.FLOAT8, calibrated(samples, 1)),
        "FP8, 256 times those scales": (llama.FLOAT8, calibrated(samples, 256)),
        "FP8, half those scales": (llama.FLOAT8, calibrated(samples, 0.5)),
    }
    figures = {}
    for name, (dtype, scales) in caches.items():
        errors = [  # each layer is given the exact model's q, k and v
            np.linalg.norm(attend(model, call.inputs, dtype, own).out - call.out) / np.linalg.norm(call.out)
            for call, own in zip(exact_calls, scales, strict=True)
        ]
        found = run(model, tokens, dtype, scales)[0]
        divergence = (np.exp(exact) * (exact - found)).sum(1).mean()
        perplexity = np.exp(-found[np.arange(len(tokens) - 1), tokens[1:]].mean())
        agreement = (found.argmax(1) == exact.argmax(1)).mean()
        figures[name] = [float(each) for each in (np.median(errors), max(errors), divergence, perplexity, agreement)]
    return figures


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", tokens: int = 1024) -> None:
    network, tokenizer = llama.load(model)
    text, calibration = (
        np.array(tokenizer.encode(" ".join(topics[name].split())).ids[:tokens]) for name in ("execmodel", "import")
    )
    print("| Cache | Error, median layer | Worst layer | KL divergence | Perplexity | Same likeliest token |")
    print("|---" * 6 + "|")
    for name, figures in report(network, text, calibration).items():
        print("| {} | {:.2%} | {:.2%} | {:.4f} | {:.2f} | {:.1%} |".format(name, *figures))


if __name__ == "__main__":
    typer.run(main)
