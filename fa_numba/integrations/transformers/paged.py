"""Attention in a step of Transformers' continuous batching, whose packed sequences share a paged cache."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.continuous_batching import PagedAttentionCache

from fa_numba.integrations.torch import attention, attention_with_kvcache
from fa_numba.integrations.transformers import packed_calls

_NOT_GIVEN_CACHE = "is not given the paged cache"
UPDATE_TAKES_EXTRAS = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters  # as in 5.20 and later


def layer_types(config: Any) -> list[str]:
    """Returns each layer's kind of attention, as the paged cache reads it from a configuration."""
    kind = "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"
    return getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers


def window_of(module: Any) -> tuple[int, int] | None:
    """Returns the `window` that the paged cache keeps for a layer."""
    is_sliding = layer_types(module.config)[module.layer_idx] == "sliding_attention"
    return (module.config.sliding_window - 1, 0) if is_sliding else None


@torch.compiler.disable  # as the original is
def note_update(
    original: Callable[..., Any], cache: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: Any
) -> Any:
    """Wraps `PagedAttentionCache.update` in the versions whose models call it."""
    if packed_calls.is_paged():
        if "write_index" not in kwargs:
            raise unsupported(_NOT_GIVEN_CACHE)
        kwargs["given_to_cache"] = key_states, value_states
    return original(cache, key_states, value_states, layer_idx, kwargs)


def attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, extras: dict[str, Any], **options: Any
) -> torch.Tensor:
    """Takes (1, heads, tokens, head size), and returns (1, tokens, heads, head size).

    With a page table, the call appends to the pages and reads them in place. Without, the cache has gathered its keys.
    """
    if "write_index" not in extras:
        raise unsupported(_NOT_GIVEN_CACHE)
    kind = layer_types(module.config)[module.layer_idx]
    if (cache := extras.get("cache")) is not None:  # in later versions, the model has already called `update`
        update = cache.update if UPDATE_TAKES_EXTRAS else _update_of_early_versions(cache, kind)
        key, value = update(key, value, module.layer_idx, extras)
    if isinstance(of_k := extras["cu_seq_lens_k"], dict):
        raise unsupported("does not store its keys in the paged cache")
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    options |= {"causal": True, "window": window_of(module), "cu_seqlens_q": extras["cu_seq_lens_q"]}
    if extras["block_table"] is None:
        return attention(q, k, v, cu_seqlens_k=of_k, **options)[None]
    given_key, given_value = extras.get("given_to_cache", (key, value))
    if key is not given_key or value is not given_value:
        # The prompt's were stored before the change, and these would be stored after it.
        raise unsupported("changes its keys or values after it has stored them", "pass max_blocks_per_request=0")
    return _attend_in_place(q, k, v, extras, options)[None]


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


def unsupported(reason: str, remedy: str = "use generate") -> ValueError:
    return ValueError(
        f"continuous batching with attn_implementation='fa_numba' cannot run a layer that {reason}; {remedy}"
    )
