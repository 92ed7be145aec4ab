"""Attention under autograd without the operator, whose dispatch would cost the host more than the call itself."""

from __future__ import annotations

from typing import Any

import torch

from fa_numba.integrations.torch import autograd, operators, passes
from fa_numba.integrations.torch.passes import Settings, Tensors


class EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensors: Tensors, settings: Settings, *_tracked: torch.Tensor) -> Any:
        out, lse = passes.forward(tensors, {**settings, "return_lse": True}).values()
        autograd.save_for_backward(context, tensors, settings, out, lse, autograd.requiring_grad(tensors))
        return (out, lse) if settings.get("return_lse") else out

    @staticmethod
    def backward(context: Any, dout: torch.Tensor | None, dlse: torch.Tensor | None = None) -> Any:  # type: ignore[override]
        autograd.check_first_order()
        return None, None, *autograd.gradients(context, _backward, dout, dlse).values()


def _backward(tensors: Tensors, settings: Settings) -> Tensors:
    """Uses the operator if `dout` needs it. An asynchronous collective returns a subclass, for example."""
    return (operators if operators.are_needed(tensors) else passes).backward(tensors, settings)


# Takes `tensors, settings, *tensors.values()`. It skips `Function.apply`, which only looks for `torch.func`'s wrappers.
tracked_attention = super(torch.autograd.Function, EagerAttention).apply  # type: ignore[misc]
