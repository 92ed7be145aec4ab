"""flash-attn's seven functions.

q is (batch, tokens, heads, head size), or (tokens, heads, head size) for the `varlen` functions. `kv` and `qkv` stack
their parts on the axis before the heads.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

import fa_numba
from fa_numba.integrations.flash_attn.arguments import (
    as_flag,
    as_number,
    is_tensor,
    library_of,
    score_options,
    unstacked,
)
from fa_numba.integrations.flash_attn.rotary import rotated_queries
from fa_numba.problem import MAX_SPLITS


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Returns `out`, or with `return_attn_probs`, `(out, lse, an empty array)`."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Any,
    kv: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `kv` as (batch, tokens, 2, heads, head size)."""
    k, v = unstacked("kv", kv, axes=5)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` as (batch, tokens, 3, heads, head size)."""
    q, k, v = unstacked("qkv", qkv, axes=5)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
) -> Any:
    """Attention on packed sequences. `max_seqlen_q` and `max_seqlen_k` are never read: the GPU divides the work.

    With a `block_table`, k and v are (pages, page size, heads, head size), and there is no dropout or backward pass.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["cu_seqlens_q"] = cu_seqlens_q
    if block_table is None:
        return attend(q, k, v, {**options, "cu_seqlens_k": cu_seqlens_k}, dropout_p, deterministic, return_attn_probs)
    return attend_to_pages(q, k, v, options | {"page_table": block_table}, cu_seqlens_k, dropout_p, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Any,
    kv: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `kv` as (tokens, 2, heads, head size)."""
    k, v = unstacked("kv", kv, axes=4)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    return attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Any,
    cu_seqlens: Any,
    max_seqlen: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `qkv` as (tokens, 3, heads, head size)."""
    q, k, v = unstacked("qkv", qkv, axes=4)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)
    return attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place, and attends to all that they hold. Returns `out`, or `(out, lse)`.

    With rotary tables, query `i` is rotated at `cache_seqlens + i` if the call is causal or has a window, and at
    `cache_seqlens` otherwise.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(cache_seqlens=cache_seqlens, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    options["page_table"], rotary = block_table, (rotary_cos, rotary_sin, rotary_interleaved)
    return attend_to_cache(q, k_cache, v_cache, k, v, rotary, options, num_splits, return_softmax_lse)


def attend_to_cache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    rotary: Any,
    options: dict[str, Any],
    splits: Any,
    return_lse: Any,
) -> Any:
    run, splits, (cos, sin, interleaved) = library_of(q).attention_with_kvcache, as_number(splits), rotary
    options.update(
        num_splits=min(splits, MAX_SPLITS) if splits and splits > 0 else None, return_lse=as_flag(return_lse)
    )
    append = {"k": k, "v": v, "rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": as_flag(interleaved)}
    is_packed = options.get("cu_seqlens_q") is not None
    has_several_queries = options["max_seqlen_q"] != 1 if is_packed else getattr(q, "ndim", 0) == 4 and q.shape[1] > 1
    if cos is None or options["causal"] or options["window"] or "mask_mod" in options or not has_several_queries:
        return run(q, k_cache, v_cache, **append, **options)
    if is_packed:
        raise ValueError("fa_numba cannot rotate all of a packed sequence's queries at one position; pass causal=True")
    # The kernels give each query its own position. So one call checks the arguments and appends, with no queries,
    # and a second attends with queries that are rotated here.
    run(q[:, :0], k_cache, v_cache, **append, **options)
    held = np.asarray(held) if isinstance(held := options["cache_seqlens"], list | tuple) else held
    options["cache_seqlens"] = held + k.shape[1]
    return run(rotated_queries(q, cos, sin, held, append["rotary_interleaved"]), k_cache, v_cache, **options)


def attend_to_pages(
    q: Any, k: Any, v: Any, options: dict[str, Any], cu_seqlens_k: Any, dropout_p: Any, return_attn_probs: Any
) -> Any:
    """The keys' lengths are `cache_seqlens` if the options have it, and otherwise come from the offsets."""
    if dropout_p:
        raise ValueError(f"dropout_p is {dropout_p}, but keys in a block_table take no dropout; pass 0")
    if options.get("cache_seqlens") is None:
        offsets = np.asarray(cu_seqlens_k) if isinstance(cu_seqlens_k, (list, tuple)) else cu_seqlens_k
        options["cache_seqlens"] = offsets[1:] - offsets[:-1]
    results = library_of(q).attention_with_kvcache(q, k, v, return_lse=as_flag(return_attn_probs), **options)
    return _with_no_probabilities(*results) if return_attn_probs else results


def attend(
    q: Any,
    k: Any,
    v: Any,
    options: dict[str, Any],
    dropout_p: Any = 0.0,
    deterministic: Any = False,
    return_attn_probs: Any = False,
) -> Any:
    if getattr(q, "ndim", None) == 3 and "cu_seqlens_q" not in options:
        raise ValueError(f"q has shape {tuple(q.shape)}; it must be (batch, tokens, heads, head size)")
    options["dropout_p"], options["return_lse"] = as_number(dropout_p) or None, as_flag(return_attn_probs) or None
    if is_tensor(q):
        options["deterministic"] = as_flag(deterministic)
        results = _attend_to_tensors(q, k, v, options)
    elif options["dropout_p"]:
        results, _ = fa_numba.attention_vjp(q, k, v, **options)  # which draws a seed
    else:
        results = fa_numba.attention(q, k, v, **options)
    return _with_no_probabilities(*results) if options["return_lse"] else results


def _attend_to_tensors(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    """flash-attn ignores autocast. So it applies here only to dtypes that flash-attn would refuse."""
    torch, functions, device = sys.modules["torch"], library_of(q).functions, "cuda" if q.is_cuda else "cpu"
    call = functions.split_options({"q": q, "k": k, "v": v}, options)
    would_cast = torch.is_autocast_enabled(device) and q.dtype != torch.get_autocast_dtype(device)
    if not (would_cast and q.dtype.itemsize == 2 and q.dtype == k.dtype == v.dtype):
        return functions.attend(*call)
    with torch.autocast(device, enabled=False):
        return functions.attend(*call)


def _with_no_probabilities(out: Any, lse: Any) -> tuple[Any, Any, Any]:
    return out, lse, out.reshape(-1)[:0]
