"""What a model's layers get as their mask: a description of it, and a matrix only for a pattern that has none."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from transformers import masking_utils

_NO_MATRIX = (
    "this model computes with its attention mask, which attn_implementation='fa_numba' never builds; "
    "load it with 'sdpa' or 'eager'"
)


class Pattern:
    """A mask as attention's options. Keys from `keys_in_use` on are the empty part of a static cache.

    `generate` hands a prepared mask back to the model, which knows it by its four axes.
    """

    ndim = 4

    def __init__(self, shape: tuple[int, ...], options: dict[str, Any], keys_in_use: int | None = None):
        self.shape, self.options, self.keys_in_use = shape, options, keys_in_use

    def __getattr__(self, name: str) -> NoReturn:
        """It must have no `to`, or the hooks of a `device_map` would take it for a tensor."""
        raise AttributeError(f"{_NO_MATRIX} (it asked for .{name})")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NO_MATRIX)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __and__ = __rand__ = __or__ = __ror__ = _refuse
    __getitem__ = __invert__ = __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    __hash__ = object.__hash__


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    **request: Any,
) -> Pattern | torch.Tensor | None:
    """Transformers calls this once in a forward pass for each kind of layer. `attention_mask` marks the real tokens."""
    if isinstance(attention_mask, Pattern):
        return attention_mask
    shape, pattern = (batch_size, 1, q_length, kv_length), None
    if (options := _band(request)) is None:
        options = _packed(request) if attention_mask is None else None
        pattern = None if options is None else Pattern(shape, options)
    elif not (isinstance(q_offset, torch.Tensor) and _cannot_read(q_offset)):
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = None if real is None else real[:, kv_offset : kv_offset + kv_length]
        first = int(q_offset) if isinstance(q_offset, torch.Tensor) else q_offset
        pattern = _placed(shape, options, first - kv_offset, real)
    if pattern is not None:
        return pattern
    request = {**request, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    visible = masking_utils.sdpa_mask(
        batch_size, q_length, kv_length, q_offset, kv_offset, attention_mask=attention_mask, **request
    )
    assert visible is not None
    # Additive, as eager attention's is: a model that computes attention itself would add booleans without a word.
    dtype = request.get("dtype", torch.float32)
    return torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype).masked_fill_(visible, 0)


def _band(request: dict[str, Any]) -> dict[str, Any] | None:
    """Transformers allows a mask to be skipped only if it is plainly causal or bidirectional, but for `local_size`."""
    size = request.get("local_size")
    if request.get("allow_is_bidirectional_skip"):
        return {} if size is None else {"window": (size, size)}
    if not request.get("allow_is_causal_skip"):
        return None
    if size is None:
        return {"causal": True}
    is_chunked = size == getattr(request.get("config"), "attention_chunk_size", None)
    return None if is_chunked else {"causal": True, "window": (size - 1, 0)}


def _placed(shape: tuple[int, ...], band: dict[str, Any], first: int, real: torch.Tensor | None) -> Pattern | None:
    """The band with the first query at key `first`, and with padding. None if neither alignment puts it there."""
    n_q, n_k = shape[2:]
    options, keys_in_use = band.copy(), None
    if band.get("causal") and 0 <= first < n_k - n_q:
        n_k = keys_in_use = first + n_q
    from_start = not band or first == 0
    if not from_start and first + n_q != n_k:
        return None
    if from_start:
        options["align"] = "top_left"
    if real is not None:
        options.update(_padding(real[:, :n_k], from_start))
    return Pattern(shape, options, keys_in_use)


def _padding(real: torch.Tensor, from_start: bool) -> dict[str, Any]:
    """The cheapest option that hides the padding. Lengths let kernels skip it, but would move a bottom-right band."""
    if not _cannot_read(real):
        if real.all():
            return {}
        if from_start and (real[:, 1:] <= real[:, :-1]).all():
            return {"seqlens_k": real.sum(1, dtype=torch.int32)}
    return {"mask": real[:, None, None]}


def _cannot_read(tensor: torch.Tensor) -> bool:
    return torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _packed(request: dict[str, Any]) -> dict[str, Any] | None:
    """The options for causal sequences that lie end to end, which Transformers finds in `position_ids`.

    It tells of them only inside the mask function. One with any term that is not known here is left to the matrix.
    """
    if torch.compiler.is_compiling() or "mask_function" not in request:
        return None
    terms = list(_terms(request["mask_function"]))
    names = sorted(name for name, _ in terms)
    if names not in (_PACKED, [*_PACKED, "sliding_window_overlay"]):
        return None
    captured = {name: value for _, variables in terms for name, value in variables.items()}
    numbers, size = captured.get("packed_sequence_mask"), captured.get("sliding_window")
    if numbers is None or _cannot_read(numbers) or (size is None) != (names == _PACKED):
        return None
    starts = numbers.diff(dim=1, prepend=numbers[:, :1] - 1).flatten().nonzero()[:, 0]
    offsets = torch.nn.functional.pad(starts, (0, 1), value=numbers.numel()).int()
    window = None if size is None else (size - 1, 0)
    return {"causal": True, "window": window, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}


_PACKED = ["causal_mask_function", "packed_sequence_mask_function"]


def _terms(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """The conditions that a mask function joins with `and`: each one's name in Transformers, and what it captured."""
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        yield "unknown", {}
        return
    name, captured = function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals
    if name == "and_masks" and "mask_functions" in captured:
        for term in captured["mask_functions"]:
            yield from _terms(term)
    elif name == "remap_positions_for_packed_sequence" and "mask_function" in captured:
        yield from _terms(captured["mask_function"])  # a band is the same wherever a sequence's positions start
    else:
        yield name, captured
