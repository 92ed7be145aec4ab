"""`merge_attention` in JAX's own operations, which it can differentiate, map, shard and fuse with their neighbours."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fa_numba.frontend import planners, plans
from fa_numba.frontend.binding import HOST, arguments_of, bind
from fa_numba.frontend.layouts import Layout, layout_of
from fa_numba.frontend.results import named_parts
from fa_numba.integrations.jax.functions import describe


def merge_attention(outs: Sequence[Any], lses: Sequence[Any], *, layout: str | None = None) -> tuple[Any, Any]:
    """`fa_numba.merge_attention` on JAX's arrays. Gradients reach every part's output and LSE."""
    call = bind(named_parts(outs, lses), {"layout": layout}, describe)
    plans.plan_for(planners.merge, call)  # for its checks
    return _merged(outs, lses, layout_of(arguments_of(call.kind, call.numbers, HOST)["outs[0]"], layout))


@functools.partial(jax.jit, static_argnums=2)
def _merged(outs: Sequence[Any], lses: Sequence[Any], layout: Layout) -> tuple[Any, Any]:
    def for_features(rows: Any) -> Any:
        return rows.transpose(*map(layout.of_lse.axes.index, layout.axes[:-1]))[..., None]

    logs = jnp.stack(lses)
    is_empty = logs < jnp.finfo(logs.dtype).min  # `jax.debug_infs` would report a constant -inf
    has_no_keys = is_empty.all(0)
    logs = jnp.where(has_no_keys[None], 0, logs)  # or the gradients would be NaN
    greatest = jax.lax.stop_gradient(logs).max(0)
    weights = jnp.exp(logs - greatest[None])
    total = weights.sum(0)
    weighted = (  # an empty part is left out and not weighted by zero, as it may hold NaN
        jnp.where(for_features(empty), 0, out).astype(logs.dtype) * for_features(weight / total)
        for out, empty, weight in zip(outs, is_empty, weights, strict=True)
    )
    merged = functools.reduce(operator.add, weighted).astype(outs[0].dtype)
    return merged, jnp.where(has_no_keys, jax.lax.stop_gradient(lses[0]), greatest + jnp.log(total))
