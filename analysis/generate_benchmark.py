"""Times examples/generate.py on a GPU, with random weights: `python -m analysis.generate_benchmark`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import typer

from examples.generate import PAGE, Server
from examples.llama import Llama


def random_checkpoint(xp: Any, *, heads: int, kv_heads: int, d: int, layers: int, vocabulary: int) -> tuple[Any, Any]:
    """Returns a configuration and weights, in Llama 3's proportions. No token ends a text."""
    random, width, hidden = np.random.default_rng(0), heads * d, heads * d * 7 // 2
    shapes = {f"self_attn.{name}_proj": (kv_heads * d if name in "kv" else width, width) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    shapes = {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width)}
    norms = [f"layers.{number}.{name}_layernorm" for number in range(layers) for name in ("input", "post_attention")]
    weights = {f"model.{name}.weight": np.ones(width) for name in [*norms, "norm"]}
    numbers = xp.asarray(random.standard_normal(1 << 21, np.float32))  # repeated, since billions take long to draw
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = xp.resize(numbers[int(random.integers(1 << 20)) :], shape) * shape[1] ** -0.5
    config = {"model_type": "llama", "hidden_size": width, "num_hidden_layers": layers, "rms_norm_eps": 1e-5}
    return config | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}, weights


def step_seconds(server: Server, steps: int) -> Iterator[float]:
    """Each step ends by reading its tokens, so the host's clock covers the GPU's work."""
    for _ in range(steps):
        start = time.perf_counter()
        server.step()
        yield time.perf_counter() - start


def measure(model: Llama, batch: int, prompt: int, fp8: bool, chunk: int = 256, steps: int = 20) -> list[float]:
    """Returns the prompts' tokens a second, and the seconds of a decoding step with the graph and without."""
    context = prompt + 1 + 2 * steps
    server = Server(model, slots=batch, pages=batch * -(-context // PAGE), context=context, chunk=chunk, fp8=fp8)
    for tokens in np.random.default_rng(0).integers(len(model.embedding), size=(batch, prompt)):
        server.submit(tokens.tolist(), context - prompt)
    _compiling, *prefill = step_seconds(server, prompt // chunk)
    with_graph = statistics.median(step_seconds(server, steps))
    server.decode = server.next_tokens
    return [batch * chunk / statistics.mean(prefill), with_graph, statistics.median(step_seconds(server, steps))]


def main(layers: int = 8, batch: int = 32, chunks: Annotated[int, typer.Option(min=2)] = 32) -> None:
    """Time some layers of a model shaped like Llama 3 8B. Each prompt is so many chunks of 256 tokens."""
    import cupy

    model = Llama(*random_checkpoint(cupy, heads=32, kv_heads=8, d=128, layers=layers, vocabulary=32000), cupy)
    print("| Batch | Cache | Prefill, tokens/s | Decoding step, ms | Without the graph, ms | Decoding, tokens/s |")
    print("|---" * 6 + "|")
    for size in (1, batch):
        for fp8 in (False, True):
            prefill, step, ungraphed = measure(model, size, chunks * 256, fp8)
            figures = f"{prefill:,.0f} | {step * 1e3:.2f} | {ungraphed * 1e3:.2f} | {size / step:,.0f}"
            print(f"| {size} | {'FP8' if fp8 else 'float16'} | {figures} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
