"""Trains a tiny character-level transformer with `attention_vjp`: `python -m examples.train [--gpu] [--text FILE]`.

It uses plain NumPy, or CuPy with `--gpu`. Each layer returns its output and a function for its backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import fa_numba

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 2, 2, 128, 64, 16
Arrays = dict[str, Any]  # weights, or their gradients, by name
Layer = tuple[
    Any, Callable[[Any, Arrays], Any]
]  # `backward(dy, gradients)` adds its weights' gradients, and returns dx


def normed(x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """RMSNorm."""
    size = np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    y = x / size
    return y, lambda dy: (dy - y * (dy * y).mean(-1, keepdims=True)) / size


def linear(x: Any, weights: Arrays, name: str) -> Layer:
    def backward(dy: Any, gradients: Arrays) -> Any:
        gradients[name] = x.T @ dy
        return dy @ weights[name].T

    return x @ weights[name], backward


def attention_block(x: Any, weights: Arrays, layer: int) -> Layer:
    y, norm_backward = normed(x)
    qkv, qkv_backward = linear(y, weights, f"qkv {layer}")
    q, k, v = qkv.reshape(-1, CONTEXT, 3, HEADS, WIDTH // HEADS).transpose(2, 0, 1, 3, 4)
    out, attention_backward = fa_numba.attention_vjp(q, k, v, causal=True)
    y, projection_backward = linear(out.reshape(x.shape), weights, f"projection {layer}")

    def backward(dy: Any, gradients: Arrays) -> Any:
        dq, dk, dv = attention_backward(projection_backward(dy, gradients).reshape(out.shape))
        return dy + norm_backward(qkv_backward(np.stack([dq, dk, dv], 2).reshape(qkv.shape), gradients))

    return x + y, backward


def feed_forward_block(x: Any, weights: Arrays, layer: int) -> Layer:
    y, norm_backward = normed(x)
    hidden, up_backward = linear(y, weights, f"up {layer}")
    hidden = np.maximum(hidden, 0)
    y, down_backward = linear(hidden**2, weights, f"down {layer}")

    def backward(dy: Any, gradients: Arrays) -> Any:
        return dy + norm_backward(up_backward(2 * hidden * down_backward(dy, gradients), gradients))

    return x + y, backward


def loss_and_gradients(weights: Arrays, text: Any) -> tuple[float, Arrays]:
    """The cross-entropy of each next character. `text` is one-hot, (batch, CONTEXT + 1, characters)."""
    inputs, targets = (part.reshape(-1, text.shape[-1]) for part in (text[:, :-1], text[:, 1:]))
    x, embedding_backward = linear(inputs, weights, "characters")
    x, backwards = x + np.tile(weights["positions"], (len(text), 1)), []
    for layer in range(LAYERS):
        for block in (attention_block, feed_forward_block):
            x, backward = block(x, weights, layer)
            backwards.append(backward)
    x, norm_backward = normed(x)
    logits, logits_backward = linear(x, weights, "logits")
    logits -= logits.max(-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))

    gradients: Arrays = {}
    dx = norm_backward(logits_backward((np.exp(logits) - targets) / len(targets), gradients))
    for backward in reversed(backwards):
        dx = backward(dx, gradients)
    embedding_backward(dx, gradients)
    gradients["positions"] = dx.reshape(-1, CONTEXT, WIDTH).sum(0)
    return float(-(logits * targets).sum()) / len(targets), gradients


def initial_weights(characters: int, rng: np.random.Generator) -> Arrays:
    shapes = {"characters": (characters, WIDTH), "positions": (CONTEXT, WIDTH), "logits": (WIDTH, characters)}
    for layer in range(LAYERS):
        shapes |= {f"qkv {layer}": (WIDTH, 3 * WIDTH), f"projection {layer}": (WIDTH, WIDTH)}
        shapes |= {f"up {layer}": (WIDTH, 2 * WIDTH), f"down {layer}": (2 * WIDTH, WIDTH)}
    return {name: rng.normal(0, 0.04, shape) for name, shape in shapes.items()}


def train(text: str, steps: int, xp: Any = np) -> Iterator[float]:
    """Yields the loss in each step of Adam. `xp` is NumPy or CuPy."""
    rng, (alphabet, codes) = np.random.default_rng(0), np.unique([*map(ord, text)], return_inverse=True)
    weights = {name: xp.asarray(weight, np.float32) for name, weight in initial_weights(len(alphabet), rng).items()}
    means, squares = dict.fromkeys(weights, 0.0), dict.fromkeys(weights, 0.0)
    for step in range(1, steps + 1):
        batch = codes[rng.integers(len(codes) - CONTEXT, size=(BATCH, 1)) + np.arange(CONTEXT + 1)]
        one_hot = xp.asarray(batch[..., None] == np.arange(len(alphabet)), np.float32)
        loss, gradients = loss_and_gradients(weights, one_hot)
        rate = 3e-3 * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        for name, gradient in gradients.items():
            means[name] = 0.9 * means[name] + 0.1 * gradient
            squares[name] = 0.99 * squares[name] + 0.01 * gradient**2
            weights[name] -= rate * means[name] / (squares[name] ** 0.5 + 1e-8)
        yield loss


def main(
    text: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="What to learn.")] = Path(__file__),
    steps: Annotated[int, typer.Option(min=1)] = 300,
    gpu: bool = False,
) -> None:
    if len(content := text.read_text("utf-8", "replace")) <= CONTEXT:
        raise typer.BadParameter(f"{text} has {len(content)} characters, and needs more than {CONTEXT}")
    if gpu:
        import cupy
    for step, loss in enumerate(train(content, steps, cupy if gpu else np), 1):
        if step in (1, steps) or step % 25 == 0:
            print(f"step {step:4}  loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
