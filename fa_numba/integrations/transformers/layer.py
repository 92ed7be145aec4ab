"""The function that each attention layer of a model calls."""

from __future__ import annotations

from typing import Any

import torch

from fa_numba.integrations.torch import attention
from fa_numba.integrations.transformers.masks import Pattern

_SELECTIONS = ("indices", "block_indices")  # sparse models leave these to the kernel, in place of a mask
_NOT_WITH_OFFSETS = ("bias", "mask", "seqlens_k")


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Pattern | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (batch, heads, tokens, head size). Returns (batch, tokens, heads, head size), and no attention weights."""
    for name in _SELECTIONS:
        if extras.get(name) is not None:
            raise ValueError(f"attn_implementation='fa_numba' cannot select keys by {name}; use 'sdpa' or 'eager'")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options, bias = _visibility(module, q, attention_mask, extras), extras.get("position_bias")
    if isinstance(attention_mask, Pattern) and (used := attention_mask.keys_in_use) is not None:
        k, v, bias = k[:, :used], v[:, :used], None if bias is None else bias[..., :used]
    if isinstance(attention_mask, torch.Tensor) and attention_mask.is_floating_point():
        bias = attention_mask if bias is None else bias + attention_mask
    if bias is not None:
        options["bias"] = bias if bias.dtype == torch.float32 else bias.to(q.dtype)
    if q.shape[0] != k.shape[0]:  # learned queries, which the batch shares
        q = q.expand(k.shape[0], -1, -1, -1)
    sinks = extras.get("s_aux", extras.get("sinks"))
    options.update(scale=scaling, softcap=extras.get("softcap") or None, sinks=sinks, dropout_p=dropout or None)
    if extras.get("cu_seq_lens_q") is not None:  # from a collator that packs sequences
        options["cu_seqlens_q"], options["cu_seqlens_k"] = extras["cu_seq_lens_q"], extras.get("cu_seq_lens_k")
    if "cu_seqlens_q" in options and not options.keys().isdisjoint(_NOT_WITH_OFFSETS):
        together = _owners(options.pop("cu_seqlens_q"), q).mT == _owners(options.pop("cu_seqlens_k"), k)
        options["mask"] = together & options["mask"] if "mask" in options else together
    if "cu_seqlens_q" not in options:
        return attention(q, k, v, **options), None
    out = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **options)
    return out.unflatten(0, q.shape[:2]), None


def _visibility(module: torch.nn.Module, q: torch.Tensor, mask: Any, extras: dict[str, Any]) -> dict[str, Any]:
    if isinstance(mask, torch.Tensor):
        return {} if mask.is_floating_point() else {"mask": mask.bool()}
    if mask is None:  # the model made none, and leaves it to the layer, as it does with sdpa
        causal = extras.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        return {"causal": True, "align": "top_left"} if causal and q.shape[1] > 1 else {}
    # The layers of one model may be on several GPUs.
    return {
        name: value.to(q.device) if isinstance(value, torch.Tensor) else value for name, value in mask.options.items()
    }


def _owners(offsets: torch.Tensor | None, packed: torch.Tensor) -> torch.Tensor:
    """The number of each token's sequence, as (batch, 1, 1, tokens)."""
    if offsets is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k go together; pass both")
    tokens = torch.arange(packed.shape[0] * packed.shape[1], device=packed.device)
    return torch.bucketize(tokens, offsets.to(tokens), right=True).view(packed.shape[0], 1, 1, -1)
