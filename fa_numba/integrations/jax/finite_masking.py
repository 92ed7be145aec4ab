"""Attention as JAX and Flax define it, where whatever hides a key only gives it a very low, finite score.

That differs from `attention` only for a query whose keys are all hidden, as on padding:

| Hidden by | The query gets |
|---|---|
| A bias | The mean over the keys that the masks leave and whose bias is greatest. The bias rounds their scores away. |
| The masks | The mean over all keys |
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fa_numba.frontend.mods import score_dtype
from fa_numba.integrations.batching import Arrays
from fa_numba.integrations.jax import autodiff
from fa_numba.integrations.jax.functions import arrays_and_settings
from fa_numba.integrations.jax.passes import FrozenSettings, frozen
from fa_numba.problem import sum_dtype_of
from fa_numba.tracing.tracer import trace

_MASKED_SCORE = -0.7 * float(np.finfo(np.float32).max)  # as in `jax.nn`
_HIDING, _HIDING_IN_FLOAT16 = -(2.0**26), -(2.0**15)  # biases. Only the first is large enough to round scores away
_SHIFT, _GAIN = 4096.0, 2.0**60  # these take a bias from `_near_zero` to a positive one that does the same


def attend(q: Any, k: Any, v: Any, options: Mapping[str, Any], *, return_lse: bool = False) -> tuple[Any, Any]:
    """Takes `attention`'s options, aligned top-left. Returns the output, and on request the LSE as `(B, Nq, H)`."""
    bias, hiding = options.get("bias"), _HIDING
    if bias is not None:
        bias = jnp.asarray(bias)
        hiding = _HIDING_IN_FLOAT16 if bias.dtype == np.float16 else hiding
        bias = bias if bias.dtype == q.dtype else bias.astype(sum_dtype_of(q.dtype))
    masks = ("mask", "mask_mod", "seqlens_k", *["window"] * (q.shape[1] > k.shape[1]))
    may_be_empty = any(options.get(name) is not None for name in masks)
    return_lse = return_lse or may_be_empty or bias is not None
    arrays, settings = arrays_and_settings(
        q, k, v, {**options, "bias": bias, "align": "top_left", "return_lse": return_lse}
    )
    if not return_lse:
        return autodiff.attend(arrays, settings)["out"], None
    out, lse = _out_and_lse(arrays, settings)
    if bias is not None and out.size and k.size:
        out, lse = _with_rows_that_the_bias_hides(out, lse, arrays, frozen(settings), hiding)
    if may_be_empty and k.size:
        is_empty = (lse == np.finfo(lse.dtype).min) & _is_query(arrays)
        out = jnp.where(is_empty[..., None], _mean_for_each_head(v, out.shape[2]), out)
    return out, jnp.maximum(lse, _MASKED_SCORE)


def _out_and_lse(arrays: Arrays, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    results = autodiff.attend(arrays, dict(settings), finite_lse=True)
    return results["out"], results["lse"].swapaxes(1, 2)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _with_rows_that_the_bias_hides(
    out: Any, lse: Any, arrays: Arrays, settings: FrozenSettings, hiding: float
) -> tuple[Any, Any]:
    """Attends again for those rows, if there are any, with their bias brought near zero."""
    is_hidden = (lse < hiding) & _is_query(arrays)

    @jax.checkpoint  # or a call with no such row would still have to fill the residuals
    def again(out: Any, lse: Any, arrays: Arrays) -> tuple[Any, Any]:
        q, bias = arrays["q"], jnp.expand_dims(arrays["bias"], range(4 - arrays["bias"].ndim))
        near_zero, greatest = _near_zero(jax.lax.stop_gradient(bias).astype(sum_dtype_of(q.dtype)), hiding)
        options = dict(settings)
        if hiding == _HIDING:
            near_zero = jnp.where(near_zero > -_SHIFT, (jnp.maximum(near_zero, -_SHIFT) + _SHIFT) * _GAIN, near_zero)
            options["score_mod"] = trace("score_mod", _bias_alone, {}, score=score_dtype(q))
        changed = {
            "bias": _differentiated_as(near_zero, bias),
            "seqlens_q": jnp.where(is_hidden, _positions(q) + 1, 0).max((1, 2)),  # so left padding costs little
        }
        new_out, new_lse = _out_and_lse(arrays | changed, options)
        has_keys = is_hidden & (new_lse > np.finfo(lse.dtype).min)
        new_lse = jnp.where(has_keys, new_lse, 0) + greatest.swapaxes(1, 2)
        return jnp.where(has_keys[..., None], new_out, out), jnp.where(has_keys, new_lse, lse)

    return jax.lax.cond(is_hidden.any(), again, lambda out, lse, _: (out, lse), out, lse, arrays)


def _near_zero(bias: Any, hiding: float) -> tuple[Any, Any]:
    """A bias whose hiding values keep their order but are small, and the greatest of them in each row.

    No hidden row sees the other values, so they mask, which lets the kernels skip their tiles.
    """
    hides = bias < hiding / 2
    bias = jnp.where(hides, jnp.maximum(bias, _MASKED_SCORE), _MASKED_SCORE)
    greatest = bias.max(-1, keepdims=True)
    return jnp.where(hides, -32 * jnp.log1p(greatest - bias), _MASKED_SCORE), greatest[..., 0]


def _bias_alone(score: Any, b: Any, h: Any, p: Any, j: Any) -> Any:
    """Brings the bias back near zero. Its slope is one, as JAX differentiates scores that are rounded away."""
    whole = np.round(score)
    return whole * (1 / _GAIN) - _SHIFT + (score - whole)


@jax.custom_jvp
def _differentiated_as(value: Any, source: Any) -> Any:
    """`value`, with the derivatives of `source`."""
    return value


@_differentiated_as.defjvp
def _tangent(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return _differentiated_as(*primals), tangents[1].astype(primals[0].dtype)


def _mean_for_each_head(v: Any, heads: int) -> Any:
    batch, _, key_heads, size = v.shape
    means = jnp.broadcast_to(v.mean(1)[:, None, :, None], (batch, 1, key_heads, heads // key_heads, size))
    return means.reshape(batch, 1, heads, size)


def _is_query(arrays: Arrays) -> Any:
    """False past a sequence's length, where the output stays zero. It broadcasts to `(B, Nq, H)`."""
    return _positions(arrays["q"]) < arrays["seqlens_q"][:, None, None] if "seqlens_q" in arrays else True


def _positions(q: Any) -> Any:
    return jnp.arange(q.shape[1], dtype=np.int32)[None, :, None]
