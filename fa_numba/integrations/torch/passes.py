"""The core's functions on tensors, outside autograd. A call is its tensors by name, and its other options by name."""

from __future__ import annotations

from typing import Any

import torch

import fa_numba
from fa_numba.integrations.torch.exchange import as_array, as_tensor

Tensors = dict[str, torch.Tensor]
Settings = dict[str, Any]  # a block mask is its grid among the tensors, and its `block_size` here


def forward(tensors: Tensors, settings: Settings) -> Any:
    return _as_tensors(fa_numba.attention(**_arguments(tensors, settings)))


def backward(tensors: Tensors, settings: Settings) -> Tensors:
    """The gradients, each under the name of its input."""
    arguments = _arguments(tensors, settings)
    if torch.are_deterministic_algorithms_enabled():
        arguments["deterministic"] = True
    gradients = fa_numba.attention_backward(**arguments)
    return {name: as_tensor(getattr(gradients, f"d{name}")) for name in differentiated(tensors, settings)}


def decode(tensors: Tensors, settings: Settings) -> Any:
    return _as_tensors(fa_numba.attention_with_kvcache(**_arguments(tensors, settings)))


def differentiated(tensors: Tensors, settings: Settings) -> list[str]:
    return ["q", "k", "v"] + ["bias"] * bool(settings.get("bias_grad")) + ["sinks"] * ("sinks" in tensors)


def merge(outs: list[torch.Tensor], lses: list[torch.Tensor], layout: str) -> Any:
    parts = [as_array("out", out) for out in outs], [as_array("lse", lse) for lse in lses]
    return _as_tensors(fa_numba.merge_attention(*parts, layout=layout))


def _arguments(tensors: Tensors, settings: Settings) -> dict[str, Any]:
    arguments = settings.copy()
    for name, tensor in tensors.items():
        arguments[name] = as_array(name, tensor)
    if "block_mask" in arguments:
        arguments["block_mask"] = fa_numba.BlockMask(arguments["block_mask"], arguments.pop("block_size", ()))
    return arguments


def _as_tensors(results: Any) -> Any:
    return tuple(map(as_tensor, results)) if isinstance(results, tuple) else as_tensor(results)
