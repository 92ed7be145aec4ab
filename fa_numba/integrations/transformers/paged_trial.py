"""Checks, in one ordinary forward pass, that continuous batching can run a model.

Its steps use no masks, and take each layer's window from the configuration. So only such a pass shows what is lost.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from fa_numba.integrations.transformers import paged
from fa_numba.integrations.transformers.masks import LazyMask

_NOT_WITH_PAGES = ("position_bias", "indices", "block_indices")
_trial = threading.local()


@torch.no_grad()
def check(model: Any) -> None:
    _trial.layers = layers = set[int]()
    try:
        model(input_ids=torch.zeros((1, 2), dtype=torch.long, device=model.device), use_cache=False)
    finally:
        _trial.layers = None
    if len(layers) < model.config.get_text_config().num_hidden_layers:
        raise paged.unsupported("does not use the attention interface")


def is_running() -> bool:
    return getattr(_trial, "layers", None) is not None


def check_layer(module: Any, mask: Any, extras: dict[str, Any]) -> None:
    """Refuses a layer whose result in continuous batching would not be that of `generate`."""
    if mask is None:
        asked = {"causal": getattr(module, "is_causal", True)}
    else:
        asked = mask.options.keywords if isinstance(mask, LazyMask) and mask.matrix is None else {}
    if not asked.get("causal") or any(extras.get(name) is not None for name in _NOT_WITH_PAGES):
        raise paged.unsupported("has a mask or a bias of its own")
    if asked.get("window") != paged.window_of(module):
        raise paged.unsupported("has one window in its mask and another in its cache")
    if module.layer_idx in _trial.layers:
        raise paged.unsupported("attends twice in a step")
    _trial.layers.add(module.layer_idx)
