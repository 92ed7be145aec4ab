"""Notes that a model was called with packed sequences, since some models never tell their attention layers."""

from __future__ import annotations

import threading
from typing import Any

from transformers import PreTrainedModel

from fa_numba.integrations.transformers.mask_options import uses_interface

_call = threading.local()  # and no ContextVar, which `torch.compile` cannot trace


def watch(model: PreTrainedModel) -> None:
    """Adds the hooks that note each call of this model, unless it has them."""
    if _before_call not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_call, with_kwargs=True)
        model.register_forward_hook(_after_call, always_call=True)


def is_packed(config: Any) -> bool:
    """Whether the layers of this configuration are running in a call that was given offsets."""
    return config is not None and getattr(_call, "config", None) is config


def is_paged() -> bool:
    """Whether this thread is running a step of Transformers' continuous batching with our attention."""
    return getattr(_call, "is_paged", False)


def _before_call(model: PreTrainedModel, _arguments: Any, keywords: dict[str, Any]) -> None:
    _after_call(model)  # Ctrl-C skips that hook
    offsets, has_pages = keywords.get("cu_seq_lens_q"), "write_index" in keywords
    if offsets is None or not (has_pages or len(offsets) > 2):
        return
    config = model.config.get_text_config()
    if config._attn_implementation != "fa_numba" or is_packed(config):  # the outermost model's call counts
        return
    if not uses_interface(config):
        raise ValueError(
            f"{type(model).__name__} computes attention itself, so attn_implementation='fa_numba' cannot keep its "
            "packed sequences apart; pad the batch"
        )
    _call.model, _call.config, _call.is_paged = model, config, has_pages


def _after_call(model: PreTrainedModel, *_: Any) -> None:
    if getattr(_call, "model", None) is model:
        _call.model, _call.config, _call.is_paged = None, None, False
