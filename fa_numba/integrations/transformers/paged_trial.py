"""Checks, in two ordinary forward passes, that continuous batching can run a model.

Its steps use no masks, take each layer's window from the configuration, and pack all sequences into one row. So only
such passes show what is lost.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import torch

from fa_numba.integrations.transformers import paged
from fa_numba.integrations.transformers.masks import LazyMask

_NOT_WITH_PAGES = ("position_bias", "indices", "block_indices")
_ROUNDING = 0.02  # relative, in norm; a few of bfloat16's steps
_trial = threading.local()


class LayerCall(NamedTuple):
    """The arguments that one layer gave to attention."""

    module: Any
    key: torch.Tensor
    mask: Any
    extras: dict[str, Any]


def check(model: Any) -> None:
    """Refuses a model whose result in continuous batching would not be that of `generate`."""
    config = model.config.get_text_config()
    if others := set(paged.layer_types(config)) - {"full_attention", "sliding_attention"}:
        raise paged.unsupported(f"is of the type {min(others)!r}")
    token = int(getattr(config, "pad_token_id", None) == 0)  # some models give padding no position
    tokens = torch.full((1, 2), token, device=model.device)
    calls = _layer_calls(model, input_ids=tokens)
    for call in calls:
        _check_mask(call)
    if len({call.module.layer_idx for call in calls}) < len(calls):
        raise paged.unsupported("attends twice in a step")
    if len(calls) < config.num_hidden_layers:
        raise paged.unsupported("does not use the attention interface")
    # The second of two packed sequences must start as a sequence alone does. BART's decoder counts on from the first.
    calls_when_packed = _layer_calls(model, input_ids=tokens, position_ids=torch.zeros_like(tokens))
    for alone, packed in zip(calls, calls_when_packed, strict=True):
        expected, found = alone.key[:, :, 0].float(), packed.key[:, :, -1].float()
        if (found - expected).norm() > _ROUNDING * expected.norm():
            raise paged.unsupported("does not take its positions from position_ids")


def running_calls() -> list[LayerCall] | None:
    """Returns the list to which each layer adds its call, if this thread is running a trial."""
    return getattr(_trial, "calls", None)


@torch.no_grad()
def _layer_calls(model: Any, **inputs: torch.Tensor) -> list[LayerCall]:
    in_training = [module for module in model.modules() if module.training]
    _trial.calls = calls = list[LayerCall]()
    try:
        model.eval()(**inputs, use_cache=False)  # dropout would make the passes differ
    finally:
        _trial.calls = None
        for module in in_training:
            module.training = True
    return calls


def _check_mask(call: LayerCall) -> None:
    module, _, mask, extras = call
    if mask is None:
        asked = {"causal": getattr(module, "is_causal", True)}
    else:
        asked = mask.options.keywords if isinstance(mask, LazyMask) and mask.matrix is None else {}
    if not asked.get("causal") or any(extras.get(name) is not None for name in _NOT_WITH_PAGES):
        raise paged.unsupported("has a mask or a bias of its own")
    if asked.get("window") != paged.window_of(module):
        raise paged.unsupported("has one window in its mask and another in its cache")
