"""The public functions of flash-attn 2, with its names, argument order and defaults, for tensors and for arrays.

q is (batch, tokens, heads, head size), or (tokens, heads, head size) for the `varlen` functions. `kv` and `qkv` stack
their parts on the axis before the heads.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

import fa_numba

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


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
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)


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
    k, v = _unstacked("kv", kv, axes=5)
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)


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
    q, k, v = _unstacked("qkv", qkv, axes=5)
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)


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
    """Sequences end to end. The longest lengths are never read, since work is divided on the device.

    With a `block_table`, k and v are (pages, page size, heads, head size), and there is no dropout or backward pass.
    """
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["cu_seqlens_q"] = cu_seqlens_q
    if block_table is None:
        return _attend(q, k, v, {**options, "cu_seqlens_k": cu_seqlens_k}, dropout_p, deterministic, return_attn_probs)
    if dropout_p:
        raise ValueError(f"dropout_p is {dropout_p}, but keys in a block_table take no dropout; pass 0")
    offsets = np.asarray(cu_seqlens_k) if isinstance(cu_seqlens_k, (list, tuple)) else cu_seqlens_k
    options.update(page_table=block_table, cache_seqlens=offsets[1:] - offsets[:-1])
    results = _library(q).attention_with_kvcache(q, k, v, return_lse=return_attn_probs, **options)
    return _with_no_probabilities(*results) if return_attn_probs else results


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
    k, v = _unstacked("kv", kv, axes=4)
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    return _attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)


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
    q, k, v = _unstacked("qkv", qkv, axes=4)
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)
    return _attend(q, k, v, options, dropout_p, deterministic, return_attn_probs)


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
    """Appends k and v to the caches in place, and attends to all that they hold. Returns `out`, or `(out, lse)`."""
    return _library(q).attention_with_kvcache(
        q,
        k_cache,
        v_cache,
        k=k,
        v=v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=rotary_interleaved,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        page_table=block_table,
        num_splits=num_splits or None,
        return_lse=return_softmax_lse,
        **_score_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )


def _is_tensor(array: Any) -> bool:
    """Without importing PyTorch, which a user of CuPy may lack."""
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _library(q: Any) -> Any:
    if not _is_tensor(q):
        return fa_numba
    import fa_numba.integrations.torch as on_tensors

    return on_tensors


def _score_options(scale: float | None, causal: bool, window_size: Any, softcap: float, slopes: Any) -> dict[str, Any]:
    """flash-attn turns an option off with a negative side or a cap of zero, where we do with None."""
    if not (isinstance(window_size, (tuple, list)) and len(window_size) == 2):
        raise TypeError(f"window_size must be a pair (left, right), with -1 for an open side, not {window_size!r}")
    left, right = window_size
    window = None if left is None or left < 0 else left, None if right is None or right < 0 else right
    return {
        "scale": scale,
        "causal": causal,
        "window": None if window == (None, None) else window,
        "softcap": softcap or None,
        "alibi_slopes": slopes.detach() if hasattr(slopes, "detach") else slopes,
    }


def _attend(
    q: Any, k: Any, v: Any, options: dict[str, Any], dropout_p: float, deterministic: bool, return_attn_probs: bool
) -> Any:
    if getattr(q, "ndim", None) == 3 and "cu_seqlens_q" not in options:
        raise ValueError(f"q has shape {tuple(q.shape)}; it must be (batch, tokens, heads, head size)")
    options["dropout_p"], options["return_lse"] = dropout_p or None, return_attn_probs or None
    if (library := _library(q)) is not fa_numba:
        results = library.attention(q, k, v, deterministic=deterministic, **options)
    elif dropout_p:
        results, _ = fa_numba.attention_vjp(q, k, v, **options)  # which draws a seed
    else:
        results = fa_numba.attention(q, k, v, **options)
    return _with_no_probabilities(*results) if return_attn_probs else results


def _with_no_probabilities(out: Any, lse: Any) -> tuple[Any, Any, Any]:
    return out, lse, out.reshape(-1)[:0]


def _unstacked(name: str, stacked: Any, axes: int) -> Any:
    """A view for each letter of `name`. A tensor's are made together, so that one step joins their gradients."""
    shape = tuple(getattr(stacked, "shape", ()))
    if len(shape) != axes or shape[-3] != len(name):
        wanted = f"({'batch, ' * (axes == 5)}tokens, {len(name)}, heads, head size)"
        raise ValueError(f"{name} has shape {shape}; it must be {wanted}")
    return stacked.unbind(-3) if _is_tensor(stacked) else [stacked[..., part, :, :] for part in range(len(name))]
