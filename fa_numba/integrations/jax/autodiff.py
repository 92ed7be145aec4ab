"""The derivative of attention."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from fa_numba.frontend.mods import argument_name
from fa_numba.integrations.batching import Arrays, Settings
from fa_numba.integrations.jax import primitive
from fa_numba.integrations.jax.passes import FrozenSettings, frozen, shape_of


def attend(arrays: Arrays, settings: Settings, *, finite_lse: bool = False) -> Arrays:
    """Runs a forward pass that can be differentiated. Returns "out", and "lse" if the settings ask for it.

    With `finite_lse`, an empty row's is the dtype's lowest, and -inf is never made.
    """
    # Under `shard_map`, JAX then sums the gradient of an array that the devices share.
    varying = {name: jax.typeof(array).manual_axis_type.varying for name, array in arrays.items()}
    everywhere = frozenset().union(*varying.values())
    for name, own in varying.items():
        if missing := everywhere - own:
            arrays = arrays | {name: jax.lax.pcast(arrays[name], tuple(sorted(missing, key=str)), to="varying")}
    return _attend(arrays, frozen(settings), finite_lse)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Learned:
    """The names of the arrays that need a gradient."""

    names: frozenset[str]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _attend(arrays: Arrays, settings: FrozenSettings, finite_lse: bool) -> Arrays:
    return _returned(primitive.run(arrays, dict(settings)), settings, finite_lse)


def _returned(results: Arrays, settings: FrozenSettings, finite_lse: bool) -> Arrays:
    if not dict(settings).get("return_lse"):
        return {"out": results["out"]}
    bits, dtype = results["lse"], shape_of("lse", results["lse"]).dtype
    if finite_lse:
        empty, lowest = np.array([-np.inf, np.finfo(dtype).min], dtype).view(bits.dtype)
        bits = jnp.where(bits == empty, lowest, bits)
    return {"out": results["out"], "lse": jax.lax.bitcast_convert_type(bits, dtype)}


def _forward(primals: Arrays, settings: FrozenSettings, finite_lse: bool) -> tuple[Arrays, tuple[Arrays, _Learned]]:
    learned = frozenset(name for name, primal in primals.items() if primal.perturbed)
    if "alibi_slopes" in learned:
        raise ValueError(
            "alibi_slopes needs a gradient, which attention lacks; apply jax.lax.stop_gradient to it, or learn it in a "
            "score_mod"
        )
    arrays = {name: primal.value for name, primal in primals.items()}
    results = primitive.run(arrays, dict(settings, return_lse=True))
    return _returned(results, settings, finite_lse), (arrays | results, _Learned(learned))


def _backward(
    frozen_settings: FrozenSettings, _: bool, saved: tuple[Arrays, _Learned], cotangents: Arrays
) -> tuple[Arrays]:
    (arrays, learned), settings = saved, dict(frozen_settings)
    given = {f"d{name}": each for name, each in cotangents.items() if not isinstance(each, SymbolicZero)}
    if "dout" not in given:
        given["dout"] = jnp.zeros_like(arrays["out"])
    settings["bias_grad"] = "bias" in learned.names
    read = settings["score_mod"].arguments if "score_mod" in settings else ()
    if mod_grads := tuple(name for name in read if argument_name(name) in learned.names):
        settings["mod_grads"] = mod_grads
    gradients: dict[str, Any] = primitive.run(arrays | given, settings)
    return ({name: gradients.get(f"d{name}") for name in arrays if name not in ("out", "lse")},)


_attend.defvjp(_forward, _backward, symbolic_zeros=True)
