"""`jax.nn.dot_product_attention` on our kernels."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fa_numba.frontend.setting_checks import is_integer
from fa_numba.integrations.jax import finite_masking
from fa_numba.problem import sum_dtype_of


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
        wide = sum_dtype_of(q.dtype)
        q, scale = (q.astype(wide) * scale.astype(wide).reshape(())).astype(q.dtype), 1
    options = {
        "bias": bias,
        "mask": mask,
        "scale": scale.item() if isinstance(scale, jax.Array | np.ndarray) else scale,
        "causal": bool(is_causal),
        "seqlens_q": _clipped(query_seq_lengths, q),
        "seqlens_k": _clipped(key_value_seq_lengths, k),
    }
    if local_window_size is not None:
        options |= _window_options(local_window_size, q.shape[1] + k.shape[1])
    out, lse = finite_masking.attend(q, k, v, options, return_lse=return_residual)
    out = out.reshape(*query.shape[:-1], out.shape[-1])
    return (out, lse.astype(out.dtype).reshape(query.shape[:-1])) if return_residual else out


def _clipped(lengths: Any, array: jax.Array) -> Any:
    return None if lengths is None else jnp.clip(jnp.asarray(lengths), 0, array.shape[1])


def _window_options(size: Any, widest: int) -> dict[str, Any]:
    """`window` takes sides that are known and not negative. JAX takes any two numbers, so the others become a mask."""
    sides = [size] * 2 if jnp.isscalar(size) else [widest if side is None else side for side in size]
    if len(sides) != 2 or any(np.ndim(side) for side in sides):
        raise ValueError(f"local_window_size must be a number or a pair of numbers, not {size!r}")
    left, right = (_whole(side, widest) for side in sides)
    if all(is_integer(side) and side >= 0 for side in (left, right)):
        return {"window": (left, right)}
    return {"mask_mod": _is_in_window, "mod_args": {"left": jnp.int32(left), "right": jnp.int32(right)}}


def _whole(side: Any, widest: int) -> Any:
    """The integer that has the same effect on distances of up to `widest`."""
    if not isinstance(side, jax.Array):
        return math.floor(max(-widest, min(np.asarray(side).item(), widest)))
    if jnp.issubdtype(side.dtype, np.floating):
        return jnp.floor(jnp.clip(side.astype(sum_dtype_of(side.dtype)), -widest, widest))
    limits = jnp.iinfo(side.dtype)
    return jnp.clip(side, max(-widest, limits.min), min(widest, limits.max))


def _is_in_window(b: Any, h: Any, p: Any, j: Any, left: Any, right: Any) -> Any:
    return (p - left <= j) & (j <= p + right)
