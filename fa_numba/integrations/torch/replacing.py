"""`replace_sdpa`: makes PyTorch's own attention run ours.

Ours becomes the dispatcher's kernel for `aten::scaled_dot_product_attention`. So it is reached under any name that a
library has imported, and from compiled code.
"""

from __future__ import annotations

import functools
import sys
import warnings
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
import torch.compiler.config
import torch.nn.attention as registry
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from fa_numba.integrations.torch.sdpa import scaled_dot_product_attention

_NAME, _OPERATOR = "fa_numba", "scaled_dot_product_attention"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def replace_sdpa() -> AbstractContextManager[Any]:
    """From now on and in every thread, PyTorch's attention runs ours. As a `with` block, it lasts until the block ends.

    A call that we cannot take goes to PyTorch's kernels, with one warning for each reason.
    """
    undo, previous = ExitStack(), registry.current_flash_attention_impl()
    if previous != _NAME:
        registry.register_flash_attention_impl(_NAME, register_fn=_Replacement)
        registry.activate_flash_attention_impl(_NAME)
        if previous is None:
            undo.callback(registry.restore_flash_attention_impl)
        else:
            undo.callback(registry.activate_flash_attention_impl, previous)
    return undo


class _Replacement:
    """The changes to PyTorch, and the handle with which its registry undoes them."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._theirs = torch.library.get_kernel(f"aten::{_OPERATOR}", "CPU")  # it is the same for every device
        self._library, self._undo = torch.library.Library("aten", "IMPL"), ExitStack()
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that a kernel is overridden
            for key in ("CompositeImplicitAutograd", "FuncTorchVmapMode"):
                self._library.impl(_OPERATOR, self._attend, key)
        self._undo.callback(self._library._destroy)
        # The fused inference path of `nn.MultiheadAttention` and `nn.TransformerEncoder` skips the operator.
        self._undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        self._warn_of_weights()
        # The compiler's caches do not know which kernel they traced.
        config = torch.compiler.config
        self._undo.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
        config.cache_key_tag += _NAME
        _forget_compiled_code()

    def remove(self) -> None:
        self._undo.close()
        _forget_compiled_code()

    def _attend(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        if (reason := _refusal([each for each in arguments if isinstance(each, torch.Tensor)])) is None:
            out = scaled_dot_product_attention(*arguments, **keywords)
            return out.clone() if out.requires_grad and _may_be_edited(out, arguments, keywords) else out
        self._warn(reason)
        return self._theirs.call_boxed(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments, **keywords)

    def _warn_of_weights(self) -> None:
        """`nn.MultiheadAttention` returns its weights by default, and then never reaches the operator."""
        original = torch.nn.functional.multi_head_attention_forward

        @functools.wraps(original)
        def forward(*arguments: Any, **keywords: Any) -> Any:
            out, weights = original(*arguments, **keywords)
            if weights is not None and not torch.compiler.is_compiling():
                self._warn("that returns its weights (pass need_weights=False)")
            return out, weights

        forward.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
        torch.nn.functional.multi_head_attention_forward = forward
        self._undo.callback(setattr, torch.nn.functional, "multi_head_attention_forward", original)

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"fa_numba leaves attention {reason} to PyTorch", stacklevel=3)


def _refusal(tensors: list[torch.Tensor]) -> str | None:
    """Returns the kind of a call that PyTorch takes and we do not."""
    q, backends = tensors[0], torch.backends.cuda
    for tensor in tensors:
        if tensor.is_nested or type(tensor) not in _TYPES:
            return "on nested tensors" if tensor.is_nested else f"on a {type(tensor).__name__}"
    if not (q.is_cuda or q.is_cpu):
        return f"on {q.device.type}"
    if q.dtype not in _DTYPES:
        return f"in {q.dtype}"
    if not (q.size(-1) and tensors[2].size(-1)):
        return "with a head size of 0"
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "under torch.func or forward-mode autograd"
    if not (backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled() or backends.cudnn_sdp_enabled()):
        return "under sdpa_kernel(SDPBackend.MATH)"  # which is how a program asks for second derivatives
    return None


def _may_be_edited(out: torch.Tensor, arguments: Any, keywords: Any) -> bool:
    """Whether PyTorch would run its unfused attention, whose backward pass does not need the output as ours does."""
    if (
        type(out) is not torch.Tensor or not torch.backends.cuda.math_sdp_enabled()
    ):  # the compiler turns edits to copies
        return False
    return torch._fused_sdp_choice(*arguments, **keywords) == registry.SDPBackend.MATH.value


def _forget_compiled_code() -> None:
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
