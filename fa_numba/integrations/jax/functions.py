"""`attention` on JAX's arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from fa_numba.frontend import mods
from fa_numba.frontend.binding import HOST, Described, arguments_of, bind
from fa_numba.frontend.checks import problem_of
from fa_numba.frontend.index_checks import check_indices, limits_of
from fa_numba.frontend.options import BACKWARD_OPTIONS, MODS, SETTINGS, Options, unknown_option
from fa_numba.frontend.setting_checks import is_integer, seed_bits
from fa_numba.integrations.batching import Arrays, Settings
from fa_numba.integrations.jax import autodiff
from fa_numba.integrations.jax.passes import described
from fa_numba.tracing.recording import NUMBERS


class JaxOptions(Options, total=False):
    deterministic: bool


_OPTIONS = JaxOptions.__optional_keys__
_HINTS = ("max_seqlen_q", "max_seqlen_k")  # on which no plan depends


def attention(q: Any, k: Any, v: Any, **options: Unpack[JaxOptions]) -> Any:
    """`fa_numba.attention` on JAX's arrays, with the same options. Returns `out`, or `(out, lse)`.

    Gradients reach q, k, v, `bias`, `sinks` and the arrays that `score_mod` reads, from the output and from the LSE.
    All but the last have forward-mode and second derivatives too.
    Dropout's `seed` may be a JAX key. With `deterministic=True`, the backward pass gives the same bits on every run.
    """
    if not _OPTIONS.issuperset(options):
        raise _unknown(options)
    results = autodiff.attend(*arrays_and_settings(q, k, v, options))
    return (results["out"], results["lse"]) if "lse" in results else results["out"]


def arrays_and_settings(q: Any, k: Any, v: Any, options: Mapping[str, Any]) -> tuple[Arrays, Settings]:
    """Checks a call, and sorts its arguments into what may be traced and what is static."""
    given = _with_flat_mods(_with_seed({name: value for name, value in options.items() if value is not None}), q)
    call = bind({"q": q, "k": k, "v": v}, given, describe, has_flat_mods=True)
    arguments = arguments_of(call.kind, call.numbers, HOST)
    if limits := limits_of(problem_of(arguments)[0], arguments):
        check_indices(replace(call, arrays={}), *limits)  # those that came as lists or NumPy arrays
    settings = {name: value for name, value in arguments.items() if name not in call.arrays and name not in _HINTS}
    arrays = {name: jnp.asarray(array) for name, array in call.arrays.items()}
    if not settings.get("dropout_p"):
        arrays.pop("seed", None)
    return arrays, settings


def _unknown(options: Mapping[str, Any]) -> TypeError:
    name = next(name for name in options if name not in _OPTIONS)
    if name in BACKWARD_OPTIONS:
        return TypeError(f"attention() has no option {name!r}; JAX finds which gradients are needed")
    return unknown_option("attention", options, _OPTIONS)


def describe(name: str, value: Any) -> Described:
    """Leaves what is not a JAX array to `bind`, which reads it as host data."""
    if isinstance(value, jax.Array):
        if jnp.issubdtype(value.dtype, jax.dtypes.extended):
            raise TypeError(f"{name} must be an array of numbers, not of {value.dtype}")
        return described(name, value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        value = value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
    return None, value, None, None


def _with_seed(options: dict[str, Any]) -> dict[str, Any]:
    """Turns a key or a 64-bit integer into two uint32, the low one first."""
    seed = options.get("seed")
    if seed is None:
        if SETTINGS["dropout_p"]("dropout_p", options.get("dropout_p", 0)):
            raise ValueError("dropout_p needs a seed: pass seed=<a key from jax.random>, or an integer")
        return options
    if isinstance(seed, np.ndarray | list) and np.size(seed) == 1:  # JAX would narrow it
        seed = np.asarray(seed).item()
    if is_integer(seed):
        return options | {"seed": jnp.asarray(np.array([seed_bits(int(seed))], "<u8").view(np.uint32))}
    if not isinstance(seed, jax.Array | np.ndarray):
        raise TypeError(f"seed must be a key from jax.random or an integer, not {seed!r:.60}")
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        if seed.shape:
            raise ValueError(f"seed holds keys of shape {seed.shape}; pass one key, or map over them with jax.vmap")
    elif seed.dtype != np.uint32 or seed.size == 1 or seed.ndim != 1:  # nor is it a key from `jax.random.PRNGKey`
        return options
    return options | {"seed": jax.random.bits(seed, (2,), np.uint32)}


def _with_flat_mods(options: dict[str, Any], q: Any) -> dict[str, Any]:
    """Traces the functions, and gives each of the `mod_args` that they read its `argument_name`."""
    if MODS.isdisjoint(options):
        return options
    arrays = options.get("mod_args", {})
    if isinstance(arrays, Mapping):
        arrays = {name: _as_argument(name, value) for name, value in arrays.items()}
        options = options | {"mod_args": {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}}
    options = mods.traced(options, q)
    sloped = options["score_mod"].arguments if "score_mod" in options else ()  # a mask has no slope
    read = {
        name: arrays[name] if name in sloped else jax.lax.stop_gradient(arrays[name])
        for name in options.pop("mod_args")
    }
    return options | {mods.argument_name(name): array for name, array in read.items()}


def _as_argument(name: str, value: Any) -> jax.Array:
    """A number becomes an array too, so that a new value compiles nothing."""
    if not isinstance(value, (jax.Array, np.ndarray, list, tuple, *NUMBERS)):
        raise TypeError(f"{mods.argument_name(name)} must be an array or a number, not {type(value).__name__}")
    return jnp.asarray(value)
