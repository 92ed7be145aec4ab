"""FlashAttention-3's `flash_attn_interface`, on tensors. Its arguments are in another order than version 2's.

`pack_gqa`, `sm_margin` and `scheduler_metadata` only tune its kernels, as `num_splits` does without a cache. They are
ignored.
"""

from __future__ import annotations

from typing import Any

import torch

from fa_numba.integrations.flash_attn.arguments import (
    as_number,
    heads_of,
    packing_options,
    refuse,
    score_options,
)
from fa_numba.integrations.flash_attn.functions import attend, attend_to_cache
from fa_numba.integrations.torch import merge_attention


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Returns `out`, or with `return_attn_probs`, `(out, lse)`. `qv @ v.T` is added to `q @ k.T`."""
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    return _attend(q, k, v, qv, (q_descale, k_descale, v_descale), options, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` as (batch, tokens, 3, heads, head size), or with all its heads on one axis."""
    q, k, v = heads_of(qkv, num_heads_q)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    return _attend(q, k, v, None, (q_descale, k_descale, v_descale), options, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    seqused_q: Any = None,
    seqused_k: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on packed sequences, of which only the first `seqused_q` and `seqused_k` tokens count."""
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    options |= packing_options(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    return _attend(q, k, v, qv, (q_descale, k_descale, v_descale), options, deterministic, return_attn_probs)


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    qv: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    page_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k_new: Any = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place, and attends to them. Returns `out`, or `(out, lse, empty, empty)`."""
    refuse("keep k and v in one latent cache, and call attention_with_kvcache", qv=qv)
    refuse("pass q in 16 bits, beside the FP8 caches", q_descale=q_descale)
    _check_equal("rotary_seqlens", rotary_seqlens, "cache_seqlens", cache_seqlens)
    _check_equal("cu_seqlens_k_new", cu_seqlens_k_new, "cu_seqlens_q", cu_seqlens_q)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    options.update(cache_seqlens=cache_seqlens, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    longest = None if cu_seqlens_q is None else as_number(max_seqlen_q)
    options.update(page_table=page_table, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=longest)
    options.update(k_scale=_for_each_head("k_descale", k_descale), v_scale=_for_each_head("v_descale", v_descale))
    rotary = rotary_cos, rotary_sin, rotary_interleaved
    results = attend_to_cache(q, k_cache, v_cache, k, v, rotary, options, num_splits, return_softmax_lse)
    return (*results, q.new_empty(0), q.new_empty(0)) if return_softmax_lse else results


def flash_attn_combine(out_partial: Any, lse_partial: Any, out: Any = None, out_dtype: Any = None) -> tuple[Any, Any]:
    """Merges (parts, batch, tokens, heads, head size) by (parts, batch, tokens, heads). Returns `(out, lse)`."""
    merged, lse = merge_attention(out_partial.unbind(), lse_partial.mT.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(*_arguments: Any, **_keywords: Any) -> torch.Tensor:
    """Returns an empty tensor: our kernels divide their work on the GPU, in each call."""
    return torch.empty(0, dtype=torch.int32)


def _options(scale: Any, causal: Any, window_size: Any, chunk: Any, softcap: Any) -> dict[str, Any]:
    options = score_options(scale, causal, window_size, softcap, None)
    if (chunk := as_number(chunk)) > 0:
        options.update(mask_mod=_in_one_chunk, mod_args={"chunk": chunk})
    return options


def _in_one_chunk(b: Any, h: Any, p: Any, j: Any, chunk: Any) -> Any:
    return p // chunk == j // chunk


def _attend(
    q: Any, k: Any, v: Any, qv: Any, descales: Any, options: dict[str, Any], deterministic: Any, return_lse: Any
) -> Any:
    q_descale, k_descale, v_descale = descales
    refuse("only a KV cache may be FP8", q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    if qv is not None:
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    results = attend(q, k, v, options, deterministic=deterministic, return_attn_probs=return_lse)
    return results[:2] if return_lse else results


def _for_each_head(name: str, descale: Any) -> Any:
    """Returns the row that all the sequences share in (batch, heads). Only its stride shows that without waiting."""
    if descale is None:
        return None
    if descale.ndim != 2 or (len(descale) > 1 and descale.stride(0) and not (descale == descale[0]).all()):
        raise ValueError(f"{name} must be (batch, heads), and the same for every sequence; expand one row")
    return descale[0]


def _check_equal(name: str, given: Any, other_name: str, other: Any) -> None:
    """Waits for the GPU, unless the two are one tensor."""
    if given is not None and given is not other and (other is None or not (given == other).all()):
        raise ValueError(f"fa_numba cannot honour a {name} that differs from {other_name}")
