"""The keyword options, and the checks that need no other argument."""

from __future__ import annotations

import difflib
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

import numpy as np

from fa_numba.block_mask import BlockMask
from fa_numba.frontend.dispatch import BACKENDS
from fa_numba.frontend.layouts import LAYOUTS
from fa_numba.problem import MAX_SPLITS


class _CommonOptions(TypedDict, total=False):
    layout: str | None
    scale: float | None
    causal: bool
    window: tuple[int | None, int | None] | None
    softcap: float | None
    alibi_slopes: Any
    sinks: Any
    cu_seqlens_q: Any
    max_seqlen_q: int | None
    return_lse: bool
    backend: str | None


class Options(_CommonOptions, total=False):
    """`attention` says what each means. None always stands for the default."""

    align: str
    bias: Any
    mask: Any
    block_mask: BlockMask | None
    dropout_p: float
    seed: Any
    cu_seqlens_k: Any
    max_seqlen_k: int | None
    seqlens_q: Any
    seqlens_k: Any


class CacheOptions(_CommonOptions, total=False):
    cache_seqlens: Any
    k: Any
    v: Any
    page_table: Any
    cache_batch_idx: Any
    cache_leftpad: Any
    rotary_cos: Any
    rotary_sin: Any
    rotary_interleaved: bool
    num_splits: int | None


class BackwardOptions(Options, total=False):
    deterministic: bool
    bias_grad: bool


FORWARD_OPTIONS = Options.__optional_keys__
BACKWARD_OPTIONS = BackwardOptions.__optional_keys__
CACHE_OPTIONS = CacheOptions.__optional_keys__
_BOOLEAN = (bool, np.bool_)
_INTEGER = (int, np.integer)
_REAL = (float, int, np.floating, np.integer)

# What PyTorch and flash-attn call our options, where the spelling is too far off to guess.
_OTHER_NAMES = {"softmax_scale": "scale", "sm_scale": "scale", "attn_mask": "mask", "return_attn_probs": "return_lse"}
_OTHER_NAMES |= {"block_table": "page_table", "return_softmax_lse": "return_lse"}


def unknown_option(function: str, given: Iterable[str], known: frozenset[str]) -> TypeError:
    name = next(name for name in given if name not in known)
    if name in FORWARD_OPTIONS:
        remedy = "attention() has, but a KV cache takes no dropout, bias, masks, top-left alignment or other lengths"
    elif name in CACHE_OPTIONS:
        remedy = "it belongs to attention_with_kvcache"
    elif name in BACKWARD_OPTIONS or name == "dlse":
        remedy = "it belongs to the backward pass"
    elif close := difflib.get_close_matches(_OTHER_NAMES.get(name, name), known, 1):
        remedy = f"did you mean {close[0]!r}?"
    else:
        remedy = f"it takes {', '.join(sorted(known))}"
    return TypeError(f"{function}() has no option {name!r}; {remedy}")


def is_integer(value: Any) -> bool:
    return isinstance(value, _INTEGER) and not isinstance(value, bool)


def seed_bits(seed: int) -> int:
    """A negative seed means what it does in an int64 array."""
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed must fit 64 bits, and {seed} does not")
    return seed % 2**64


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, _BOOLEAN):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _finite(name: str, value: Any) -> float:
    if not isinstance(value, _REAL) or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python or NumPy number, not {value!r}")
    if abs(value) > sys.float_info.max if isinstance(value, int) else not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def _softcap(name: str, value: Any) -> float:
    if (cap := _finite(name, value)) <= 0:
        raise ValueError(f"{name} must be positive, or None for no cap, not {value}")
    return cap


def _rate(name: str, value: Any) -> float:
    if not 0 <= (rate := _finite(name, value)) < 1:
        raise ValueError(f"{name} must be at least 0 and under 1, not {value}")
    return rate


def _window(name: str, value: Any) -> tuple[int | None, int | None]:
    match value:
        case (left, right) if (left is None or is_integer(left)) and (right is None or is_integer(right)):
            if (left or 0) < 0 or (right or 0) < 0:
                raise ValueError(f"{name} has a negative side in {value!r}; use None to leave a side open")
            return left, right
    raise TypeError(f"{name} must be a pair (left, right), each an integer or None, not {value!r}")


def _length_hint(name: str, value: Any) -> bool:
    """Work is divided on the device, so a plan notes only that the hint came, and serves any value of it."""
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer or None, not {value!r}")
    if value < 0:
        raise ValueError(f"{name} must be 0 or more, not {value}")
    return True


def _splits(name: str, value: Any) -> int | None:
    """0 is flash-attn's word for None."""
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer or None, not {value!r}")
    if not 0 <= value <= MAX_SPLITS:
        raise ValueError(f"{name} must be from 1 to {MAX_SPLITS}, or None to leave the choice open, not {value}")
    return int(value) or None


def _one_of(*choices: str) -> Callable[[str, Any], str]:
    def check(name: str, value: Any) -> str:
        if isinstance(value, str) and value in choices:
            return value
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")

    return check


# The options that are not arrays. Each check returns a hashable value, and values that compare equal mean the same.
SETTINGS: dict[str, Callable[[str, Any], Any]] = {
    "layout": _one_of(*LAYOUTS),
    "scale": _finite,
    "causal": _flag,
    "align": _one_of("bottom_right", "top_left"),
    "window": _window,
    "softcap": _softcap,
    "dropout_p": _rate,
    "max_seqlen_q": _length_hint,
    "max_seqlen_k": _length_hint,
    "return_lse": _flag,
    "backend": _one_of(*BACKENDS),
    "deterministic": _flag,
    "bias_grad": _flag,
    "rotary_interleaved": _flag,
    "num_splits": _splits,
}
