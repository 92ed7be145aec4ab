"""Notes that a model was called with packed sequences, since some models never tell their masks or their layers."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from fa_numba.integrations.transformers.mask_options import is_readable, uses_interface
from fa_numba.integrations.transformers.packing import sequence_ids

_thread = threading.local()  # and no ContextVar, which `torch.compile` cannot trace


@dataclass
class ModelCall:
    model: PreTrainedModel
    config: Any  # of its text layers
    outer: ModelCall | None  # the call of the model that contains this one
    is_paged: bool = False  # a step of continuous batching
    is_packed: bool = False  # for certain; the compiler cannot read `position_ids`
    has_read_positions: bool = False
    ids: torch.Tensor | None = None  # the sequences that they show
    is_in_mask: bool = False  # whether a mask has taken those


def watch(model: PreTrainedModel) -> None:
    """Adds the hooks that note each call of this model, unless it has them."""
    if _before_call not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_call, with_kwargs=True)
        model.register_forward_hook(_after_call, always_call=True)


def running(config: Any) -> ModelCall | None:
    """Returns the call that runs the layers of this configuration. `model.forward(...)` skips hooks, and has none."""
    call = getattr(_thread, "call", None)
    return call if call is not None and call.config is config else None


def is_paged() -> bool:
    """Whether this thread is running a step of Transformers' continuous batching with our attention."""
    return (call := getattr(_thread, "call", None)) is not None and call.is_paged


def _before_call(model: PreTrainedModel, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    outer = getattr(_thread, "call", None)
    if outer is not None and (outer.model is model or not any(each is model for each in outer.model.modules())):
        outer = None  # left behind by Ctrl-C, which skips `_after_call`
    _thread.call = call = ModelCall(model, getattr(model.config, "text_config", None) or model.config, outer)
    if call.config._attn_implementation != "fa_numba":
        return
    offsets, positions, mask = (keywords.get(name) for name in ("cu_seq_lens_q", "position_ids", "attention_mask"))
    call.is_paged = (offsets is not None and "write_index" in keywords) or (outer is not None and outer.is_paged)
    is_plain = mask is None or (isinstance(mask, torch.Tensor) and mask.ndim == 2)  # else it says who sees whom
    if is_plain and not call.is_paged:
        _check_caches(keywords.values())
        if len(arguments) < 2 and model.main_input_name == "input_ids":
            _read_positions(call, positions, mask)
    call.is_packed |= offsets is not None and (call.is_paged or len(offsets) > 2)
    call.is_packed |= outer is not None and outer.config is call.config and outer.is_packed
    if call.is_packed and not uses_interface(call.config):
        raise ValueError(
            f"{type(model).__name__} computes attention itself, so attn_implementation='fa_numba' cannot keep its "
            "packed sequences apart; pad the batch"
        )


def _read_positions(call: ModelCall, positions: Any, mask: torch.Tensor | None) -> None:
    if positions is None or call.config.model_type == "decision_transformer":  # whose positions are all 0
        call.has_read_positions = True
    elif positions.ndim == 2 and (mask is None or mask.shape[1] >= positions.shape[1]):
        call.ids = sequence_ids(positions, None if mask is None else mask[:, -positions.shape[1] :])
        call.has_read_positions, call.is_packed = True, call.ids is not None and is_readable(call.ids)


def _check_caches(arguments: Iterable[Any]) -> None:
    for cache in arguments:
        if isinstance(cache, Cache) and getattr(cache, "holds_packed_sequences", False):
            if cache.get_seq_length():
                raise ValueError(
                    "this cache holds packed sequences, and attn_implementation='fa_numba' would let new tokens see "
                    "them all; pad the batch, or use generate_batch"
                )
            cache.holds_packed_sequences = False  # type: ignore[attr-defined]


def _after_call(model: PreTrainedModel, _arguments: Any, output: Any) -> None:
    if (call := getattr(_thread, "call", None)) is None or call.model is not model:
        return
    _thread.call = call.outer
    if call.is_packed and not call.is_paged and isinstance(output, (Mapping, tuple)):
        for cache in output.values() if isinstance(output, Mapping) else output:
            if isinstance(cache, Cache):
                cache.holds_packed_sequences = True  # type: ignore[attr-defined]
