"""`jax.nn.dot_product_attention` on our kernels."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fa_numba.frontend.setting_checks import is_integer
from fa_numba.integrations.jax.functions import attention

_MASKED_SCORE = -0.7 * float(np.finfo(np.float32).max)  # as in `jax.nn`


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`, with its signature and meaning. Each `implementation` runs our kernels."""
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation must be None, 'xla' or 'cudnn', not {implementation!r}")
    query = jnp.asarray(query)
    q, k, v = (jnp.expand_dims(x, range(4 - x.ndim)) for x in map(jnp.asarray, (query, key, value)))
    if isinstance(scale, jax.core.Tracer):
        q, scale = (q.astype(jnp.promote_types(q.dtype, np.float32)) * scale).astype(q.dtype), 1
    if bias is not None and (bias := jnp.asarray(bias)).dtype != q.dtype:
        bias = bias.astype(jnp.promote_types(q.dtype, np.float32))
    window: Any = (local_window_size,) * 2 if is_integer(local_window_size) else local_window_size
    queries, keys = _clipped(query_seq_lengths, q), _clipped(key_value_seq_lengths, k)
    # Only these can hide all the keys from a query.
    may_hide_all = any(each is not None for each in (bias, mask, keys, window if q.shape[1] > k.shape[1] else None))
    results = attention(
        q,
        k,
        v,
        bias=bias,
        mask=mask,
        scale=scale.item() if isinstance(scale, jax.Array | np.ndarray) else scale,
        causal=is_causal,
        align="top_left",
        window=window,
        seqlens_q=queries,
        seqlens_k=keys,
        return_lse=may_hide_all or return_residual,
    )
    if not (may_hide_all or return_residual):
        return results.reshape(*query.shape[:-1], v.shape[-1])
    out, lse = results[0], jax.lax.stop_gradient(results[1]).swapaxes(1, 2)
    if may_hide_all:
        out = _with_mean_where_hidden(out, lse, v, queries)
    out = out.reshape(*query.shape[:-1], out.shape[-1])
    if not return_residual:
        return out
    return out, jnp.maximum(lse, _MASKED_SCORE).astype(out.dtype).reshape(query.shape[:-1])


def _clipped(lengths: Any, array: jax.Array) -> Any:
    return None if lengths is None else jnp.clip(jnp.asarray(lengths), 0, array.shape[1])


def _with_mean_where_hidden(out: Any, lse: Any, v: Any, queries: Any) -> Any:
    """`jax.nn` gives hidden keys a finite score, so a query that sees none weighs all alike, unless it is padding."""
    is_hidden = jnp.isneginf(lse)
    if queries is not None:
        is_hidden &= jnp.arange(out.shape[1])[:, None] < queries[:, None, None]
    batch, _, heads, size = v.shape
    means = jnp.broadcast_to(v.mean(1)[:, None, :, None], (batch, 1, heads, out.shape[2] // heads, size))
    return jnp.where(is_hidden[..., None], means.reshape(batch, 1, *out.shape[2:]), out)
