"""A drop-in replacement for PyTorch's `scaled_dot_product_attention`."""

from __future__ import annotations

import math
from typing import Any

import torch

from fa_numba.integrations.torch.functions import attend, attention, check_tensor


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`.

    The axes are (..., heads, tokens, head size), and the leading ones broadcast. With `is_causal`, query `i` sees the
    keys up to `i`. A boolean `attn_mask` is True where a key takes part, and any other is added to the scores.
    """
    check_tensor("query", query)
    check_tensor("key", key)
    check_tensor("value", value)
    if scale is not None and isinstance(scale, torch.Tensor) and scale.ndim == 0 and not scale.requires_grad:
        scale = scale.item()
    if dropout_p == 1:
        return scaled_dot_product_attention(query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa) * 0
    settings = {"causal": is_causal, "align": "top_left", "scale": scale, "dropout_p": dropout_p or None}
    masks = {} if attn_mask is None else _masks(attn_mask, settings)
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])):
        return _broadcast(query, key, value, enable_gqa, masks | settings)
    # The result gets the query's memory order, so that the caller's transpose and reshape copy nothing.
    strides = query.stride()
    if strides[1] < strides[2]:
        settings["transposed"] = True
    else:
        settings["layout"] = "bhsd"
    return attend({"q": query, "k": key, "v": value, **masks}, settings)


def _masks(attn_mask: Any, settings: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Returns `attn_mask` as our `mask` or `bias`. A `CausalBias` changes the settings instead."""
    check_tensor("attn_mask", attn_mask)
    if type(attn_mask).__name__ != "CausalBias":  # by name, since its module takes seconds to import
        return {"mask" if attn_mask.dtype == torch.bool else "bias": attn_mask}
    if settings["causal"]:
        raise ValueError("attn_mask is a CausalBias, which has its own alignment; leave out is_causal")
    settings.update(causal=True, align="bottom_right" if attn_mask.variant.name == "LOWER_RIGHT" else "top_left")
    return {}


def _broadcast(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool, options: dict[str, Any]
) -> torch.Tensor:
    """Attends with any leading axes, by broadcasting and flattening them to (batch, heads)."""
    axes = [tensor.ndim for tensor in (query, key, value)]
    if min(axes) < 2:
        raise ValueError(f"query, key and value have {axes} axes; each needs at least (tokens, head size)")
    q, k, v = [tensor[(None,) * (max(4, *axes) - tensor.ndim)] for tensor in (query, key, value)]
    heads = [tensor.shape[-3] for tensor in (q, k, v)]
    if enable_gqa and heads[1] != heads[2]:
        k, v = [tensor.repeat_interleave(math.lcm(*heads[1:]) // tensor.shape[-3], -3) for tensor in (k, v)]
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        kv_heads = torch.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])
        q_heads = q.shape[-3:-2] if enable_gqa else torch.broadcast_shapes(q.shape[-3:-2], kv_heads)
    except RuntimeError as error:
        raise ValueError(
            f"the leading axes of query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)} "
            "must broadcast; for fewer key heads than query heads, pass enable_gqa=True"
        ) from error

    def batched(tensor: torch.Tensor, own_heads: torch.Size) -> torch.Tensor:
        return tensor.expand(*batch, *own_heads, -1, -1).flatten(0, -4)

    for name in ("mask", "bias"):
        if name in options and options[name].ndim > 3 and len(batch) > 1:
            options[name] = batched(options[name], options[name].shape[-3:-2])
    out = attention(batched(q, q_heads), batched(k, kv_heads), batched(v, kv_heads), layout="bhsd", **options)
    return out.view((*batch, *out.shape[1:])[-max(axes) :])
