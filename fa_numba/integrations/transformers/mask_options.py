"""Translates the mask that a model asks for into attention's options."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

from fa_numba.tracing.tracer import trace

MaskRequest = dict[str, Any]  # the arguments of Transformers' `sdpa_mask`; its `attention_mask` marks the real tokens

_PACKED_TERMS = ["causal_mask_function", "packed_sequence_mask_function"]


class MaskOptions(NamedTuple):
    keywords: dict[str, Any]  # for `attention`
    keys_in_use: int | None = None  # no query sees a later key, as in the empty part of a static cache
    depends_on_positions_only: bool = False  # whether the `mask_mod` can be applied to each packed sequence alone


def options_for(request: MaskRequest) -> MaskOptions | None:
    """Returns the options that mean the same as the requested mask, or None if it needs a matrix."""
    window = _window(request)
    options = _packed(request) if window is None else _aligned(request, window)
    return options if options is not None else _as_mask_mod(request)


def uses_interface(config: Any) -> bool:
    """False for the configuration of a model that computes attention itself, and so never calls ours."""
    modeling = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    return config is None or modeling is None or hasattr(modeling, "ALL_ATTENTION_FUNCTIONS")


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether the host may read a tensor's values, which it may not while compiling or capturing a CUDA graph."""
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def offsets_of(sequence_ids: torch.Tensor) -> torch.Tensor:
    """Returns where each sequence starts in the flattened batch, and where the last one ends."""
    starts = sequence_ids.diff(dim=1, prepend=sequence_ids[:, :1] - 1).flatten().nonzero()[:, 0]
    return torch.nn.functional.pad(starts, (0, 1), value=sequence_ids.numel()).int()


def _window(request: MaskRequest) -> dict[str, Any] | None:
    """Returns `causal` and `window` for a plain causal or bidirectional mask, and None for any other.

    Transformers sets an `allow_is_*_skip` flag only for those two masks. `local_size` is a window or a chunk size.
    """
    size = request.get("local_size")
    if request.get("allow_is_bidirectional_skip"):
        return {} if size is None else {"window": (size, size)}
    if not request.get("allow_is_causal_skip"):
        return None
    if size is None:
        return {"causal": True}
    is_chunked = size == getattr(request.get("config"), "attention_chunk_size", None)
    return None if is_chunked else {"causal": True, "window": (size - 1, 0)}


def _aligned(request: MaskRequest, window: dict[str, Any]) -> MaskOptions | None:
    """Adds the alignment and the padding. Returns None if neither alignment puts the queries at their positions."""
    n_q, n_k, q_offset, kv_offset = (request[name] for name in ("q_length", "kv_length", "q_offset", "kv_offset"))
    if isinstance(q_offset, torch.Tensor):  # as a static cache keeps it
        if not is_readable(q_offset):
            return None
        q_offset = int(q_offset)
    real = masking_utils.prepare_padding_mask(request["attention_mask"], n_k, kv_offset)
    first_query, keys_in_use = q_offset - kv_offset, None
    if window.get("causal") and 0 <= first_query < n_k - n_q:
        n_k = keys_in_use = first_query + n_q
    is_top_left = not window or first_query == 0
    if not is_top_left and first_query + n_q != n_k:
        return None
    keywords = window | ({"align": "top_left"} if is_top_left else {})
    if real is not None:
        keywords |= _padding(real[:, kv_offset : kv_offset + n_k], is_top_left)
    return MaskOptions(keywords, keys_in_use)


def _padding(real: torch.Tensor, is_top_left: bool) -> dict[str, Any]:
    """Returns the cheapest option that hides the padding.

    Lengths let the kernels skip it, but under bottom-right alignment they would also move the diagonal.
    """
    if is_readable(real):
        if real.all():
            return {}
        if is_top_left and (real[:, 1:] <= real[:, :-1]).all():
            return {"seqlens_k": real.sum(1, dtype=torch.int32)}
    return {"mask": real[:, None, None]}


def _packed(request: MaskRequest) -> MaskOptions | None:
    """Returns the offsets of packed causal sequences, or None if the mask is anything else.

    Transformers finds such sequences in `position_ids`, and passes them only inside the mask function's closure.
    """
    if torch.compiler.is_compiling() or "mask_function" not in request or request["attention_mask"] is not None:
        return None
    terms = list(_terms(request["mask_function"]))
    names = sorted(name for name, _ in terms)
    if names not in (_PACKED_TERMS, [*_PACKED_TERMS, "sliding_window_overlay"]):
        return None
    captured = {name: value for _, variables in terms for name, value in variables.items()}
    sequence_ids, size = captured.get("packed_sequence_mask"), captured.get("sliding_window")
    if sequence_ids is None or not is_readable(sequence_ids) or (size is None) != (names == _PACKED_TERMS):
        return None
    if not request["q_length"] == request["kv_length"] == sequence_ids.shape[1]:
        return None
    offsets = offsets_of(sequence_ids)
    window = None if size is None else (size - 1, 0)
    return MaskOptions({"causal": True, "window": window, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets})


def _as_mask_mod(request: MaskRequest) -> MaskOptions | None:
    """Returns Transformers' own mask function as a `mask_mod`, or None where a matrix is the better choice."""
    function, is_compiling = request.get("mask_function"), torch.compiler.is_compiling()
    if function is None or request["q_length"] == 1 or not uses_interface(request.get("config")):
        return None  # the matrix of a single query is small
    is_plain = function in (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function)
    if is_plain and _window(request) is None:
        return None  # the model has asked for a matrix
    # The compiler cannot try a function and go back. A model's own may be untraceable, and a two-sided window's is.
    has_two_sides = request.get("local_size") is not None and "allow_is_bidirectional_skip" in request
    if is_compiling and (request.get("use_vmap") or has_two_sides):
        return None
    real = masking_utils.prepare_padding_mask(request["attention_mask"], request["kv_length"], request["kv_offset"])
    is_chunked = bool(request.get("allow_is_causal_skip")) and _window(request) is None
    keywords: dict[str, Any] = {"align": "top_left"}
    if real is not None and is_chunked:
        keywords |= _padding(real[:, request["kv_offset"] :][:, : request["kv_length"]], is_top_left=True)
    elif real is not None:
        function = masking_utils.and_masks(function, masking_utils.padding_mask_function(real))

    def mask_mod(b: Any, h: Any, p: Any, j: Any, q_offset: Any = 0, kv_offset: Any = 0) -> Any:
        return function(b, h, p + q_offset, j + kv_offset)

    # As arguments, new offsets compile no new kernel.
    offsets = {name: request[name] for name in ("q_offset", "kv_offset")}
    offsets = {name: offset for name, offset in offsets.items() if isinstance(offset, torch.Tensor) or offset}
    if not is_compiling:
        try:
            trace("mask_mod", mask_mod, offsets, captured={})
        except (TypeError, RuntimeError):
            return None
    return MaskOptions(keywords | {"mask_mod": mask_mod, "mod_args": offsets}, None, is_chunked)


def _terms(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """Yields each condition that a mask function joins with `and`: its name in Transformers, and its closure."""
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        yield "unknown", {}
        return
    name, captured = function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals
    if name == "and_masks" and "mask_functions" in captured:
        for term in captured["mask_functions"]:
            yield from _terms(term)
    elif name == "remap_positions_for_packed_sequence" and "mask_function" in captured:
        yield from _terms(captured["mask_function"])  # a window depends only on differences of positions
    else:
        yield name, captured
