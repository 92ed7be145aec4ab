"""Attention in a step of Transformers' continuous batching, whose packed sequences share a paged cache."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers.generation.continuous_batching import PagedAttentionCache

from fa_numba.integrations.torch import attention, attention_with_kvcache

_UPDATE_TAKES_EXTRAS = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters  # as in 5.20 and later


def layer_types(config: Any) -> list[str]:
    """Returns each layer's kind of attention, as the paged cache reads it from a configuration."""
    kind = "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"
    return getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers


def attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, extras: dict[str, Any], **options: Any
) -> torch.Tensor:
    """Takes (1, heads, tokens, head size), and returns (1, tokens, heads, head size).

    With a page table, the call appends to the pages and reads them in place. Without, the cache has gathered its keys.
    """
    kind = layer_types(module.config)[module.layer_idx]
    if (cache := extras.get("cache")) is not None:  # in later versions, the model has already called `update`
        update = cache.update if _UPDATE_TAKES_EXTRAS else _update_of_early_versions(cache, kind)
        key, value = update(key, value, module.layer_idx, extras)
    if isinstance(of_k := extras["cu_seq_lens_k"], dict):
        raise ValueError(
            "continuous batching with attn_implementation='fa_numba' cannot run a layer that does not store its keys "
            "in the paged cache; use generate"
        )
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    window = (module.config.sliding_window - 1, 0) if kind == "sliding_attention" else None
    options |= {"causal": True, "window": window, "cu_seqlens_q": extras["cu_seq_lens_q"]}
    if extras["block_table"] is None:
        return attention(q, k, v, cu_seqlens_k=of_k, **options)[None]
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
