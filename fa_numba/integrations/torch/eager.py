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
        autograd.remember(context, tensors, settings, out, lse)
        return (out, lse) if settings.get("return_lse") else out

    @staticmethod
    def backward(context: Any, dout: torch.Tensor | None, dlse: torch.Tensor | None = None) -> Any:  # type: ignore[override]
        return None, None, *autograd.gradients(context, _backward, dout, dlse).values()


def _backward(tensors: Tensors, settings: Settings) -> Tensors:
    """A gradient may be a subclass where the inputs were plain, as is the result of an asynchronous collective."""
    return (operators if operators.are_needed(tensors) else passes).backward(tensors, settings)


# Takes `tensors, settings, *tensors.values()`. `Function.apply` adds only a search for `torch.func`'s wrappers.
tracked_attention = super(torch.autograd.Function, EagerAttention).apply  # type: ignore[misc]
