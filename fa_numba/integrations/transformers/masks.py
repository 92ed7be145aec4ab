"""The mask that a model's layers receive. It builds no matrix unless the pattern or the model needs one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from fa_numba.integrations.transformers import packed_calls
from fa_numba.integrations.transformers.mask_options import MaskOptions, MaskRequest, options_for, uses_interface
from fa_numba.integrations.transformers.packing import Packing, packing_of, sequence_ids

# DeepSeek V4 extends its mask over its compressed keys only if that is a `torch.Tensor`. They mix packed sequences.
_COMPRESSES_KEYS = ("deepseek_v4",)
# This encoder negates its mask as if it were boolean, so it is right under sdpa and wrong under eager attention.
_NEEDS_BOOLEANS = ("nemotron_asr_streaming_encoder",)
_ALL = slice(None)


def create_mask(**request: Any) -> LazyMask | torch.Tensor | None:
    """Transformers calls this once in a forward pass for each kind of layer, with the arguments of its `sdpa_mask`."""
    return None if packed_calls.is_paged() else _mask_for(request)


def _mask_for(request: MaskRequest) -> LazyMask | torch.Tensor:
    if isinstance(request.get("attention_mask"), LazyMask):  # `generate` hands a prepared mask back to the model
        return request["attention_mask"]
    request = {"q_offset": 0, "kv_offset": 0, "attention_mask": None, "dtype": torch.float32, "device": "cpu"} | request
    if isinstance(request["q_offset"], torch.Tensor):  # a static cache advances it in place, before the layers run
        request["q_offset"] = request["q_offset"].clone()
    call, model_type = packed_calls.running(request.get("config")), getattr(request.get("config"), "model_type", None)
    if "packing" not in request and call is not None and call.has_read_positions:
        request["packing"] = _packing(request, call.ids)
        call.is_in_mask |= request["packing"] is not None and model_type not in _COMPRESSES_KEYS
    if model_type in _NEEDS_BOOLEANS:
        return _visible(request)
    options = None if model_type in _COMPRESSES_KEYS else options_for(request)
    return _additive(request) if options is None else LazyMask(request, options)


def _packing(request: MaskRequest, ids: torch.Tensor | None) -> Packing | None:
    """Places the sequences of a model's tokens in a mask, if it is that of their attention to each other."""
    if ids is None or ids.shape[1] != request["q_length"] or _is_cross_attention(request):
        return None
    first_query = request["q_offset"] - request["kv_offset"]
    return packing_of(ids.to(request["device"]), request["batch_size"], request["kv_length"], first_query)


def _is_cross_attention(request: MaskRequest) -> bool:
    has_encoder = any(getattr(request.get("config"), name, False) for name in ("is_decoder", "is_encoder_decoder"))
    return "allow_is_bidirectional_skip" in request and (has_encoder or request["q_length"] != request["kv_length"])


def _visible(request: MaskRequest) -> torch.Tensor:
    """The boolean matrix, True where a query sees a key."""
    request = request | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    visible = masking_utils.sdpa_mask(**request)
    assert visible is not None
    if (packing := request.get("packing")) is not None:
        return visible & (packing.of_q[:, None, :, None] == packing.of_k[:, None, None])
    return visible


def _additive(request: MaskRequest) -> torch.Tensor:
    """Eager attention's matrix. A model that adds its mask to its scores would add booleans with no error."""
    visible, dtype = _visible(request), request["dtype"]
    return torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype).masked_fill_(visible, 0)


def _on_matrix(operator: str) -> Callable[..., Any]:
    return lambda mask, *operands: getattr(mask.build(), operator)(*operands)


class LazyMask:
    """A mask as attention's options. If a model computes with it, it becomes eager attention's matrix.

    It is no `torch.Tensor` subclass, which `torch.compile`, checkpointing and sharding would all have to handle.
    """

    ndim = 4

    def __init__(self, request: MaskRequest, options: MaskOptions):
        self.request, self.options = request, options
        self.shape = torch.Size((request["batch_size"], 1, request["q_length"], request["kv_length"]))
        self.dtype, self.device = request["dtype"], request["device"]
        self.matrix: torch.Tensor | None = None  # once built, it replaces the options: the model may change it in place

    def build(self) -> torch.Tensor:
        """Returns the matrix, which the first call builds."""
        if self.matrix is None:
            if not uses_interface(config := self.request.get("config")):
                raise TypeError(
                    f"the model of {type(config).__name__} computes attention itself, so it cannot use "
                    "attn_implementation='fa_numba'; load it with 'sdpa' or 'eager'"
                )
            self.matrix = _additive(self.request).to(self.device, self.dtype)
        return self.matrix

    def packing(self, positions: Any) -> Packing | None:
        """Returns the packed sequences. If the model's call did not show its `position_ids`, a layer's count."""
        request = self.request
        if "packing" not in request:
            ids = None
            if getattr(positions, "shape", ())[1:] == (request["q_length"],) and not _is_cross_attention(request):
                real = request["attention_mask"]
                if real is not None:
                    real = real[:, torch.arange(request["q_length"], device=real.device) + request["q_offset"]]
                ids = sequence_ids(positions, real)
            request["packing"] = _packing(request, ids)
        return request["packing"]

    def dim(self) -> int:
        return self.ndim

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def to(self, *arguments: Any, **keywords: Any) -> LazyMask | torch.Tensor:
        """Moves or casts the mask without building it. A `device_map` calls this before each layer."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if self.matrix is not None or not target.is_floating_point():
            return self.build().to(*arguments, **keywords)
        moved = LazyMask(self.request, self.options)
        moved.dtype, moved.device = target.dtype, target.device
        return moved

    def __getitem__(self, index: Any) -> LazyMask | torch.Tensor:
        """A slice of the queries, such as Gemma 4 takes before its layers that share keys, builds no matrix."""
        is_slices = isinstance(index, tuple) and len(index) == 4 and all(isinstance(each, slice) for each in index)
        if self.matrix is None and is_slices and index[0] == index[1] == index[3] == _ALL:
            start, stop, step = index[2].indices(self.shape[2])
            if step == 1 and start < stop:
                rows = {"q_offset": self.request["q_offset"] + start, "q_length": stop - start}
                if (packing := self.request.get("packing")) is not None and stop - start < self.shape[2]:
                    rows["packing"] = Packing(packing.of_q[:, start:stop], packing.of_k)
                return _mask_for(self.request | rows).to(self.device, self.dtype)
        return self.build()[index]

    def logical_not(self) -> NoReturn:
        raise TypeError(
            "this model takes its mask for booleans, but that of attn_implementation='fa_numba' is additive; "
            "load it with 'sdpa'"
        )

    __invert__ = logical_not

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.build(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        arguments, keywords = tree_map_only(cls, cls.build, (arguments, keywords or {}))
        return function(*arguments, **keywords)

    __add__, __radd__, __sub__, __rsub__ = map(_on_matrix, ("__add__", "__radd__", "__sub__", "__rsub__"))
    __mul__, __rmul__, __truediv__, __neg__ = map(_on_matrix, ("__mul__", "__rmul__", "__truediv__", "__neg__"))
    __lt__, __le__, __gt__, __ge__ = map(_on_matrix, ("__lt__", "__le__", "__gt__", "__ge__"))
    __eq__, __ne__, __setitem__ = map(_on_matrix, ("__eq__", "__ne__", "__setitem__"))
    __hash__ = object.__hash__
