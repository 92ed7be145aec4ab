"""An `attention_fn` for Flax's modules. This file needs no Flax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from fa_numba.algorithm.params import SHARED_DROPOUT
from fa_numba.integrations.jax import finite_masking


def flax_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    promote_dtype: Callable[..., Any] | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: None = None,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
) -> Any:
    """`dot_product_attention` of `flax.linen` and of `flax.nnx`, with the arguments of both. `precision` is unused.

    Linen leaves out any argument that the function does not name, so those that must be refused are named too.
    """
    if module is not None:
        raise ValueError("sow_weights needs the attention weights, which are never stored; use Flax's own attention_fn")
    if any(each is not None for each in (einsum_dot_general, qk_attn_weights_einsum, attn_weights_value_einsum)):
        raise ValueError("flax_attention cannot run a custom einsum or dot_general; use Flax's own attention_fn")
    q, k, v = promote_dtype((query, key, value), dtype=dtype) if promote_dtype else _promoted(query, key, value, dtype)
    batch = q.shape[:-3]
    if min(q.ndim, k.ndim, v.ndim) < 3 or not batch == k.shape[:-3] == v.shape[:-3]:
        shapes = f"{q.shape}, {k.shape} and {v.shape}"
        raise ValueError(f"query, key and value must be (the same batch axes, tokens, heads, head size), not {shapes}")
    options = {
        "bias": _with_one_batch_axis("bias", bias, batch),
        "mask": None if mask is None else _with_one_batch_axis("mask", mask, batch).astype(bool),
        "causal": bool(is_causal),
    }
    if dropout_rate and not deterministic:
        if dropout_rng is None:
            raise ValueError("dropout_rate needs a dropout_rng, or deterministic=True")
        options |= {"dropout_p": dropout_rate, "seed": dropout_rng}
        if broadcast_dropout:
            options["dropout_origin"] = jnp.full(2, SHARED_DROPOUT, np.uint32)
    q, k, v = (x.reshape(math.prod(batch), *x.shape[-3:]) for x in (q, k, v))
    out, _ = finite_masking.attend(q, k, v, options)
    out = out.reshape(*batch, *out.shape[1:])
    return out.astype(jnp.promote_types(out.dtype, np.float32)) if force_fp32_for_softmax else out


def _promoted(query: Any, key: Any, value: Any, dtype: Any) -> list[Any]:
    dtype = jnp.result_type(query, key, value, float) if dtype is None else dtype
    return [jnp.asarray(each, dtype) for each in (query, key, value)]


def _with_one_batch_axis(name: str, array: Any, batch: tuple[int, ...]) -> Any:
    """A bias or a mask as four axes. One that the whole batch shares stays shared."""
    if array is None:
        return None
    array = jnp.asarray(array)
    own = array.shape[:-3]
    if len(own) > len(batch) or any(
        extent not in (1, full) for extent, full in zip(own[::-1], batch[::-1], strict=False)
    ):
        raise ValueError(f"{name} has shape {array.shape}; it must broadcast to {batch} + (heads, queries, keys)")
    if math.prod(own) == 1:
        return array.reshape(array.shape[-3:])
    return jnp.broadcast_to(array, batch + array.shape[-3:]).reshape(math.prod(batch), *array.shape[-3:])
