"""The passes as custom operators, which is how the compiler, export and dispatch modes see them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fa_numba.binding import CACHE_INDICES, LENGTHS
from fa_numba.integrations.torch import autograd, passes
from fa_numba.integrations.torch.passes import Settings, Tensors
from fa_numba.layouts import layout_of
from fa_numba.runtime.tensor import Tensor

_OPTIONAL = ("bias", "sinks", "alibi_slopes", "mask", "block_mask", "seed", *LENGTHS)
_FORWARD_TENSORS = ("q", "k", "v", *_OPTIONAL)
_BACKWARD_TENSORS = ("dout", "out", "lse", *_FORWARD_TENSORS, "dlse")
_CACHES = ("k_cache", "v_cache")
_NEW_TOKENS = ("k", "v", "rotary_cos", "rotary_sin")
_DECODE_TENSORS = ("q", *_CACHES, *_NEW_TOKENS, *CACHE_INDICES, "cu_seqlens_q", "alibi_slopes", "sinks")
_SCORE_SETTINGS = "str layout, float scale, bool causal, SymInt left, SymInt right, float softcap, str backend"
_SETTINGS = f"{_SCORE_SETTINGS}, str align, float dropout_p, int[] block_size, bool deterministic"
_DECODE_SETTINGS = f"{_SCORE_SETTINGS}, SymInt fill, bool rotary_interleaved, int num_splits"


def attention(tensors: Tensors, settings: Settings) -> tuple[torch.Tensor, torch.Tensor]:
    return _forward(*[tensors.get(name) for name in _FORWARD_TENSORS], **_keywords(settings))


def attention_with_kvcache(tensors: Tensors, settings: Settings) -> tuple[torch.Tensor, torch.Tensor]:
    keywords = _keywords(settings)
    keywords["fill"] = keywords.pop("cache_seqlens", None)  # one name cannot be both a tensor and an integer
    return _decode(*[tensors.get(name) for name in _DECODE_TENSORS], **keywords)


def _attention_backward(tensors: Tensors, settings: Settings) -> Tensors:
    found = _backward(*map(tensors.get, _BACKWARD_TENSORS), **_keywords(settings))
    return dict(zip(passes.differentiated(tensors, settings), found, strict=True))


def _keywords(settings: Settings) -> Settings:
    """A schema has no type for a pair of optional integers, nor a use for the hints at the longest sequence."""
    keywords = {name: value for name, value in settings.items() if name not in ("max_seqlen_q", "max_seqlen_k")}
    if "window" in keywords:
        keywords["left"], keywords["right"] = keywords.pop("window")
    return keywords


def _call(names: Sequence[str], arguments: Sequence[Any], keywords: Settings) -> tuple[Tensors, Settings]:
    """The dispatcher leaves out the last arguments if they are None."""
    tensors = {name: tensor for name, tensor in zip(names, arguments, strict=False) if tensor is not None}
    settings = {name: value for name, value in keywords.items() if value is not None}
    settings["window"] = settings.pop("left", None), settings.pop("right", None)
    return tensors, settings


def _schema(tensors: Sequence[str], required: int, settings: str, results: str) -> str:
    positional = [f"Tensor({name}!) {name}" if name in _CACHES else f"Tensor {name}" for name in tensors[:required]]
    positional += [f"Tensor? {name}=None" for name in tensors[required:]]
    keywords = [f"{setting.replace(' ', '? ')}=None" for setting in settings.split(", ")]
    return f"({', '.join([*positional, '*', *keywords])}) -> {results}"


@torch.library.custom_op(
    "fa_numba::attention", mutates_args=(), schema=_schema(_FORWARD_TENSORS, 3, _SETTINGS, "(Tensor, Tensor)")
)
def _forward(*arguments: Any, deterministic: bool | None = None, **keywords: Any) -> Any:
    return passes.forward(*_call(_FORWARD_TENSORS, arguments, {**keywords, "return_lse": True}))


@torch.library.custom_op(
    "fa_numba::attention_backward",
    mutates_args=(),
    schema=_schema(_BACKWARD_TENSORS, 6, f"{_SETTINGS}, bool bias_grad", "Tensor[]"),
)
def _backward(*arguments: Any, **keywords: Any) -> Any:
    return list(passes.backward(*_call(_BACKWARD_TENSORS, arguments, keywords)).values())


@torch.library.custom_op(
    "fa_numba::attention_with_kvcache",
    mutates_args=_CACHES,
    schema=_schema(_DECODE_TENSORS, 3, _DECODE_SETTINGS, "(Tensor, Tensor)"),
)
def _decode(*arguments: Any, fill: int | None = None, **keywords: Any) -> Any:
    return passes.decode(*_call(_DECODE_TENSORS, arguments, {**keywords, "cache_seqlens": fill, "return_lse": True}))


@_decode.register_fake
def _(*arguments: Any, **keywords: Any) -> Any:
    tensors, settings = _call(_DECODE_TENSORS, arguments, keywords)
    if "cu_seqlens_q" in tensors and tensors["q"].ndim == 3 and settings.get("layout") == "bhsd":
        del settings["layout"]  # which is then that of the caches alone
    return _empty_results(tensors, settings, tensors["v_cache"].shape[-1])


@_forward.register_fake
def _(*arguments: Any, **keywords: Any) -> Any:
    tensors, settings = _call(_FORWARD_TENSORS, arguments, keywords)
    return _empty_results(tensors, settings, tensors["v"].shape[-1])


@_backward.register_fake
def _(*arguments: Any, **keywords: Any) -> Any:
    tensors, settings = _call(_BACKWARD_TENSORS, arguments, keywords)
    inputs = [tensors[name] for name in passes.differentiated(tensors, settings)]
    return [tensors["q"].new_empty(like.shape, dtype=like.dtype) for like in inputs]


def _empty_results(tensors: Tensors, settings: Settings, d_v: int) -> tuple[torch.Tensor, torch.Tensor]:
    q = tensors["q"]
    unplaced: Any = None  # a layout depends on the shape alone
    layout = layout_of(
        Tensor("q", unplaced, tuple(q.shape), unplaced), settings.get("layout"), packed="cu_seqlens_q" in tensors
    )
    rows = [q.shape[layout.axes.index(axis)] for axis in layout.of_lse.axes]
    return q.new_empty((*q.shape[:-1], d_v)), q.new_empty(rows, dtype=torch.promote_types(q.dtype, torch.float32))


def _remember(ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Settings, output: Any) -> None:
    autograd.remember(ctx, *_call(_FORWARD_TENSORS, inputs, keyword_only_inputs), *output)


def _differentiate(context: Any, dout: torch.Tensor | None, dlse: torch.Tensor | None) -> Any:
    found = autograd.gradients(context, _attention_backward, dout, dlse)
    return tuple(map(found.get, _FORWARD_TENSORS[: len(context.needs_input_grad)]))


_forward.register_autograd(_differentiate, setup_context=_remember)
