"""examples/generate.py, on some layers shaped like Llama 3 8B's, with random weights."""

import statistics
from functools import partial
from typing import Any

import numpy as np

from analysis.bench.cases import Case, Record
from analysis.bench.timing import host_turn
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


def step_milliseconds(server: Server, steps: int) -> list[float]:
    """Each step ends by reading its tokens, so the host's clock covers the GPU's work."""
    return [host_turn(server.step) for _ in range(steps)]


def measure(model: Llama, batch: int, prompt: int, fp8: bool, chunk: int = 256, steps: int = 20) -> list[float]:
    """Returns the milliseconds of a prompt's token, and of a decoding step with the graph and without."""
    context = prompt + 1 + 2 * steps
    server = Server(model, slots=batch, pages=batch * -(-context // PAGE), context=context, chunk=chunk, fp8=fp8)
    for tokens in np.random.default_rng(0).integers(len(model.embedding), size=(batch, prompt)):
        server.submit(tokens.tolist(), context - prompt)
    _compiling, *prefill = step_milliseconds(server, prompt // chunk)
    with_graph = statistics.median(step_milliseconds(server, steps))
    server.decode = server.next_tokens
    return [statistics.mean(prefill) / (batch * chunk), with_graph, statistics.median(step_milliseconds(server, steps))]


def _measure(layers: int, batch: int, fp8: bool, record: Record) -> None:
    import cupy

    model = Llama(*random_checkpoint(cupy, heads=32, kv_heads=8, d=128, layers=layers, vocabulary=32000), cupy)
    prefill, step, ungraphed = measure(model, batch, 8192, fp8)
    record.add("Tokens/s", {"Prefill": prefill, "Decoding": step / batch}, work=1000.0)
    record.add("A decoding step, ms", {"With the graph": step, "Without": ungraphed})


def sampling_step(model: Llama, samples: int, prompt: int, shares: bool, steps: int = 20) -> float:
    """The milliseconds of a decoding step. Unless it `shares` them, each sample has its own copy of the pages."""
    context, tokens = prompt + 2 * steps + 2, np.random.default_rng(0).integers(len(model.embedding), size=prompt)
    pages = -(-context // PAGE)
    backend = "mma" if shares and model.xp is not np else None  # which reads shared pages once
    server = Server(model, slots=samples, pages=samples * pages, context=context, temperature=1.0, backend=backend)
    for _ in range(samples):
        server.submit(tokens.tolist(), context - prompt)
    while server.waiting:
        server.step()
    if not shares:
        own = np.arange(samples * pages).reshape(samples, pages)
        for cache in (each.view(np.uint8) for pair in server.caches for each in pair):
            cache[:] = cache[model.xp.asarray(server.page_table.ravel())]
        server.page_table[:] = own
    return statistics.median(step_milliseconds(server, steps))


def _measure_samples(layers: int, record: Record) -> None:
    import cupy

    model = Llama(*random_checkpoint(cupy, heads=32, kv_heads=8, d=128, layers=layers, vocabulary=32000), cupy)
    times = {name: sampling_step(model, 32, 8192, shares) for name, shares in (("Shared", True), ("Copied", False))}
    record.add("A decoding step by its prompt's pages, ms", times, ["Copied"])


SUITES = {
    "generate": [
        Case(f"batch of {batch}, {cache} cache", partial(_measure, 8, batch, fp8), partial(_measure, 1, batch, fp8))
        for batch in (1, 32)
        for cache, fp8 in (("float16", False), ("FP8", True))
    ],
    "samples": [Case("32 samples of 8,192 tokens", partial(_measure_samples, 8), partial(_measure_samples, 1))],
}
