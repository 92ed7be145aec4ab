"""A Llama model on NumPy or CuPy arrays. The caller supplies its attention."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from examples import cuda_graphs

FLOAT8 = ml_dtypes.float8_e4m3fn
LARGEST_FLOAT8 = 448
_UNSCALED = (None, "default")  # kinds of RoPE


class Layer(NamedTuple):
    attention_norm: Any
    qkv: Any
    out: Any
    mlp_norm: Any
    gate_and_up: Any
    down: Any


class Llama:
    """Takes Transformers' configuration and weights. On a GPU, matmuls and attention read float16."""

    def __init__(self, config: dict[str, Any], weights: dict[str, Any], xp: Any = np) -> None:
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        is_plain = config.get("hidden_act", "silu") == "silu" and not any(name.endswith("bias") for name in weights)
        if config["model_type"] != "llama" or not is_plain or rope.get("rope_type", rope.get("type")) not in _UNSCALED:
            raise ValueError("this example runs only Llama models with SiLU, no biases and no scaling of RoPE")
        self.config, self.xp = config, xp
        self.dtype = np.float32 if xp is np else np.float16
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.d = config.get("head_dim") or config["hidden_size"] // self.heads
        self.rope_theta = rope.get("rope_theta", config.get("rope_theta", 10000))

        def joined(prefix: str, *names: str) -> Any:
            return xp.concatenate([xp.asarray(weights[f"{prefix}{name}.weight"].astype(self.dtype)) for name in names])

        self.embedding, self.norm = joined("model.", "embed_tokens"), joined("model.", "norm")
        self.unembedding = joined("", "lm_head") if "lm_head.weight" in weights else self.embedding
        self.layers = [
            Layer(
                joined(layer, "input_layernorm"),
                joined(layer, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                joined(layer, "self_attn.o_proj"),
                joined(layer, "post_attention_layernorm"),
                joined(layer, "mlp.gate_proj", "mlp.up_proj"),
                joined(layer, "mlp.down_proj"),
            )
            for layer in (f"model.layers.{number}." for number in range(config["num_hidden_layers"]))
        ]

    def logits(self, tokens: Any, attend: Callable[[int, Any, Any, Any], Any], rows: Any = slice(None)) -> Any:
        """Returns the logits of some rows. `attend(layer, q, k, v)` gets (token, head, feature), not yet rotated."""
        x = self.embedding[tokens].astype(np.float32)
        for number, layer in enumerate(self.layers):
            qkv = self._linear(self._normalised(x, layer.attention_norm), layer.qkv).astype(self.dtype, copy=False)
            out = attend(number, *self._split_heads(qkv.reshape(len(x), -1, self.d)))
            x += self._linear(out.reshape(len(x), -1), layer.out)
            gate, up = self.xp.split(self._linear(self._normalised(x, layer.mlp_norm), layer.gate_and_up), 2, axis=1)
            sigmoid = 0.5 + 0.5 * self.xp.tanh(0.5 * gate)  # exp would overflow
            x += self._linear(up * gate * sigmoid, layer.down)
        return self._linear(self._normalised(x[rows], self.norm), self.unembedding)

    def rotary(self, positions: int) -> dict[str, Any]:
        """Returns the options with which `attention_with_kvcache` rotates q and k."""
        angles = np.outer(np.arange(positions), float(self.rope_theta) ** (-np.arange(0, self.d, 2) / self.d))
        cos, sin = (self.xp.asarray(function(angles).astype(np.float32)) for function in (np.cos, np.sin))
        return {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": False}

    def float8_scales(self, layer: Layer) -> dict[str, Any]:
        """Returns a `k_scale` and a `v_scale` for each head, under which no text can saturate an FP8 cache.

        RMSNorm's output has a length of at most sqrt(width), so by Cauchy-Schwarz the weights bound every feature.
        """
        weights = layer.qkv.astype(np.float32) * layer.attention_norm
        bounds = self.xp.sqrt((weights * weights).sum(1) * weights.shape[1]).reshape(1, -1, self.d)
        _, k, v = (each[0].max(1) / LARGEST_FLOAT8 for each in self._split_heads(bounds))
        return {"k_scale": k * 2**0.5, "v_scale": v}  # rotation mixes two features

    def _split_heads(self, qkv: Any) -> list[Any]:
        return self.xp.split(qkv, [self.heads, self.heads + self.kv_heads], axis=1)

    def _normalised(self, x: Any, gain: Any) -> Any:
        return x / self.xp.sqrt((x * x).mean(1, keepdims=True) + self.config["rms_norm_eps"]) * gain

    def _linear(self, x: Any, weight: Any) -> Any:
        return x @ weight.T if self.xp is np else cuda_graphs.linear(x, weight)


def load(name: str, xp: Any = np) -> tuple[Llama, Any]:
    """Returns a model and its tokenizer, from a folder or from the Hugging Face Hub."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    weights = {key: array for path in folder.glob("*.safetensors") for key, array in load_file(path).items()}
    if not weights:
        raise ValueError(f"{name} has no weights in the safetensors format")
    config = json.loads((folder / "config.json").read_text("utf-8"))
    return Llama(config, weights, xp), Tokenizer.from_file(str(folder / "tokenizer.json"))
