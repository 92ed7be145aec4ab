"""FlashAttention-4's `flash_attn.cute`, on tensors. Options go by name, since its releases differ in their order."""

from __future__ import annotations

from typing import Any

from fa_numba.integrations.flash_attn.arguments import packing_options, score_options
from fa_numba.integrations.flash_attn.functions import attend


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Any = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> tuple[Any, Any]:
    """Returns `(out, lse)`, where `lse` is None without `return_lse`. `num_splits` and `pack_gqa` are ignored."""
    options = score_options(softmax_scale, causal, window_size, softcap, None)
    sides = window_size[0], 0 if causal else window_size[1]
    if sides[0] is not None and sides[1] is not None and sides[0] + sides[1] < 0:
        options["window"] = None
    elif any(side is not None and side < 0 for side in sides):  # which moves the window off the diagonal
        raise ValueError(f"fa_numba cannot honour window_size={window_size}; for an open side, pass None")
    options |= packing_options(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k) | {"sinks": learnable_sink}
    results = attend(q, k, v, options, deterministic=deterministic, return_attn_probs=return_lse)
    return results[:2] if return_lse else (results, None)


flash_attn_func = flash_attn_varlen_func
