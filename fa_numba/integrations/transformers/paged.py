"""Attention in a step of Transformers' continuous batching, whose packed sequences share a paged cache."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.continuous_batching import PagedAttentionCache

from fa_numba.integrations.torch import attention, attention_with_kvcache
from fa_numba.integrations.transformers.mask_options import MaskRequest
from fa_numba.integrations.transformers.packed_calls import PagedStep, paged_step

_NOT_WITH_PAGES = ("position_bias", "indices", "block_indices")
_NOT_GIVEN_CACHE = "is not given the paged cache"
_OWN_MASK = "has a mask or a bias of its own"
UPDATE_TAKES_EXTRAS = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters  # as in 5.20 and later


def layer_types(config: Any) -> list[str]:
    """Returns each layer's kind of attention, as the paged cache reads it from a configuration."""
    kind = "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"
    return getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers


def note_mask(step: PagedStep, request: MaskRequest) -> None:
    """Notes the window of a mask that the model asks for. The cache's offsets stand in for the rest of a causal one."""
    if request.get("use_vmap") or "allow_is_bidirectional_skip" in request:
        raise _unsupported(_OWN_MASK)
    step.windows.add(request.get("local_size"))


@torch.compiler.disable  # as the original is
def note_update(
    original: Callable[..., Any], cache: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: Any
) -> Any:
    """Wraps `PagedAttentionCache.update` in the versions whose models call it."""
    if (step := paged_step()) is not None:
        if "write_index" not in kwargs:
            raise _unsupported(_NOT_GIVEN_CACHE)
        step.given_to_cache = key_states, value_states
    return original(cache, key_states, value_states, layer_idx, kwargs)


def check_layer(step: PagedStep, module: Any, mask: Any, extras: dict[str, Any]) -> None:
    """Refuses a layer whose result would not be that of `generate`."""
    if "write_index" not in extras:
        raise _unsupported(_NOT_GIVEN_CACHE)
    if mask is not None or any(extras.get(name) is not None for name in _NOT_WITH_PAGES):
        raise _unsupported(_OWN_MASK)
    if step.windows and _window_size(module) not in step.windows:
        raise _unsupported("has one window in its mask and another in its cache")
    if module.layer_idx in step.layers:
        raise _unsupported("attends twice in a step")
    step.layers.add(module.layer_idx)


def attend(
    step: PagedStep,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    extras: dict[str, Any],
    **options: Any,
) -> torch.Tensor:
    """Takes (1, heads, tokens, head size), and returns (1, tokens, heads, head size).

    With a page table, the call appends to the pages and reads them in place. Without, the cache has gathered its keys.
    """
    kind, size = layer_types(module.config)[module.layer_idx], _window_size(module)
    if (cache := extras.get("cache")) is not None:  # in later versions, the model has already called `update`
        update = cache.update if UPDATE_TAKES_EXTRAS else _update_of_early_versions(cache, kind)
        key, value = update(key, value, module.layer_idx, extras)
    if isinstance(of_k := extras["cu_seq_lens_k"], dict):
        raise _unsupported("does not store its keys in the paged cache")
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    window = None if size is None else (size - 1, 0)
    options |= {"causal": True, "window": window, "cu_seqlens_q": extras["cu_seq_lens_q"]}
    if extras["block_table"] is None:
        return attention(q, k, v, cu_seqlens_k=of_k, **options)[None]
    if step.given_to_cache and not (key is step.given_to_cache[0] and value is step.given_to_cache[1]):
        # The prompt's were stored before the change, and these would be stored after it.
        raise _unsupported("changes its keys or values after it has stored them", "pass max_blocks_per_request=0")
    return _attend_in_place(q, k, v, extras, options)[None]


def _window_size(module: Any) -> int | None:
    is_sliding = layer_types(module.config)[module.layer_idx] == "sliding_attention"
    return module.config.sliding_window if is_sliding else None


@torch.compiler.disable  # the compiler would copy the whole cache, of which each layer's pages are views
def _attend_in_place(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, extras: dict[str, Any], options: dict[str, Any]
) -> torch.Tensor:
    held = (extras["cu_seq_lens_k"] - extras["cu_seq_lens_q"]).diff()
    options |= {"cache_seqlens": held, "page_table": extras["block_table"], "max_seqlen_q": 1}
    return attention_with_kvcache(q, extras["k_cache"], extras["v_cache"], k=k, v=v, **options)


def _update_of_early_versions(cache: Any, kind: str) -> Any:
    """Returns the later `PagedAttentionCache.update`, which replaces the batch's arguments with those of one layer."""

    def update(key: torch.Tensor, value: torch.Tensor, layer: int, extras: dict[str, Any]) -> list[torch.Tensor]:
        if isinstance(extras["cu_seq_lens_k"], dict):
            extras["cu_seq_lens_k"] = extras["cu_seq_lens_k"][kind]
        if extras["block_table"] is None:
            gathered = cache.update(key, value, layer, extras["read_index"], extras["write_index"])
            return [each.transpose(0, 1)[None] for each in gathered]
        if hasattr(cache, "get_cache_for_block_table"):
            group, *pages = cache.get_cache_for_block_table(layer)
        else:  # 5.17
            group, place = cache.layer_index_to_group_indices[layer]
            pages = [rows[place].unflatten(0, (-1, cache.block_size)) for rows in (cache.key_cache, cache.value_cache)]
        extras.update(block_table=extras["block_table"][group], k_cache=pages[0], v_cache=pages[1])
        return [key, value]

    return update


def _unsupported(reason: str, remedy: str = "use generate") -> ValueError:
    return ValueError(
        f"continuous batching with attn_implementation='fa_numba' cannot run a layer that {reason}; {remedy}"
    )
